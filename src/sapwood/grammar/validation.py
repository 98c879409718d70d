"""Judges a finished JSON value by a `modernized` schema, within a deadline."""

import gc
import json
import time
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators

from sapwood.grammar.patterns import python_pattern
from sapwood.grammar.schemas import TOOL, Schema, placed, subschemas, typed

_ALWAYS_HELD = ("type", "const", "enum", "required", None)  # None: a schema of false
_Errors = Iterator[ValidationError]
_Keyword = Callable[[Any, Any, Any, Schema], _Errors | None]  # validator, its value, instance


def require_checkable(root: Schema, unheld: list[Schema]) -> None:
    """Raises ValueError. `unheld` has the keywords that llguidance never gets to judge."""
    for part in unheld:
        try:
            Draft202012Validator.check_schema(part, format_checker=None)
        except SchemaError as error:
            raise ValueError(f"{next(iter(part))} is malformed: {error.message}") from None
    try:
        _compiled_patterns([root])
    except regex.error as error:
        raise ValueError(f"a pattern is no regular expression: {error}") from None
    keywords = {keyword for schema in subschemas(root) for keyword in schema}
    # There jsonschema would search with `re`, which nothing can interrupt.
    if {"unevaluatedProperties", "patternProperties"} <= keywords:
        raise ValueError("unevaluatedProperties cannot go with patternProperties: drop one")


def _compiled_patterns(roots: Iterable[Schema]) -> dict[str, "regex.Pattern[str]"]:
    return {
        pattern: regex.compile(python_pattern(pattern), cache_pattern=False)
        for root in roots
        for schema in subschemas(root)
        for pattern in (typed(schema, "pattern", str), *typed(schema, "patternProperties", dict))
    }


class SchemaJudge:
    """jsonschema's validator, with JavaScript's patterns, decimal multiples and a deadline.

    Nothing can interrupt its making, so that is done with the grammar's. Not thread-safe.
    """

    def __init__(self, schemas: Iterable[Schema]) -> None:
        self._patterns = _compiled_patterns(schemas)
        self._deadline_s = 0.0
        keywords: dict[str, _Keyword] = {
            **Draft202012Validator.VALIDATORS,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "multipleOf": _multiple_of,
            "uniqueItems": _unique_items,
        }
        watched = {name: self._watched(name, each) for name, each in keywords.items()}
        self._validator = validators.extend(Draft202012Validator, watched)

    def problem(self, schema: Schema, text: bytes, budget_s: float) -> str | None:
        self._deadline_s = time.thread_time() + budget_s
        gc.disable()  # or a value could be blamed for a collection's time
        try:
            error = next(self._validator(schema).iter_errors(json.loads(text)), None)
        except (TimeoutError, RecursionError):
            return "cannot be checked in time: make it simpler"
        except Exception as failure:  # the schema is the user's, and the worker is everyone's
            return f"cannot be checked: {failure!r:.200}"
        finally:
            gc.enable()
        return error and f"is not met: {_described(error, {})}, which no grammar can hold"

    def _watched(self, name: str, keyword: _Keyword) -> _Keyword:
        def watched(validator: Any, value: Any, instance: Any, schema: Schema) -> _Errors:
            self._time_left_s()
            for error in keyword(validator, value, instance, schema) or ():
                if TOOL in schema:  # only here is it known whose error it is
                    error.validator = error.validator if error.schema_path else name
                    yield ValidationError(_described(error, schema), validator=TOOL)
                else:
                    yield error

        return watched

    def _time_left_s(self) -> float:
        if (left_s := self._deadline_s - time.thread_time()) <= 0:
            raise TimeoutError
        return left_s

    def _finds(self, pattern: str, text: str) -> bool:
        return bool(self._patterns[pattern].search(text, timeout=self._time_left_s()))

    def _pattern(self, _: Any, pattern: str, instance: Any, _schema: Schema) -> _Errors:
        if isinstance(instance, str) and not self._finds(pattern, instance):
            yield ValidationError("")

    def _pattern_properties(self, validator: Any, by: Schema, instance: Any, _: Schema) -> _Errors:
        for key in instance if isinstance(instance, dict) else ():
            for pattern, member in by.items():
                if self._finds(pattern, key):
                    yield from validator.descend(instance[key], member, path=key)

    def _additional_properties(
        self, validator: Any, member: Any, instance: Any, schema: Schema
    ) -> _Errors:
        listed, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
        for key in instance if isinstance(instance, dict) else ():
            if key not in listed and not any(self._finds(each, key) for each in patterns):
                yield from validator.descend(instance[key], member, path=key)


def _multiple_of(validator: Any, step: float, instance: Any, _: Schema) -> _Errors:
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError("")


def _unique_items(_: Any, is_asked: bool, instance: Any, _schema: Schema) -> _Errors:
    """jsonschema would compare each object with every other."""
    if is_asked and isinstance(instance, list) and len({*map(_frozen, instance)}) < len(instance):
        yield ValidationError("")


def _frozen(value: object) -> object:
    if isinstance(value, dict):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list) else (type(value) is bool, value)


def _described(error: ValidationError, schema: Schema) -> str:
    path = [*error.path]
    while inner := _in_the_branch_taken(error):
        error = inner
        path += error.path
    if error.validator == TOOL:
        return str(error.message)
    return placed(f"the value fails {error.validator or 'a schema of false'}", schema, path)


def _in_the_branch_taken(error: ValidationError) -> ValidationError | None:
    """The grammar admitted that one, so it has no error of a kind that grammars always hold."""
    by_branch = [(each.schema_path[0], each) for each in error.context if each.schema_path]
    others = {branch for branch, each in by_branch if each.validator in _ALWAYS_HELD}
    return next((each for branch, each in by_branch if branch not in others), None)
