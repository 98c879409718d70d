"""What a format of tool calls is, and the states that several kinds have in common."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sapwood.text.markup import MarkupState, States
from sapwood.text.tools.values import Notation, bare


@dataclass(frozen=True)
class ToolFormat:
    states: States
    # How calls are written. $NAME, $ARGUMENTS, $KEY and $VALUE stand for those.
    call: str
    around: tuple[str, str] = ("", "")
    between: str = "\n"
    pair: str | None = None  # one argument, where they are not one JSON object
    pair_separator: str = ""
    # Markers that are ordinary text too, so that a tool's name alone after one is no call.
    unsure: tuple[str, ...] = ()
    # The one kind of id that the family's chat template takes.
    call_id: str | None = None
    notation: Notation | None = None  # of the value in a pair; with none it is bare text
    # What every call begins with. From there, a grammar can hold it to its schema...
    triggers: tuple[str, ...] = ()
    first_triggers: tuple[str, ...] = ()  # the same, but only at the answer's start
    # ...as `call` and `around` write it, or else in these spellings.
    held_calls: tuple[str, ...] = ()
    json_call: str | None = None  # in place of `call`, for a schema that pairs cannot be held to
    # States that forgive mistakes, beside the others or in their place. A grammar leaves none.
    slips: States = field(default_factory=dict)
    is_message: bool = False  # a call stands in place of the answer, and ends the turn

    @property
    def openers(self) -> set[str]:
        """The markers that lead from text towards a call, and are nothing else."""
        moves = self.states["text"].moves
        return {marker for marker, target in moves.items() if target != "text"} - {*self.unsure}

    @property
    def only_first(self) -> "ToolFormat | None":
        """For an answer that is either calls or JSON. None if its start cannot tell which."""
        if self.first_triggers or self.is_message:
            return None
        start = MarkupState("text", self.states["text"].moves, otherwise="answer")
        return replace(self, states={**self.states, "start": start, "answer": MarkupState("text")})

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        written = (
            self.call.replace("$NAME", name).replace("$ARGUMENTS", self._arguments(arguments))
            for name, arguments in calls
        )
        return self.between.join(written).join(self.around)

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.pair is None:
            return json.dumps(arguments, ensure_ascii=False)
        spell = self.notation.write if self.notation else bare
        return self.pair_separator.join(
            self.pair.replace("$KEY", key).replace("$VALUE", spell(v))
            for key, v in arguments.items()
        )


def gap_state(moves: Mapping[str, str]) -> MarkupState:
    """Between markers. Anything else there is text."""
    return MarkupState("gap", moves, otherwise="text")


def json_states(then: str) -> States:
    """From after the brace of {"name": ..., "arguments": ...}, with its keys in any order."""
    ends = {",": "members", "}": then}
    spellings = ('"arguments"', '"parameters"', '"args"', '"input"')
    keys = {'"name"': "to_name", **dict.fromkeys(spellings, "to_arguments")}
    return {
        "members": MarkupState("stray", {**keys, ":": "other", **ends}, nests=True),
        "other": MarkupState("stray", ends, nests=True),
        "to_name": MarkupState("stray", {'"': "name", **ends}),
        "name": MarkupState("name", {'"': "members"}),
        "to_arguments": MarkupState("stray", {":": "arguments", **ends}, nests=True),
        "arguments": MarkupState("arguments", ends, nests=True),
    }


JSON_CALL = '{"name": "$NAME", "arguments": $ARGUMENTS}'
PROSE = dict.fromkeys(" \n", "text")  # ends what might have been a name
