"""--config: flags in a YAML file."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from sapwood.protocol.saved_text import decode_text
from sapwood.protocol.settings import Option, by_first_name, options

MAX_CONFIG_BYTES = 1 << 20


def read_config_file(path: str) -> dict[str, Any]:
    """Keywords for `Settings`. Raises ValueError, which never quotes the file: it may hold keys."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    if len(raw) > MAX_CONFIG_BYTES:
        raise ValueError(f"larger than the limit of {MAX_CONFIG_BYTES} bytes")
    try:
        nodes = _nodes(yaml.compose(decode_text(raw), yaml.SafeLoader))
        return {
            each.name: _value(each, nodes[each.name]) for each in options() if each.name in nodes
        }
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}not valid YAML") from None
    except (yaml.YAMLError, RecursionError):
        raise ValueError("not valid YAML") from None


def _nodes(root: yaml.Node | None) -> dict[str, yaml.Node]:
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("must hold a flag and its value on each line, such as `port: 8000`")
    nodes: dict[str, yaml.Node] = {}
    for key, node in root.value:
        line = f"line {key.start_mark.line + 1}"
        name = str(key.value).removeprefix("--").replace("-", "_")
        if not name.isidentifier():
            raise ValueError(f"{line}: must begin with a flag's name")
        try:
            (name,) = by_first_name({name: node})
        except ValueError as error:
            raise ValueError(f"{line}: {error}") from None
        if nodes.setdefault(name, node) is not node:
            raise ValueError(f"{line}: {name} is set a second time")
    return nodes


def _value(option: Option, node: yaml.Node) -> Any:
    """Reads text as a command line would. To YAML, `1.10` is a number and `1e-3` is not."""
    if node.tag.endswith(":null"):
        return None
    if option.is_list and isinstance(node, yaml.SequenceNode):
        return [_value(option, item) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and option.kind in (str, int, float):
        with suppress(ValueError):
            return option.kind(node.value)
    return yaml.SafeLoader("").construct_document(node)
