"""What the backends of hosted APIs share."""

import importlib
from collections.abc import Collection, Iterable
from typing import Any

from sapwood.lang.backend.base_backend import BaseBackend, Completion, Deltas
from sapwood.lang.chat_template import ChatTemplate, Message, get_chat_template
from sapwood.lang.sampling import GenOptions
from sapwood.lang.transcript import Transcript

# What every API in OpenAI's style takes.
OPENAI_STYLE_FIELDS = (
    *("max_new_tokens", "n", "stop", "temperature", "top_p"),
    *("frequency_penalty", "presence_penalty"),
)
_FILTERS = ("top_k", "min_p")  # which keep the likeliest token, and so leave a greedy answer alone
_FOR_LOGPROBS = ("logprob_start_len", "top_logprobs_num", "return_text_in_logprobs")


class HostedBackend(BaseBackend):
    is_chat_model = True
    speculates = True

    def __init__(self, model_name: str, chat_template: ChatTemplate | str | None) -> None:
        """The template only spells `text()`, unless the model takes text instead of messages."""
        self.model_name = model_name
        if isinstance(chat_template, str):
            chat_template = get_chat_template(chat_template)
        self.chat_template = chat_template or self.chat_template

    def get_model_name(self) -> str:
        return self.model_name

    def _changes(self, params: GenOptions, supported: Collection[str]) -> dict[str, Any]:
        """The values that are not defaults, which are all that some models accept.

        Raises ValueError for one that would change the result, and that the API lacks.
        """
        self.with_adapter(params.lora_path)  # refuses a gen's own, rather than ignore it
        changes = params.changes()
        idle = {
            "skip_special_tokens",
            *_FOR_LOGPROBS,
            *(_FILTERS if params.temperature == 0 else ()),
        }
        if lacking := [n for n in changes if changes[n] and n not in supported and n not in idle]:
            raise ValueError(
                f"the {type(self).__name__} backend cannot obey {', '.join(lacking)}: "
                "leave that out, or run the program on a Runtime, a RuntimeEndpoint or an Engine"
            )
        return {
            name: [*value] if isinstance(value, tuple) else value
            for name, value in changes.items()
            if name in supported and name != "max_new_tokens"
        }

    def _messages(self, transcript: Transcript) -> list[Message]:
        if any(data.startswith("video:") for data in transcript.media()):
            raise ValueError(f"the {type(self).__name__} backend takes no video: send images")
        return transcript.conversation()


def import_sdk(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}: pip install 'sapwood[{extra}]'") from None


def split_system(messages: list[Message]) -> tuple[str | None, list[Message]]:
    """For an API that takes the system prompt apart from the turns."""
    if messages and messages[0]["role"] == "system":
        return messages[0]["content"], messages[1:]
    return None, messages


def chat_completion(reply: Any) -> Completion:
    """Takes a chat completion in OpenAI's shape."""
    return Completion([choice.message.content or "" for choice in reply.choices])


def chat_deltas(chunks: Iterable[Any]) -> Deltas:
    for chunk in chunks:
        if chunk.choices and chunk.choices[0].delta.content:
            yield chunk.choices[0].delta.content, {}
