"""Writes each kind of constraint as an llguidance grammar. Raises ValueError."""

import json
import re
from typing import Any

from llguidance.gbnf_to_lark import gbnf_to_lark

from sapwood.grammar.closing import close_objects, subschemas
from sapwood.grammar.constraint import Constraint
from sapwood.grammar.numbers import fit_numbers
from sapwood.grammar.patterns import lark_regex
from sapwood.grammar.tags import tags_to_lark

# A comment, a string, a regex, or the name of a special token.
_LARK_PART = re.compile(r'(?://|#).*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|<[^<>\s]+>')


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
                return [{"lark_grammar": f"start: {lark_regex(constraint.text)}"}]
            case "ebnf":
                lark = _LARK_PART.sub(self._by_id, _ebnf_to_lark(constraint.text))
                return [{"lark_grammar": lark}]
            case "json_schema":
                return [self._schema(_parse(constraint.text))]
            case "structural_tag":
                lark, schemas = tags_to_lark(_parse(constraint.text), self._special_ids)
                named = [self._schema(each) | {"name": name} for name, each in schemas.items()]
                return [{"lark_grammar": lark}, *named]

    def _by_id(self, part: re.Match[str]) -> str:
        """The matcher's tokenizer does not know the names of special tokens."""
        token_id = self._special_ids.get(part[0])
        return part[0] if token_id is None else f"<[{token_id}]>"

    def _schema(self, schema: object) -> dict[str, Any]:
        if schema is False:
            raise ValueError("is unsatisfiable: the schema is false")
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise ValueError("must hold a JSON schema, which is an object")
        if "x-guidance" in schema:  # it could turn off the refusal of keywords
            raise ValueError("x-guidance is not supported: leave it out")
        for each in subschemas(schema):
            if each.get("uniqueItems") is False:  # it asks for nothing, but would be refused
                del each["uniqueItems"]
        fit_numbers(schema)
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
