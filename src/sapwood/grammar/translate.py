"""Writes each kind of constraint as an llguidance grammar. Raises ValueError."""

import json
import re
from typing import Any

from llguidance import LLTokenizer

from sapwood.grammar.begun import DepartureError, begun_tokens, laid_out, opened_json
from sapwood.grammar.constraint import Constraint
from sapwood.grammar.dialects import modernized
from sapwood.grammar.gbnf import read_gbnf
from sapwood.grammar.holding import hold
from sapwood.grammar.lark import rules_to_lark
from sapwood.grammar.matchers import after_tokens, new_matcher, problem_of, with_checks
from sapwood.grammar.patterns import lark_regex
from sapwood.grammar.schemas import Schema, subschemas, unwrapped
from sapwood.grammar.tags import tags_to_lark

_GBNF_ROOT = re.compile(r"(?m)^[ \t]*root\s*::=")
_LARK_START = re.compile(r"(?m)^[ \t]*[?!]?start(?:\.\d+|\[.*\])?[ \t]*:(?!:=)")
_KEYWORD = re.compile(
    r"[$].*|x-.*|(min|max|exclusiveM|unevaluated|dependen|content).*|.*(Of|[iI]tems|[pP]roperties)"
    r"|type|enum|const|required|pattern|format|not|if|then|else|contains|propertyNames"
    r"|title|description|default|examples|definitions|deprecated|readOnly|writeOnly"
)
# A comment, a string, a regex, or the name of a special token.
_LARK_PART = re.compile(r'(?://|#).*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|<[^<>\s]+>')


class Translator:
    def __init__(
        self, tokenizer: LLTokenizer, special_ids: dict[str, int], whitespace_pattern: str | None
    ) -> None:
        """`special_ids` has the tokens that llguidance never matches as text."""
        self._tokenizer = tokenizer
        self._special_ids = special_ids
        self._gap = "" if whitespace_pattern else " "
        # Left to itself, whitespace is unbounded, and none of it can be forced.
        self._layout: dict[str, Any] = (
            {"whitespace_pattern": whitespace_pattern}
            if whitespace_pattern
            else {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        )

    def grammar(self, constraint: Constraint) -> str:
        parts, checks = self._parts(constraint)
        if constraint.preamble:
            parts = [
                {"lark_grammar": "start: @preamble @body"},
                {"name": "preamble", "lark_grammar": constraint.preamble},
                parts[0] | {"name": "body"},
                *parts[1:],
            ]
        grammar = json.dumps({"grammars": parts})
        # A match has not begun while its preamble is still to come.
        grammar = grammar if constraint.preamble else self._after_begun(grammar, constraint)
        return with_checks(grammar, checks)

    def _after_begun(self, grammar: str, constraint: Constraint) -> str:
        """Text that no match starts with is a lead-in, after which the match is still to come."""
        text, opened = constraint.begun, ""
        if constraint.kind == "json_schema":
            opened = opened_json(text)
            text = laid_out(opened or text, self._gap)
        if not text:
            return grammar
        matcher = new_matcher(self._tokenizer, grammar)
        if problem := problem_of(matcher):
            raise ValueError(problem)
        try:
            token_ids = begun_tokens(matcher, self._tokenizer, self._special_ids, text)
        except DepartureError:
            if opened:
                raise
            return grammar
        return after_tokens(grammar, token_ids)

    def _parts(self, constraint: Constraint) -> tuple[list[dict[str, Any]], dict[str, Schema]]:
        """The first is the root, and names the others. With them, what is left to check."""
        schemas: dict[str, object] = {}
        match constraint.kind:
            case "regex":
                lark = f"start: {lark_regex(constraint.text)}"
            case "ebnf":
                lark = self._lark(constraint.text)
            case "json_schema":
                lark, schemas = "start: value", {"value": _parse(constraint.text)}
            case "structural_tag":
                lark, schemas = tags_to_lark(_parse(constraint.text), self._special_ids)
        parts = []
        checks: dict[str, Schema] = {}
        for name, given in schemas.items():
            held, check = hold(modernized(_checked(unwrapped(given))))
            options = {"x-guidance": self._layout | _escapes(held)}
            parts.append({"name": name, "json_schema": held | options})
            lark += f"\n{name}{'[capture]' * bool(check)}: @{name}"
            checks |= {name: check} if check else {}
        if constraint.kind == "json_schema" and not checks:
            return parts, checks
        return [{"lark_grammar": lark}, *parts], checks

    def _lark(self, ebnf: str) -> str:
        if _LARK_START.search(ebnf) and not _GBNF_ROOT.search(ebnf):
            return _LARK_PART.sub(self._by_id, ebnf)
        return rules_to_lark(read_gbnf(ebnf, self._token_id), self._tokenizer)

    def _token_id(self, literal: str) -> int:
        if literal in self._special_ids:
            return self._special_ids[literal]
        number = re.fullmatch(r"<\[([0-9]{1,10})\]>", literal)
        token_ids = [int(number[1])] if number else self._tokenizer.tokenize_str(literal)
        if len(token_ids) != 1 or token_ids[0] >= self._tokenizer.vocab_size:
            raise ValueError("this model has no such token: put text in quotes")
        return token_ids[0]

    def _by_id(self, part: re.Match[str]) -> str:
        """The matcher's tokenizer does not know the names of special tokens."""
        token_id = self._special_ids.get(part[0])
        return part[0] if token_id is None else f"<[{token_id}]>"


def _checked(schema: object) -> Schema:
    if schema is False:
        raise ValueError("is unsatisfiable: the schema is false")
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise ValueError("must hold a JSON schema, which is an object")
    if "x-guidance" in schema:  # it could turn off the refusal of keywords
        raise ValueError("x-guidance is not supported: leave it out")
    strange = [key for key in schema if not _KEYWORD.fullmatch(key)]
    if strange and schema.keys() <= {*strange, "title", "description"}:  # perhaps a sample value
        raise ValueError(
            f"would enforce nothing, since {strange[0][:40]!r} is no keyword of JSON Schema: "
            'write {"type": "object", "properties": {...}}'
        )
    return schema


def _escapes(schema: Schema) -> dict[str, str]:
    """With \\u, a key could be spelled so that it gets past its own schema."""
    needs_them = "\\u00" in json.dumps(schema, ensure_ascii=False)  # for a control character
    if needs_them or not any(map(_mixes_keys, subschemas(schema))):
        return {}
    return {"json_allowed_escapes": '"\\bfnrt'}


def _mixes_keys(schema: Schema) -> bool:
    """Whether some keys have schemas of their own, beside keys that the model makes up."""
    is_open = schema.get("additionalProperties") is not False
    return "patternProperties" in schema or (is_open and bool(schema.get("properties")))


def _parse(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"is not valid JSON ({error})") from None
