"""The markers that roles put around their text, and the formats that are known by name."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from sapwood.text.layouts import LAYOUTS, Around, headed

if TYPE_CHECKING:
    from sapwood.text import chat

Message = dict[str, Any]


@dataclass
class ChatTemplate:
    name: str
    default_system_prompt: str | None
    role_prefix_and_suffix: dict[str, tuple[str, str]]
    stop_str: Sequence[str] = ()
    image_token: str = "<image>"
    # (the role before or None, a role) -> that role's prefix there, where it is not the usual one
    prefix_after: Mapping[tuple[str | None, str], str] = field(default_factory=dict)
    # These two are set where the template is the model's own. Otherwise the tokenizer adds BOS.
    bos: str = ""
    own: "chat.JinjaTemplate | None" = field(default=None, repr=False)

    def get_prefix_and_suffix(self, role: str, hist_messages: Sequence[Message]) -> tuple[str, str]:
        prefix, suffix = self.role_prefix_and_suffix.get(role, ("", ""))
        previous = hist_messages[-1]["role"] if hist_messages else None
        return self.prefix_after.get((previous, role), prefix), suffix

    def get_prompt(self, messages: Sequence[Message]) -> str:
        """Lays out messages of text. A system message without content gets the default one."""
        text = self.bos
        said: list[Message] = []
        for message in messages:
            content = message["content"]
            if content is None and message["role"] == "system":
                content = self.default_system_prompt
            if content is not None:
                prefix, suffix = self.get_prefix_and_suffix(message["role"], said)
                text += prefix + content + suffix
                said.append(message)
        return text


_templates: dict[str, ChatTemplate] = {}
_matchers: list[Callable[[str], ChatTemplate | str | None]] = []


def register_chat_template(template: ChatTemplate) -> None:
    _templates[template.name] = template


def register_chat_template_matching_function(
    matcher: Callable[[str], ChatTemplate | str | None],
) -> Callable[[str], ChatTemplate | str | None]:
    """`matcher` takes a model's path, and gives a template, its name or None."""
    _matchers.append(matcher)
    return matcher


def get_chat_template(name: str) -> ChatTemplate:
    if name not in _templates:
        raise KeyError(f"no chat template is named {name!r}: there are {', '.join(_templates)}")
    return _templates[name]


def get_chat_template_by_model_path(model_path: str) -> ChatTemplate:
    """A guess, for a model whose own template cannot be had."""
    for matcher in _matchers:
        if found := matcher(model_path):
            return get_chat_template(found) if isinstance(found, str) else found
    for name, patterns in _PATH_PATTERNS:
        if all(re.search(pattern, model_path.lower()) for pattern in patterns):
            return _templates[name]
    return _templates["default"]


# The first row whose patterns all occur in the path wins.
_PATH_PATTERNS = [
    ("deepseek-v3", ["deepseek-(v3|r1)", "^(?!.*base)"]),
    ("dbrx-instruct", ["dbrx", "instruct"]),
    ("vicuna_v1.1", [r"vicuna|llava-v1\.5|llava-next-video-7b"]),
    ("llama-2-chat", ["llama-2", "chat"]),
    ("llama-2-chat", ["mistral|mixtral|codellama", "instruct"]),
    ("llama-3-instruct", ["llama-3", "instruct"]),
    ("llama-3-instruct-llava", ["llama-?3", "llava"]),
    ("chatml", ["tinyllama"]),
    ("chatml-llava", [r"llava-v1\.6-(yi-)?34b|llava-next-video-34b|llava-onevision-qwen2"]),
    ("qwen2-vl", ["qwen", "vl"]),
    ("qwen", ["qwen", "chat|instruct"]),
    ("yi-vl", ["yi-vl"]),
    ("yi-1.5", [r"yi-1\.5", "chat"]),
    ("gemma-it", ["gemma", "(?<![a-z])it(?![a-z])"]),
    ("minicpmv", ["minicpm-v"]),
    ("c4ai-command-r", ["c4ai-command-r"]),
    ("granite-3-instruct", ["granite", "instruct"]),
]


def _roles(system: Around, user: Around, assistant: Around) -> dict[str, Around]:
    return {"system": system, "user": user, "assistant": assistant}


def _of_layout(name: str, **changes: Any) -> ChatTemplate:
    """The server's layout of that name, whose last stop string is the one that ends a turn."""
    layout = LAYOUTS[name]
    opening, closing = layout.assistant
    roles = _roles(layout.system, layout.user, (opening.rstrip(" "), closing))
    system, stop = layout.default_system or None, layout.stop[-1:]
    return replace(ChatTemplate(name, system, roles, stop, layout.media_text), **changes)


def _with_bare_system(template: ChatTemplate) -> ChatTemplate:
    roles = template.role_prefix_and_suffix | {"system": ("", "")}
    return replace(template, role_prefix_and_suffix=roles)


def _built_in() -> list[ChatTemplate]:
    chatml = _of_layout("chatml", default_system_prompt=None, image_token="<image>")
    llama_3 = _of_layout("llava_llama_3")
    command_r = "<|START_OF_TURN_TOKEN|><|%s_TOKEN|>"
    return [
        ChatTemplate("default", None, _roles(*headed("%s:", "\n", "SYSTEM USER ASSISTANT"))),
        ChatTemplate("claude", None, _roles(("", ""), ("\n\nHuman: ", ""), ("\n\nAssistant:", ""))),
        chatml,
        replace(_of_layout("chatml"), name="qwen", image_token="<image>"),
        *map(_of_layout, ["qwen2-vl", "chatml-llava", "minicpmv"]),
        replace(chatml, name="dbrx-instruct"),
        _with_bare_system(replace(chatml, name="yi-1.5")),
        replace(llama_3, name="llama-3-instruct", image_token="<image>"),
        replace(llama_3, name="llama-3-instruct-llava"),
        _of_layout("vicuna_v1.1", image_token=" <image>\n"),
        ChatTemplate(
            "llama-2-chat",
            None,
            _roles(("[INST] <<SYS>>\n", "\n<</SYS>>\n\n"), ("[INST] ", " [/INST]"), ("", " </s>")),
            prefix_after={("system", "user"): "", ("assistant", "user"): "<s>[INST] "},
        ),
        _with_bare_system(_of_layout("gemma-it")),
        ChatTemplate(
            "deepseek-v3",
            None,
            _roles(("", ""), ("<｜User｜>", ""), ("<｜Assistant｜>", "<｜end▁of▁sentence｜>")),
            ("<｜end▁of▁sentence｜>",),
        ),
        ChatTemplate(
            "yi-vl",
            "This is a chat between an inquisitive human and an AI assistant. Assume the role of "
            "the AI assistant. Read all the images carefully, and respond to the human's questions "
            "with informative, helpful, detailed and polite answers. "
            "这是一个好奇的人类和一个人工智能助手之间的对话。假设你扮演这个AI助手的角色。"
            "仔细阅读所有的图像，并对人类的问题做出信息丰富、有帮助、详细的和礼貌的回答。",
            _roles(("", "\n\n"), ("### Human: ", "\n"), ("### Assistant:", "\n")),
            ("\n###",),
            "<image_placeholder>\n",
        ),
        ChatTemplate(
            "c4ai-command-r",
            None,
            _roles(*headed(command_r, "<|END_OF_TURN_TOKEN|>", "SYSTEM USER CHATBOT")),
        ),
        ChatTemplate(
            "granite-3-instruct",
            None,
            _roles(*headed("<|start_of_role|>%s<|end_of_role|>", "<|end_of_text|>\n")),
            ("<|end_of_text|>",),
        ),
    ]


for _template in _built_in():
    register_chat_template(_template)
