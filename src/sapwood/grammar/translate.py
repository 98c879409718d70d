"""Writes each kind of constraint as an llguidance grammar. Raises ValueError."""

import json
import re
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from sapwood.grammar.closing import close_objects
from sapwood.grammar.constraint import Constraint
from sapwood.grammar.tags import tags_to_lark


class Translator:
    def __init__(self, special_ids: dict[str, int], whitespace_pattern: str | None) -> None:
        """`special_ids` has the tokens that llguidance never matches as text."""
        self._special_ids = special_ids
        # Left to itself, whitespace is unbounded, and none of it can be forced.
        self._layout: dict[str, Any] = (
            {"whitespace_pattern": whitespace_pattern}
            if whitespace_pattern
            else {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        )

    def grammar(self, constraint: Constraint) -> str:
        parts = self._parts(constraint)
        if constraint.preamble:
            parts = [
                {"lark_grammar": "start: @preamble @body"},
                {"name": "preamble", "lark_grammar": constraint.preamble},
                parts[0] | {"name": "body"},
                *parts[1:],
            ]
        return json.dumps({"grammars": parts})

    def _parts(self, constraint: Constraint) -> list[dict[str, Any]]:
        """The first is the root, and names the others."""
        match constraint.kind:
            case "regex":
                # Otherwise \d takes every script's digits, which few programs can read.
                return [{"lark_grammar": f"start: /{regex_to_lark(constraint.text, 'd')}/"}]
            case "ebnf":
                return [{"lark_grammar": _ebnf_to_lark(constraint.text)}]
            case "json_schema":
                return [self._schema(_parse(constraint.text))]
            case "structural_tag":
                lark, schemas = tags_to_lark(_parse(constraint.text), self._special_ids)
                named = [self._schema(each) | {"name": name} for name, each in schemas.items()]
                return [{"lark_grammar": lark}, *named]

    def _schema(self, schema: object) -> dict[str, Any]:
        if schema is False:
            raise ValueError("is unsatisfiable: the schema is false")
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise ValueError("must hold a JSON schema, which is an object")
        if "x-guidance" in schema:  # it could turn off the refusal of keywords
            raise ValueError("x-guidance is not supported: leave it out")
        close_objects(schema)
        return {"json_schema": schema | {"x-guidance": self._layout}}


def _parse(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"is not valid JSON ({error})") from None


def _ebnf_to_lark(text: str) -> str:
    is_lark = re.search(r"(?m)^[ \t]*start[ \t]*:(?!:=)", text)
    try:
        return text if is_lark else gbnf_to_lark(text)
    except RecursionError:
        raise
    except Exception as error:  # the converter raises nothing narrower
        raise ValueError(f"is not a GBNF grammar with a rule named root ({error})") from None
