"""Structural tags: free text in which a trigger opens `begin`, a JSON value and `end`."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sapwood.grammar.spelling import cut_at_special_tokens


class _Structure(Struct, forbid_unknown_fields=True):
    begin: str
    schema: dict[str, Any] | bool
    end: str


class _Tags(Struct, forbid_unknown_fields=True):
    structures: Annotated[list[_Structure], Meta(min_length=1)]
    triggers: Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1)]
    type: Literal["structural_tag"] = "structural_tag"


def tags_to_lark(given: object, special_ids: dict[str, int]) -> tuple[str, dict[str, object]]:
    """The grammar, and the schemas that it refers to, by name."""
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
    rules = [
        "start: ({})* TEXT".format(" | ".join(f"tag_{i}" for i in range(len(triggers)))),
        "ANY: /(?s:.*)/",
        f"TEXT: ANY & ~(ANY ({any_trigger}) ANY)",
    ]
    for number, trigger in enumerate(triggers):
        opened = [(i, s) for i, s in enumerate(tags.structures) if s.begin.startswith(trigger)]
        if not opened:
            raise ValueError(f"trigger {number} starts no structure's begin")
        # The trigger's plain start ends the text. A special token ends it by itself.
        starts = (cut_at_special_tokens(s.begin, special_ids)[0] for _, s in opened)
        lead = min((start[: len(trigger)] for start in starts), key=len)
        if lead == trigger:
            rules.append(f"lead_{number}[lazy]: TEXT {_quoted(lead)}")
        else:
            rules.append(f"LEAD_{number}: TEXT {_quoted(lead)}\nlead_{number}: LEAD_{number}")
        choices = " | ".join(
            f"{_spell(s.begin[len(lead) :], special_ids)} @schema_{i} {_spell(s.end, special_ids)}"
            for i, s in opened
        )
        rules.append(f"tag_{number}: lead_{number} ({choices})")
    return "\n".join(rules), {f"schema_{i}": s.schema for i, s in enumerate(tags.structures)}


def _spell(text: str, special_ids: dict[str, int]) -> str:
    pieces = enumerate(cut_at_special_tokens(text, special_ids))
    return " ".join(f"<[{special_ids[x]}]>" if i % 2 else _quoted(x) for i, x in pieces if x)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
