"""Follows a schema's references once, so that nothing else need know of ids, anchors or escapes."""

from collections import Counter
from urllib.parse import urljoin

from sapwood.grammar.schemas import Schema, children, resolve, with_children

UNRESOLVED = "x-unresolved"  # in place of a reference that leads nowhere

_ADDRESSING = {"$schema", "$id", "$anchor", "$dynamicAnchor", "$defs", "definitions"}
_REFERRING = ("$ref", "$dynamicRef")


def flattened(root: Schema) -> Schema:
    """A copy in which each `$ref` is `#/$defs/<number>`, and all of `$defs` is in use."""
    index = _AddressBook(root)
    numbers: dict[int, int] = {}  # by a target's `id`
    targets: list[object] = []

    def copied(schema: Schema) -> Schema:
        own = with_children({k: v for k, v in schema.items() if k not in _ADDRESSING}, copied)
        for keyword in filter(schema.__contains__, _REFERRING):
            target = index.target(schema, keyword)
            if not isinstance(target, dict | bool) or (keyword != "$ref" and "$ref" in own):
                own[UNRESOLVED] = own.pop(keyword)
                continue
            if numbers.setdefault(id(target), len(targets)) == len(targets):
                targets.append(target)
            own["$ref"] = f"#/$defs/{numbers[id(target)]}"
        own.pop("$dynamicRef", None)
        return own

    flat = copied(root)
    # `targets` grows meanwhile.
    copies = {str(n): copied(x) if isinstance(x, dict) else x for n, x in enumerate(targets)}
    return flat | {"$defs": copies} if copies else flat


class _AddressBook:
    def __init__(self, root: Schema) -> None:
        self._bases: dict[int, str] = {}  # by a schema's `id`
        self._named: dict[str, Schema] = {"": root}
        self._num_dynamic: Counter[str] = Counter()  # anchors of each name
        self._enter(root, "")

    def target(self, schema: Schema, keyword: str) -> object:
        if not isinstance(reference := schema[keyword], str):
            return None
        address, _, fragment = reference.partition("#")
        address = urljoin(self._bases.get(id(schema), ""), address)
        if keyword == "$dynamicRef" and self._num_dynamic[fragment] > 1:
            return None  # it depends on the way here
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{address}#{fragment}")
        return resolve(f"#{fragment}", self._named[address]) if address in self._named else None

    def _enter(self, schema: Schema, base: str) -> None:
        if isinstance(schema.get("$id"), str):
            base = urljoin(base, schema["$id"])
            self._named.setdefault(base, schema)
        self._bases[id(schema)] = base
        for keyword in "$anchor", "$dynamicAnchor":
            if isinstance(name := schema.get(keyword), str):
                self._named[f"{base}#{name}"] = schema
                self._num_dynamic[name] += keyword == "$dynamicAnchor"
        for child in children(schema):
            self._enter(child, base)
