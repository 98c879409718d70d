"""An object that lists its properties gets no others, since models invent keys without end.

Schemas that describe one value together, as under `allOf`, would forbid each other's keys if each
were closed alone. So each also admits the keys of its *companions*, at any depth.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations, product

from sapwood.grammar.schemas import COMBINERS, Schema, resolve, subschemas, typed

_Pair = tuple[object, object]
_Related = defaultdict[int, list[Schema]]  # by a schema's `id`


def close_objects(root: Schema) -> None:
    """In place. Whatever is malformed is left for the compiler to refuse."""
    for schema, names in _closed_keys(root, _companions(root)):
        _close(schema, names)


def _close(schema: Schema, names: list[str]) -> None:
    schema["properties"] = {name: schema["properties"].get(name, True) for name in names}
    schema["additionalProperties"] = False


def _closed_keys(root: Schema, companions: _Related) -> list[tuple[Schema, list[str]]]:
    """The schemas to close, each with the keys that it keeps."""
    closed = []
    for schema in subschemas(root):
        lists_keys = any(each is not False for each in typed(schema, "properties", dict).values())
        if not lists_keys or "additionalProperties" in schema:
            continue
        group = [schema, *companions[id(schema)]]
        if any(map(_asks_for_other_keys, group)):
            continue
        names = [*dict.fromkeys(name for each in group for name in _named_keys(each))]
        if max(typed(each, "minProperties", int) for each in group) <= len(names):
            closed.append((schema, names))
    return closed


def _asks_for_other_keys(schema: Schema) -> bool:
    return schema.get("additionalProperties", False) is not False or "patternProperties" in schema


def _required(schema: Schema) -> list[str]:
    return [name for name in typed(schema, "required", list) if isinstance(name, str)]


def _named_keys(schema: Schema) -> list[str]:
    return [*typed(schema, "properties", dict), *_required(schema)]


def _companions(root: Schema) -> _Related:
    def pairs() -> Iterator[_Pair]:
        for schema in subschemas(root):
            # A value suits every one of these lists, by suiting some schema in it.
            demands = [[each] for each in typed(schema, "allOf", list)]
            demands += [typed(schema, "anyOf", list), typed(schema, "oneOf", list)]
            demands += [[resolve(schema.get("$ref"), root)], _constants(schema)]
            for one, other in combinations(demands, 2):
                yield from product(one, other)

    own = [(s, each) for s in subschemas(root) for each in _applied(s, root)[1:]]
    return _related(root, pairs(), own)


def _related(
    root: Schema, pairs: Iterable[_Pair], direct: Iterable[tuple[Schema, Schema]] = ()
) -> _Related:
    """Spreads a relation to all that its schemas combine, and to those of the same key or item."""
    related: _Related = defaultdict(list)
    seen: set[tuple[int, int]] = set()

    def spread(pairs: Iterable[_Pair]) -> Iterator[tuple[Schema, Schema]]:
        for one, other in pairs:
            yield from product(_applied(one, root), _applied(other, root))

    pending = [*direct, *spread(pairs)]
    for one, other in pending:  # it grows meanwhile
        if one is not other and (id(one), id(other)) not in seen:
            seen |= {(id(one), id(other)), (id(other), id(one))}
            related[id(one)].append(other)
            related[id(other)].append(one)
            pending += spread([*_inner_pairs(one, other), *_inner_pairs(other, one)])
    return related


def _applied(schema: object, root: Schema) -> list[Schema]:
    """The schema, and then all that it combines or refers to."""
    group, seen = [schema] if isinstance(schema, dict) else [], {id(schema)}
    for each in group:
        members = [member for key in COMBINERS for member in typed(each, key, list)]
        for member in [*members, resolve(each.get("$ref"), root), *_constants(each)]:
            if isinstance(member, dict) and id(member) not in seen:
                group.append(member)
                seen.add(id(member))
    return group


def _constants(schema: Schema) -> list[Schema]:
    """The objects and arrays in `const` and `enum`, as schemas that name their keys."""
    values = [schema.get("const"), *typed(schema, "enum", list)]
    return [_outline(value) for value in values if isinstance(value, dict | list)]


def _outline(value: object) -> Schema:
    if isinstance(value, dict):
        return {"properties": {name: _outline(each) for name, each in value.items()}}
    return {"prefixItems": [*map(_outline, value)]} if isinstance(value, list) else {}


def _inner_pairs(one: Schema, other: Schema) -> Iterator[_Pair]:
    """Their schemas that may describe the same member or item."""
    listed, patterned = typed(other, "properties", dict), typed(other, "patternProperties", dict)
    unlisted = [other.get("additionalProperties"), *patterned.values()]
    for name, member in typed(one, "properties", dict).items():
        yield from product([member], [listed[name], *unlisted[1:]] if name in listed else unlisted)
    ours = [one.get("additionalProperties"), *typed(one, "patternProperties", dict).values()]
    yield from product(ours, unlisted)

    (leading, rest), (other_leading, other_rest) = _items(one), _items(other)
    for index, item in enumerate(leading):
        yield item, other_leading[index] if index < len(other_leading) else other_rest
    yield rest, other_rest


def _items(schema: Schema) -> tuple[list[object], object]:
    return typed(schema, "prefixItems", list), schema.get("items")
