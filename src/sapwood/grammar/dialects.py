"""Respells what older drafts and OpenAPI say in a schema, as today's JSON Schema says it."""

import re

from sapwood.grammar.references import flattened
from sapwood.grammar.schemas import COMBINERS, Schema, subschemas, typed

_COUNT = re.compile("m(in|ax)(Length|Items|Properties|Contains)")
_ANCHOR = re.compile(r"[A-Za-z_][\w.:-]*")


def modernized(root: Schema) -> Schema:
    """And flattened. It uses up `root`."""
    has_bare_ids = bool(re.search("draft-0[34]", str(root.get("$schema"))))
    is_before_2019 = "draft-0" in str(root.get("$schema"))
    for schema in subschemas(root):
        if is_before_2019 and "$ref" in schema and schema is not root:  # it then set no base
            schema.pop("id" if has_bare_ids else "$id", None)
        if isinstance(name := schema.get("id"), str) and (has_bare_ids or name.startswith("#")):
            schema.setdefault("$id", schema.pop("id"))
        if isinstance(schema.get("$id"), str):
            _split_id(schema)
    root = flattened(root)
    for schema in [*subschemas(root)]:
        _respell(schema)
        if schema.get("nullable") is True:
            _admit_null(schema)
    return root


def _respell(schema: Schema) -> None:
    rest = schema.pop("additionalItems", True)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], rest
    for name, needs in typed(schema, "dependencies", dict).items():
        keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
        schema[keyword] = typed(schema, keyword, dict) | {name: needs}
    schema.pop("dependencies", None)
    for keyword in filter(_COUNT.fullmatch, schema):
        if isinstance(count := schema[keyword], float) and count.is_integer():
            schema[keyword] = int(count)
    for exclusive, inclusive in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        is_flag = isinstance(schema.get(exclusive), bool)
        if is_flag and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)


def _split_id(schema: Schema) -> None:
    address, _, fragment = schema.pop("$id").partition("#")
    if address:
        schema["$id"] = address
    if _ANCHOR.fullmatch(fragment):
        schema.setdefault("$anchor", fragment)


def _admit_null(schema: Schema) -> None:
    """Other keywords say nothing of null."""
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    for keyword, null in ("type", "null"), ("enum", None):
        if isinstance(listed := schema.get(keyword), list) and null not in listed:
            schema[keyword] = [*listed, null]
    keywords = "const", "$ref", "not", "if", "then", "else", *COMBINERS
    if demands := {key: schema.pop(key) for key in keywords if key in schema}:
        schema["anyOf"] = [demands, {"type": "null"}]
