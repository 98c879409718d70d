"""Rearranges a conversation, so that a template which would lose part of it has nothing to lose."""

from collections.abc import Callable
from itertools import groupby

from sapwood.text.messages import (
    INSTRUCTORS,
    MediaPart,
    Turn,
    joined,
    reasoning_of,
    text_of,
    with_reasoning,
)
from sapwood.text.reasoning import ReasoningFormat

# Whether a template shows each message of a conversation with these roles, apart and in order.
Keeps = Callable[..., bool]

# What the assistant says between a result and the user, where a template wants it to. Some refuse
# an empty turn, and a model that is shown one learns to write them.
_ACKNOWLEDGEMENT = "Noted."


def with_names(turns: list[Turn]) -> list[Turn]:
    """Says in its text who wrote a message.

    A model copies the form of its own turns, so beyond the user's a name is said only where it
    tells speakers apart.
    """
    speakers = {(turn["role"], turn["name"]) for turn in turns if turn.get("name")}
    roles = [role for role, _ in speakers]
    named = {"user", *(role for role in (*INSTRUCTORS, "assistant") if roles.count(role) > 1)}
    return [
        turn | {"content": [f"{turn['name']}: ", *turn["content"]]}
        if turn.get("name") and turn["role"] in named
        else turn
        for turn in turns
    ]


def with_reasoning_split(turns: list[Turn], layout: ReasoningFormat) -> list[Turn]:
    """An answer that was sent back as the model wrote it, markup and all, is read."""

    def split(turn: Turn) -> Turn:
        reasoning, answer = layout.split(text_of(turn))
        return with_reasoning(turn, reasoning or reasoning_of(turn)) | {"content": [answer]}

    return [
        split(turn) if turn["role"] == "assistant" and layout.marks(text_of(turn)) else turn
        for turn in turns
    ]


def without_silences(turns: list[Turn]) -> list[Turn]:
    """Leaves out the assistant's turns that ended before any text or call."""
    return [turn for turn in turns if _voice(turn) != "assistant" or any(turn["content"])] or turns


def with_media_moved(turns: list[Turn], shows_media: Callable[[str], bool]) -> list[Turn]:
    """The user shows, as soon as results allow, the pictures that another role has no place for."""
    moved: list[Turn] = []
    waiting: list[MediaPart] = []
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        media = [part for part in turn["content"] if isinstance(part, MediaPart)]
        if media and (waiting or not shows_media(turn["role"])):
            turn = turn | {"content": [text_of(turn)]}
            waiting += media
        moved.append(turn)
        if waiting and not (following and following["role"] == "tool"):
            moved.append({"role": "user", "content": waiting})
            waiting = []
    return moved


def with_calls_joined(turns: list[Turn], keeps: Keeps) -> list[Turn]:
    """What the assistant says just before its calls joins their turn, if it cannot have its own."""
    merged: list[Turn] = []
    for turn in turns:
        start = len(merged)
        while _voice(turn) == "call" and start and _voice(merged[start - 1]) == "assistant":
            start -= 1
        if merged[start:] and not keeps("user", "assistant", "call", "tool", "assistant", "user"):
            merged[start:] = [joined(turn, *merged[start:], turn)]
        else:
            merged.append(turn)
    return merged


def with_gaps_filled(turns: list[Turn], keeps: Keeps) -> list[Turn]:
    """For templates whose speakers take turns, with the user first."""
    filled: list[Turn] = []
    before = "system"
    is_asked = any(turn["role"] == "user" for turn in turns)
    for turn in turns:
        match before, voice := _voice(turn):
            case "system", "assistant" | "call":
                opening = ["call", "tool", "assistant"] if voice == "call" else ["assistant"]
                may_open = keeps(*opening, "user") and (is_asked or keeps(*opening))
                if not may_open and keeps("user", *opening, "user"):
                    filled.append({"role": "user", "content": [""]})
            case "tool", "user" if not keeps("user", "call", "tool", "user"):
                filled.append({"role": "assistant", "content": [_ACKNOWLEDGEMENT]})
        filled.append(turn)
        before = before if voice == "system" else voice
    return filled


def with_runs_merged(turns: list[Turn], keeps: Keeps) -> list[Turn]:
    """Messages of one role in a row become one, where the template has a place for only one."""
    merged: list[Turn] = []
    for role, group in groupby(turns, _voice):
        run = list(group)
        pair = [turn["role"] for turn in run[:2]]
        around = {"system": [*pair, "user"], "user": pair, "assistant": ["user", *pair, "user"]}
        if len(run) > 1 and role in around and not keeps(*around[role]):
            run = [joined(run[0], *run)]
        merged += run
    return merged


def with_instructions_folded(turns: list[Turn], keeps: Keeps, keeps_first: bool) -> list[Turn]:
    """A system message that the template has no place for is said where it stands, as the user."""
    folded: list[Turn] = []
    is_opening = True
    for turn in turns:
        role = turn["role"]
        is_opening &= role in INSTRUCTORS
        is_kept = role not in INSTRUCTORS or (
            keeps_first if is_opening else _keeps_late(role, keeps)
        )
        folded.append(turn if is_kept else turn | {"role": "user", "is_folded": True})

    # It joins the user's own words beside it, and does not part a call from its results.
    arranged: list[Turn] = []
    for is_asking, group in groupby(folded, lambda turn: turn["role"] in ("user", "tool")):
        run = list(group)
        if is_asking and any("is_folded" in turn for turn in run):
            results = [turn for turn in run if turn["role"] == "tool"]
            said = joined({"role": "user"}, *(turn for turn in run if turn["role"] == "user"))
            has_user = any(turn["role"] == "user" and "is_folded" not in turn for turn in run)
            run = [*results, said]
            if results and not has_user and not keeps("user", "call", "tool", "user"):
                run[-2:] = [joined(results[-1], results[-1], said)]
        arranged += run
    return arranged


def _keeps_late(role: str, keeps: Keeps) -> bool:
    endings = ["assistant", role, "user"], [role], [role, "user"]
    return all(keeps("system", "user", *ending) for ending in endings)


def _voice(turn: Turn) -> str:
    if "tool_calls" in turn:
        return "call"
    return "system" if turn["role"] in INSTRUCTORS else str(turn["role"])
