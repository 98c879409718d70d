"""Chat templates that are only markers around each turn: the named ones, and JSON files."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

Around = tuple[str, str]  # what comes before a turn's text, and after it
Roles = tuple[Around, Around, Around]  # of the system, the user and the assistant

_SOURCE = """\
{% set given = messages[0].role == 'system' %}
{% set system = messages[0].content if given else layout.default_system %}
{% set opening = layout.system[0] ~ system ~ layout.system[1] if system else '' %}
{% set turns = messages[1 if given else 0:] %}
{% set is_inside = layout.system_in_first_turn and turns %}
{{ '' if is_inside else opening -}}
{% for turn in turns %}
{% set around = layout[turn.role] %}
{{ around[0] ~ (opening if is_inside and loop.first else '') ~ turn.content ~ around[1] -}}
{% endfor %}
{{ layout.assistant[0].rstrip(' ') if add_generation_prompt else '' }}"""


@dataclass(frozen=True)
class ChatLayout:
    system: Around
    user: Around
    assistant: Around
    default_system: str = ""
    system_in_first_turn: bool = False
    stop: tuple[str, ...] = ()
    media_text: str = "<image>\n"

    @property
    def source(self) -> str:
        """As a Jinja template."""
        return f"{{% set layout = {json.dumps(asdict(self), ensure_ascii=False)} %}}{_SOURCE}"

    @classmethod
    def from_json(cls, file: Mapping[str, Any]) -> Self:
        """Reads SGLang's format. Raises ValueError."""

        def text(key: str, default: str | None = None) -> str:
            if not isinstance(value := default if file.get(key) is None else file[key], str):
                raise ValueError(f"{key} must be a string")
            return value

        style, sep = text("sep_style"), text("sep", "\n")
        if style not in _STYLES:
            raise ValueError(f"sep_style must be one of {', '.join(_STYLES)}")
        stop = file.get("stop_str") or []
        stop = [stop] if isinstance(stop, str) else stop
        if not isinstance(stop, list) or not all(isinstance(each, str) and each for each in stop):
            raise ValueError("stop_str must be a string or a list of them")
        values = {role: text(role) for role in ("system", "user", "assistant")}
        values |= {"sep": sep, "sep2": text("sep2", sep)}
        system, user, assistant = (
            (before.format_map(values), after.format_map(values))
            for before, after in _STYLES[style]
        )
        return cls(
            system, user, assistant, text("system_message", ""), style == "LLAMA2", tuple(stop)
        )


def headed(header: str, end: str, names: str = "system user assistant") -> Roles:
    """Roles that differ only in the name that stands for `%s` in their header."""
    system, user, assistant = ((header % name, end) for name in names.split())
    return system, user, assistant


_LLAMA2_SYSTEM = ("<<SYS>>\n", "\n<</SYS>>\n\n")
_LLAMA3 = headed("<|start_header_id|>%s<|end_header_id|>\n\n", "<|eot_id|>")
_SYSTEM = ("{system}\n", "{sep}")
_STYLES: dict[str, Roles] = {
    "CHATML": headed("{%s}\n", "{sep}\n"),
    "LLAMA2": (_LLAMA2_SYSTEM, ("{user} ", " {assistant}"), (" ", "{sep2}")),
    "LLAMA3": (
        _LLAMA3[0],
        *headed("<|start_header_id|>{%s}<|end_header_id|>\n\n", "<|eot_id|>")[1:],
    ),
    "ADD_COLON_SINGLE": (_SYSTEM, ("{user}: ", "{sep}"), ("{assistant}: ", "{sep}")),
    "ADD_COLON_TWO": (_SYSTEM, ("{user}: ", "{sep}"), ("{assistant}: ", "{sep2}")),
    "ADD_NEW_LINE_SINGLE": headed("{%s}\n", "{sep}"),
    "NO_COLON_SINGLE": (("{system}\n", ""), ("{user}", "{sep}"), ("{assistant}", "{sep}")),
}

_CHATML = ChatLayout(
    *headed("<|im_start|>%s\n", "<|im_end|>\n"),
    default_system="You are a helpful assistant.",
    stop=("<|endoftext|>", "<|im_end|>"),
)
_LLAMA3_CHAT = ChatLayout(*_LLAMA3, stop=("<|end_of_text|>", "<|eot_id|>"))

LAYOUTS = {
    "chatml": _CHATML,
    "chatml-llava": _CHATML,
    "qwen2-vl": replace(_CHATML, media_text="<|vision_start|><|image_pad|><|vision_end|>"),
    "minicpmv": replace(_CHATML, media_text="(<image>./</image>)"),
    "internlm2-chat": replace(_CHATML, default_system="", stop=("<|im_end|>", "<|action_end|>")),
    "llama-2": ChatLayout(
        _LLAMA2_SYSTEM,
        ("[INST] ", " [/INST]"),
        (" ", " </s><s>"),
        system_in_first_turn=True,
        stop=("[INST]", "[/INST]", "<<SYS>>", "<</SYS>>"),
    ),
    "mistral": ChatLayout(
        ("", "\n\n"),
        ("[INST] ", " [/INST]"),
        (" ", "</s>"),
        system_in_first_turn=True,
        stop=("[INST]", "[/INST]"),
        media_text="[IMG]",
    ),
    "vicuna_v1.1": ChatLayout(
        ("", " "),
        ("USER: ", " "),
        ("ASSISTANT: ", "</s>"),
        default_system="A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions.",
    ),
    "llava_llama_3": _LLAMA3_CHAT,
    "llama_3_vision": replace(_LLAMA3_CHAT, media_text="<|image|>"),
    "llama-4": ChatLayout(
        *headed("<|header_start|>%s<|header_end|>\n\n", "<|eot|>"),
        stop=("<|end_of_text|>", "<|eot|>", "<|eom|>"),
        media_text="<|image|>",
    ),
    "gemma-it": ChatLayout(
        ("", "\n\n"),
        ("<start_of_turn>user\n", "<end_of_turn>\n"),
        ("<start_of_turn>model\n", "<end_of_turn>\n"),
        system_in_first_turn=True,
        stop=("<end_of_turn>",),
        media_text="<start_of_image>",
    ),
}
