"""Respells what older drafts and OpenAPI say in a schema, as today's JSON Schema says it."""

import re

from sapwood.grammar.schemas import COMBINERS, Schema, subschemas

_ANCHOR = re.compile(r"[A-Za-z_][\w.:-]*")


def modernize(root: Schema) -> None:
    """In place."""
    has_bare_ids = bool(re.search("draft-0[34]", str(root.get("$schema"))))
    for schema in subschemas(root):
        schema.pop("$schema", None)  # an older draft would pass over the newer keywords
        if schema.get("uniqueItems") is False:  # it asks for nothing, but would be refused
            del schema["uniqueItems"]
        if isinstance(name := schema.get("id"), str) and (has_bare_ids or name.startswith("#")):
            schema.setdefault("$id", schema.pop("id"))
        if isinstance(schema.get("$id"), str):
            _split_id(schema)
    for schema in [*subschemas(root)]:
        if schema.get("nullable") is True:
            _admit_null(schema)


def _split_id(schema: Schema) -> None:
    address, _, fragment = schema.pop("$id").partition("#")
    if address:
        schema["$id"] = address
    if _ANCHOR.fullmatch(fragment):
        schema.setdefault("$anchor", fragment)


def _admit_null(schema: Schema) -> None:
    """Other keywords say nothing of null, and stay where a `$ref` may point to them."""
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    for keyword, null in ("type", "null"), ("enum", None):
        if isinstance(listed := schema.get(keyword), list) and null not in listed:
            listed.append(null)
    if demands := {key: schema.pop(key) for key in ("const", "$ref", *COMBINERS) if key in schema}:
        schema["anyOf"] = [demands, {"type": "null"}]
