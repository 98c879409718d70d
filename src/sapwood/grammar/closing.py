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
    """In place. Raises ValueError, but whatever is malformed is left for the compiler to refuse."""
    companions = _companions(root)
    for schema, names in _closed_keys(root, companions):
        _close(schema, names)
    for schema in subschemas(root):
        _check_count([schema, *companions[id(schema)]])


def with_rivals_keys(root: Schema) -> Schema:
    """Closes it in place, so that a `oneOf`'s branches exclude each other only if they truly do.

    Closing keeps branch B from taking A's keys, but A's values may suit B as it was written, and
    are then invalid. So here B takes A's keys, unless it requires one that A never writes.
    """
    branches = (typed(schema, "oneOf", list) for schema in subschemas(root))
    rivals = _related(root, (pair for each in branches for pair in combinations(each, 2)))
    companions = _companions(root)
    closed = _closed_keys(root, companions)
    keys = {id(schema): names for schema, names in closed}
    for schema, names in closed:
        required = {name for each in [schema, *companions[id(schema)]] for name in _required(each)}
        writable = [keys.get(id(rival), _required(rival)) for rival in rivals[id(schema)]]
        borrowed = [
            name
            for rival, its_keys in zip(rivals[id(schema)], writable, strict=True)
            if id(rival) not in keys or required <= {*its_keys}
            for name in its_keys
        ]
        _close(schema, names + borrowed)
    return root


def _check_count(group: list[Schema]) -> None:
    """A grammar cannot keep a model from writing a key of its own twice."""
    num_sure = len({name for each in group for name in _required(each)}) + 1
    if typed(group[0], "minProperties", int) > num_sure and not any(
        each.get("additionalProperties") is False and "patternProperties" not in each
        for each in group
    ):
        raise ValueError("minProperties cannot count keys that are not listed: require them")


def _close(schema: Schema, names: list[str]) -> None:
    schema["properties"] = {name: schema["properties"].get(name, True) for name in names}
    schema["additionalProperties"] = False


def _closed_keys(root: Schema, companions: _Related) -> list[tuple[Schema, list[str]]]:
    """The schemas to close, each with the keys that it keeps."""
    closed = []
    for schema in subschemas(root):
        if not typed(schema, "properties", dict) or "additionalProperties" in schema:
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
    if isinstance(schema.get("items"), list):  # the older drafts' way
        return schema["items"], schema.get("additionalItems")
    return typed(schema, "prefixItems", list), schema.get("items")
