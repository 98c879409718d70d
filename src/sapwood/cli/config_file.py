"""--config: flags in a YAML or JSON file."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from sapwood.protocol.saved_text import decode_text
from sapwood.protocol.settings import ModelSettings, Option, by_first_name, options

MAX_CONFIG_BYTES = 1 << 20
_MODELS = "models"
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$")  # as JSON has it
_VARIABLE = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")


class _Loader(yaml.SafeLoader):
    """PyYAML, less the places where it reads JSON otherwise than JSON does, and with ${NAME}."""

    def __init__(self, text: str) -> None:
        # In JSON a tab can only be white space.
        super().__init__(text.replace("\t", " ") if text.lstrip().startswith("{") else text)

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        try:
            # JSON escapes an emoji as two surrogates.
            text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            node.value = _VARIABLE.sub(_expanded, text)
        except ValueError as error:
            problem = "escapes half of a character" if isinstance(error, UnicodeError) else error
            raise ValueError(f"{_line(node)}: {problem}") from None
        if node.value != text and node.style is None and _NUMBER.fullmatch(node.value):
            node.tag = self.resolve(yaml.ScalarNode, node.value, (True, False))  # type: ignore[no-untyped-call, unused-ignore]
        return node


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER, list("-0123456789"))


def read_config_file(path: str) -> dict[str, Any]:
    """Keywords for `ServerArgs`, and perhaps `models`, with more of them for each model.

    A ValueError never quotes the file, which may hold keys.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    if len(raw) > MAX_CONFIG_BYTES:
        raise ValueError(f"larger than the limit of {MAX_CONFIG_BYTES} bytes")
    try:
        nodes = _nodes(yaml.compose(decode_text(raw), _Loader))
        return _values(nodes) | ({_MODELS: _entries(nodes[_MODELS])} if _MODELS in nodes else {})
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}not valid YAML") from None
    except (yaml.YAMLError, RecursionError):
        raise ValueError("not valid YAML") from None


def _expanded(match: re.Match[str]) -> str:
    name, closing = match.groups()
    if name is None:
        return "${"
    if not (closing and name.isidentifier()):
        raise ValueError("a variable is written ${NAME}, and those two characters themselves $${")
    if not os.environ.get(name):
        raise ValueError(f"the environment's {name} is unset or empty")
    return os.environ[name]


def _nodes(root: yaml.Node | None) -> dict[str, yaml.Node]:
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("must hold a flag and its value on each line, such as `port: 8000`")
    nodes: dict[str, yaml.Node] = {}
    for key, node in root.value:
        name = str(key.value).removeprefix("--").replace("-", "_")
        if not name.isidentifier():
            raise ValueError(f"{_line(key)}: must begin with a flag's name")
        try:
            (name,) = [name] if name == _MODELS else by_first_name({name: node})
        except ValueError as error:
            raise ValueError(f"{_line(key)}: {error}") from None
        if nodes.setdefault(name, node) is not node:
            raise ValueError(f"{_line(key)}: {name} is set a second time")
    return nodes


def _values(nodes: dict[str, yaml.Node]) -> dict[str, Any]:
    return {each.name: _value(each, nodes[each.name]) for each in options() if each.name in nodes}


def _entries(listed: yaml.Node) -> list[dict[str, Any]]:
    if not (isinstance(listed, yaml.SequenceNode) and listed.value):
        raise ValueError(f"{_line(listed)}: models must be a list, of names or of groups of flags")
    entries, allowed = [], {each.name for each in options(ModelSettings)}
    for item in listed.value:
        only_name: dict[str, yaml.Node] = {"model_path": item}
        nodes = only_name if isinstance(item, yaml.ScalarNode) else _nodes(item)
        for name in nodes.keys() - allowed:
            raise ValueError(f"{_line(nodes[name])}: {name} is the server's: put it outside models")
        entries.append(_values(nodes))
        if not entries[-1].get("model_path"):
            raise ValueError(f"{_line(item)}: each of models needs `model:`, a folder or a hub id")
    return entries


def _value(option: Option, node: yaml.Node) -> Any:
    """Reads text as a command line would. To YAML, `1.10` is a number."""
    is_null = node.tag.endswith(":null")
    if (is_null and not node.value) or (option.rule.guards and (is_null or not node.value)):
        raise ValueError(
            f"{_line(node)}: {option.name} has no value: give it one, in quotes if it begins "
            "with # or another sign, or drop the line"
        )
    if is_null:
        return None
    if option.is_list and isinstance(node, yaml.SequenceNode):
        return [_value(option, item) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and option.kind in (str, int, float):
        with suppress(ValueError):
            return option.kind(node.value)
    if option.kind is bool and (word := str(node.value).lower()) in _Loader.bool_values:
        return _Loader.bool_values[word]  # YAML has typed it as text, if it came from a variable
    return _Loader("").construct_document(node)


def _line(node: yaml.Node) -> str:
    return f"line {node.start_mark.line + 1}"
