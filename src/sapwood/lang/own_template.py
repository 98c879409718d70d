"""Finds the role markers of a model's own chat template, by rendering sample conversations."""

import functools
import json
import re

from sapwood.lang.chat_template import ChatTemplate, get_chat_template
from sapwood.lang.prefixes import shared_length
from sapwood.protocol.errors import RequestError
from sapwood.text import chat

_MARK = "\ue000"  # a private-use character, which no template writes or trims
_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@functools.lru_cache(maxsize=16)
def own_template(published_json: str) -> ChatTemplate:
    """Takes the `chat_template` of a model's info."""
    own = chat.JinjaTemplate.from_published(json.loads(published_json))

    def gaps(*roles: str, prompts: bool = False) -> list[str] | None:
        """The text around each message's content. None if the template refuses or drops one."""
        messages = [{"role": role, "content": _MARK} for role in roles]
        try:
            found = own.render(messages, add_generation_prompt=prompts).split(_MARK)
        except RequestError:
            return None
        return found if len(found) == len(roles) + 1 else None

    bare, asked = gaps("user"), gaps("user", prompts=True)
    answered, continued = gaps("user", "assistant"), gaps("user", "assistant", "user")
    if not (bare and asked and answered and continued):
        # Prompts are still the template's own. Only `text()` needs the markers.
        markers = get_chat_template("default").role_prefix_and_suffix
        return ChatTemplate("model", None, markers, own.stop, own=own)

    first_prefix, user_suffix = asked[0], bare[1][: shared_length(bare[1], asked[1])]
    assistant_prefix = asked[1].removeprefix(user_suffix)
    assistant_suffix = answered[2][: shared_length(answered[2], continued[2])]
    user_prefix = continued[2].removeprefix(assistant_suffix)
    # A template that has no system role gets that text in front of the user's.
    system_prefix, after_system, _ = gaps("system", "user") or [first_prefix, "\n\n", ""]
    has_own_turn = after_system.endswith(user_prefix)
    system_suffix = after_system.removesuffix(user_prefix)

    bos = _bos(first_prefix, own.named_tokens.get("bos_token"), user_prefix)
    default = re.fullmatch(
        f"{re.escape(system_prefix)}(.+){re.escape(after_system)}", first_prefix, re.DOTALL
    )
    return ChatTemplate(
        "model",
        default[1] if default else None,
        {
            "system": (system_prefix.removeprefix(bos), system_suffix),
            "user": (user_prefix, user_suffix),
            "assistant": (assistant_prefix, assistant_suffix),
        },
        own.stop,
        _image_token(own),
        {
            (None, "user"): first_prefix.removeprefix(bos),
            ("system", "user"): user_prefix if has_own_turn else "",
        },
        bos,
        own,
    )


def _bos(first_prefix: str, bos_token: str | None, user_prefix: str) -> str:
    """BOS, if it opens the conversation and is not just a part of each turn's marker."""
    if bos_token and first_prefix.startswith(bos_token) and not user_prefix.startswith(bos_token):
        return bos_token
    return ""


def _image_token(own: chat.JinjaTemplate) -> str:
    """What an image adds to a message."""
    text = {"type": "text", "text": _MARK}
    try:
        plain = own.render([{"role": "user", "content": _MARK * 2}])
        shown = own.render([{"role": "user", "content": [text, _IMAGE, text]}])
    except RequestError:
        return ChatTemplate.image_token
    start = shared_length(plain, shown)
    return shown[start : start + len(shown) - len(plain)] or ChatTemplate.image_token
