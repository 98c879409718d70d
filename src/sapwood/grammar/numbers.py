"""llguidance reads a schema's numbers as doubles, and slips at the edges of what it admits."""

import math

from sapwood.grammar.schemas import Schema, subschemas

_EXACT_UP_TO = 2**53
_WIDEST_BOUND = 2**63  # that it can write a pattern for
_DIGITS = 15  # that a double always keeps
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


def fit_numbers(root: Schema) -> None:
    """In place: moves some bounds inwards. Raises ValueError for a value that would change."""
    for schema in subschemas(root):
        for keyword in ("const", "enum", "multipleOf"):
            if _has_long_integer(schema.get(keyword)):
                raise ValueError(f"{keyword} holds an integer beyond 2^53: make it a string")
        if schema.get("type") != "integer":
            _step_off(schema, "exclusiveMinimum", "minimum")
            _step_off(schema, "exclusiveMaximum", "maximum")
        for keyword, inwards in _INWARDS.items():
            bound = schema.get(keyword)
            if isinstance(bound, int | float) and abs(bound) > _EXACT_UP_TO:
                if inwards * bound >= _WIDEST_BOUND:
                    raise ValueError(f"{keyword} leaves no number within 2^63 of zero")
                nearest = float(max(-_WIDEST_BOUND, min(bound, _WIDEST_BOUND)))
                # Once for the rounding here, and once for its own when it prints the bound.
                schema[keyword] = int(nearest + 2 * inwards * math.ulp(nearest))


def _step_off(schema: Schema, exclusive: str, inclusive: str) -> None:
    """llguidance admits an excluded whole number if the range ends within 1 of it, as (0, 0.5]."""
    bound, inwards = schema.get(exclusive), _INWARDS[exclusive]
    if isinstance(bound, bool) or not isinstance(bound, int | float):
        return
    if 0 <= inwards * bound < 10 ** (_DIGITS - 1) and bound == int(bound):
        step = 10.0 ** (len(str(abs(int(bound)))) - _DIGITS)
        given = schema.get(inclusive, bound)
        if isinstance(given, int | float) and inwards * given <= inwards * bound:
            schema[inclusive] = round(bound + inwards * step, _DIGITS)
            del schema[exclusive]


def _has_long_integer(value: object) -> bool:
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, list):
        return any(map(_has_long_integer, value))
    return isinstance(value, int) and abs(value) > _EXACT_UP_TO
