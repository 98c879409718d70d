"""Structural tags: free text in which a trigger opens `begin`, a value and `end`."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sapwood.grammar.spelling import cut_at_special_tokens


class _Field(Struct, forbid_unknown_fields=True):
    """Between its ends is JSON of `schema`, or one of `choices`, or else any text."""

    begin: str
    end: Annotated[str, Meta(pattern=r"\S")]
    schema: dict[str, Any] | bool | None = None
    choices: list[str] = []
    optional: bool = False


class _Structure(Struct, forbid_unknown_fields=True):
    begin: str
    end: str
    schema: dict[str, Any] | bool | None = None
    fields: list[_Field] | None = None

    def __post_init__(self) -> None:
        if (self.schema is None) == (self.fields is None):
            raise ValueError("give either schema or fields")


class _Tags(Struct, forbid_unknown_fields=True):
    structures: Annotated[list[_Structure], Meta(min_length=1)]
    triggers: Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1)]
    type: Literal["structural_tag"] = "structural_tag"
    stop_after_first: bool = False


def tags_to_lark(given: object, special_ids: dict[str, int]) -> tuple[str, dict[str, object]]:
    """The grammar, less the rules of its JSON values, and the schemas of those by name."""
    try:
        tags = msgspec.convert(given, _Tags)
    except msgspec.ValidationError as error:
        shape = "{structures: [{begin, schema, end}], triggers}"
        raise ValueError(f"must be {shape} ({error})") from None
    triggers = list(dict.fromkeys(tags.triggers))
    for index, structure in enumerate(tags.structures):
        if sum(map(structure.begin.startswith, triggers)) != 1:
            raise ValueError(f"the begin of structure {index} must start with exactly one trigger")

    # Text never holds a trigger, not even one that is a special token and is spelled out.
    any_trigger = " | ".join(map(_quoted, triggers))
    any_tag = " | ".join(f"tag_{i}" for i in range(len(triggers)))
    rules = [
        f"start: {any_tag} | TEXT" if tags.stop_after_first else f"start: ({any_tag})* TEXT",
        "ANY: /(?s:.*)/",
        f"TEXT: ANY & ~(ANY ({any_trigger}) ANY)",
    ]
    schemas: dict[str, object] = {}
    closings: dict[str, str] = {}  # of free text -> its rule's name

    def json_value(schema: object) -> str:
        schemas[name := f"schema_{len(schemas)}"] = schema
        return name

    def field_value(field: _Field) -> str:
        """With the field's end."""
        end = _spell(field.end, special_ids)
        if field.schema is not None:
            return f"{json_value(field.schema)} {end}"
        if field.choices:
            return f"({' | '.join(map(_quoted, field.choices))}) {end}"
        closing = field.end.rstrip()
        name = closings.setdefault(closing, f"free_{len(closings)}")
        return f"{name} {_spell(field.end[len(closing) :], special_ids)}"

    def inside(structure: _Structure) -> str:
        if structure.fields is None:
            return json_value(structure.schema)
        return " ".join(
            f"({_spell(each.begin, special_ids)} {field_value(each)}){'?' * each.optional}"
            for each in structure.fields
        )

    for number, trigger in enumerate(triggers):
        opened = [each for each in tags.structures if each.begin.startswith(trigger)]
        if not opened:
            raise ValueError(f"trigger {number} starts no structure's begin")
        # The trigger's plain start ends the text. A special token ends it by itself.
        starts = (cut_at_special_tokens(s.begin, special_ids)[0] for s in opened)
        lead = min((start[: len(trigger)] for start in starts), key=len)
        if lead == trigger:
            rules.append(f"lead_{number}[lazy]: TEXT {_quoted(lead)}")
        else:
            rules.append(f"LEAD_{number}: TEXT {_quoted(lead)}\nlead_{number}: LEAD_{number}")
        choices = " | ".join(
            f"{_spell(s.begin[len(lead) :], special_ids)} {inside(s)} {_spell(s.end, special_ids)}"
            for s in opened
        )
        rules.append(f"tag_{number}: lead_{number} ({choices})")
    rules += (_free_text(name, closing, special_ids) for closing, name in closings.items())
    return "\n".join(rules), schemas


def _free_text(name: str, closing: str, special_ids: dict[str, int]) -> str:
    """The rule for any text, up to and with the first `closing`."""
    plain, *rest = cut_at_special_tokens(closing, special_ids)
    if not rest:
        return f"{name}[lazy]: ANY {_quoted(closing)}"
    text = f"{name.upper()}: (ANY & ~(ANY {_quoted(closing)} ANY)) {_quoted(plain)}"
    return f"{text}\n{name}: {name.upper()} {_spell(''.join(rest), special_ids)}"


def _spell(text: str, special_ids: dict[str, int]) -> str:
    pieces = enumerate(cut_at_special_tokens(text, special_ids))
    return " ".join(f"<[{special_ids[x]}]>" if i % 2 else _quoted(x) for i, x in pieces if x)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
