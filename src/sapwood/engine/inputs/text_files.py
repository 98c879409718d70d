"""Finds and reads a checkpoint's tokenizer and chat template."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import read_json, read_optional_json
from sapwood.protocol.blocks import GGUF
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.text.chat import JinjaTemplate
from sapwood.text.layouts import LAYOUTS, ChatLayout
from sapwood.text.reasoning import REASONING_FORMATS, REASONING_SIGNS
from sapwood.text.tokenizer import Tokenizer
from sapwood.text.tools.formats import TOOL_FORMATS, TOOL_SIGNS

_JINJA_SUFFIXES = (".jinja", ".jinja2", ".j2")
_ASKING_ROLES = ("user", "query", "document")  # a reranker's template has only the last two
_DEFAULTS_FLAG = "--default-chat-template-kwargs"
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")

Fields = dict[str, Any]  # of a ChatTemplate


def load_text(settings: ModelSettings) -> tuple[Tokenizer | None, JinjaTemplate | None]:
    if settings.skip_tokenizer_init:
        return None, None
    source, folder, config = Checkpoint.of(settings, settings.tokenizer_path).tokenizer_files()
    is_slow = settings.tokenizer_mode == "slow"
    tokenizer = Tokenizer.load(source, config, through_transformers=is_slow)
    return tokenizer, _chat_template(settings, folder, config, tokenizer)


def _chat_template(
    settings: ModelSettings, folder: Path, config: Mapping[str, Any], tokenizer: Tokenizer
) -> JinjaTemplate | None:
    given = settings.chat_template
    try:
        fields = _given_template(given) if given else _own_template(folder, config)
        source = fields.get("tool_source") or fields.get("source") or ""
        parsers = parsers_of(settings, source)
        defaults = settings.default_chat_template_kwargs or {}
        if fields.get("source") is None:
            if given:
                raise ValueError("it holds no default template")
            if defaults:
                raise StartupError(f"{_DEFAULTS_FLAG}: there is no template; pass --chat-template")
            return None
        fields |= parsers
        template = JinjaTemplate(**fields, named_tokens=tokenizer.named_tokens, defaults=defaults)
        probed = template.probed
        if all(map(probed.drops, _ASKING_ROLES)):
            raise ValueError("it never writes the content of `messages`")
        # A checkpoint's own may be for one turn, and refuses the requests that it would cut.
        is_for_scoring = probed.drops("user") and probed.shows_pairs
        if given and not is_for_scoring and probed.conversation_fault:
            raise ValueError(probed.conversation_fault)
        if unread := defaults.keys() - template.variables:
            raise StartupError(f"{_DEFAULTS_FLAG}: the template never reads {min(unread)}; drop it")
        return template
    except RequestError as error:
        raise StartupError(str(error)) from None
    except (OSError, ValueError, jinja2.TemplateSyntaxError) as error:
        raise StartupError(
            f"cannot load the chat template of {given or folder} ({error}): pass as "
            f"--chat-template a .jinja file, a .json file or one of {', '.join(LAYOUTS)}"
        ) from error


def parsers_of(settings: ModelSettings, source: str) -> Fields:
    """Those that the flags name, or else that the template shows."""
    calls, reasoning = settings.tool_call_parser, settings.reasoning_parser
    return {
        "tool_call_parser": _parser("--tool-call-parser", calls, TOOL_FORMATS, TOOL_SIGNS, source),
        "reasoning_parser": _parser(
            "--reasoning-parser", reasoning, REASONING_FORMATS, REASONING_SIGNS, source
        ),
    }


def _parser(
    flag: str,
    given: str | None,
    names: Collection[str],
    signs: Iterable[Sequence[str]],
    source: str,
) -> str | None:
    if given in (None, "auto"):
        found = (name for name, *marks in signs if all(mark in source for mark in marks))
        return next(found, None)
    if given != "none" and given not in names:
        raise StartupError(f"{flag} must be auto, none or one of {', '.join(names)}")
    return None if given == "none" else given


def _given_template(name: str) -> Fields:
    file = Path(name).expanduser()
    if name in LAYOUTS:
        return _of_layout(LAYOUTS[name])
    if file.suffix.lower() in _JINJA_SUFFIXES:
        return {"source": file.read_text(encoding="utf-8-sig")}
    if file.suffix.lower() != ".json":
        raise ValueError("no template has that name")
    content = read_json(file)
    if "chat_template" in content:
        return _of_config(content)
    return _of_layout(ChatLayout.from_json(content))


def _own_template(folder: Path, config: Mapping[str, Any]) -> Fields:
    """A processor's template comes first: unlike its tokenizer's, it knows of images."""
    configs = [*(read_optional_json(folder / name) for name in _PROCESSOR_FILES), config]
    if (file := folder / "chat_template.jinja").exists():
        fields: Fields = {"source": file.read_text(encoding="utf-8-sig")}
    else:
        fields = _of_config(next((each for each in configs if each.get("chat_template")), {}))
    for key, name in ("source", "default"), ("tool_source", "tool_use"):
        file = folder / "additional_chat_templates" / f"{name}.jinja"
        if file.exists() and (key == "tool_source" or not fields["source"]):
            fields[key] = file.read_text(encoding="utf-8-sig")
    has_processor = "processor_class" in config or any(configs[:-1])
    return fields | {"leaves_bos_to_tokenizer": has_processor or GGUF in config}


def _of_config(config: Mapping[str, Any]) -> Fields:
    sources = config.get("chat_template")
    if isinstance(sources, list) and all(isinstance(each, dict) for each in sources):
        named = {str(each.get("name")): each.get("template") for each in sources}
        fields = {"source": named.get("default"), "tool_source": named.get("tool_use")}
    else:
        fields = {"source": sources}
    if not all(isinstance(source, str | None) for source in fields.values()):
        raise ValueError("chat_template is neither a string nor a list of named templates")
    return fields


def _of_layout(layout: ChatLayout) -> Fields:
    return {
        "source": layout.source,
        "stop": layout.stop,
        "media_text": layout.media_text,
        "leaves_bos_to_tokenizer": True,
    }
