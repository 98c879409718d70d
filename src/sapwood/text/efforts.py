"""Says how hard a model should reason, in whichever way its chat template has for that."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, get_args

from sapwood.protocol.json import Json
from sapwood.text.messages import INSTRUCTORS, Turn

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_LEVELS: tuple[Effort, ...] = get_args(Effort)[1:]
SWITCHES = ("enable_thinking", "thinking")
# Variable -> the efforts at which it is true.
_FLAGS = {
    **dict.fromkeys(SWITCHES, _LEVELS),
    "low_effort": ("minimal", "low"),
    "medium_effort": ("medium",),
}
# What a template with no switch looks for in the system prompt: for off, and for on.
_SPOKEN = [("/no_think", "/think"), ("{'reasoning': False}", "{'reasoning': True}")]


def variables_for(effort: Effort, read: Collection[str], is_known: Callable[[str], bool]) -> Json:
    """Of the variables that a template reads. An unknown level becomes the nearest."""
    variables: Json = {name: effort in efforts for name, efforts in _FLAGS.items() if name in read}
    if "thinking_budget" in read and effort == "none":  # Seed-OSS has no other switch
        variables["thinking_budget"] = 0
    if "reasoning_effort" in read:
        place = get_args(Effort).index(effort) - 0.75  # in the levels; a tie goes to the higher
        nearest = sorted(_LEVELS, key=lambda level: abs(_LEVELS.index(level) - place))
        variables["reasoning_effort"] = next(filter(is_known, [effort, *nearest]), effort)
    return variables


def with_spoken_switch(turns: list[Turn], source: str, is_on: bool) -> list[Turn]:
    """For the templates, such as the earlier Nemotrons', that are told in words."""
    word = next((words[is_on] for words in _SPOKEN if words[0] in source), None)
    if word is None:
        return turns
    first, *rest = turns
    if first["role"] in INSTRUCTORS:
        return [first | {"content": [*first["content"], f"\n{word}"]}, *rest]
    return [{"role": "system", "content": [word]}, *turns]


def is_switched_off(variables: Mapping[str, Any], read: Collection[str]) -> bool:
    return any(variables.get(name) is False for name in SWITCHES if name in read)
