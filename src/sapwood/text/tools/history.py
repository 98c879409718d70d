"""Writes tools, and a conversation's earlier calls, so that a chat template can show them."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

from sapwood.text.messages import INSTRUCTORS, Turn, reasoning_of, text_of, with_reasoning
from sapwood.text.tools.formats import ToolFormat


def with_ids(turns: list[Turn], layout: ToolFormat) -> list[Turn]:
    """Renames the calls, and their results, where the template takes one kind of id."""
    if layout.call_id is None:
        return turns
    renamed, ids, index = [], dict[str, str](), 0
    for turn in map(dict, turns):
        if "tool_calls" in turn:
            turn["tool_calls"] = list(map(dict, turn["tool_calls"]))
        for call in turn.get("tool_calls", ()):
            new_id = layout.call_id.format(name=call["function"]["name"], index=index)
            ids[call["id"]], call["id"], index = new_id, new_id, index + 1
        if turn.get("tool_call_id") in ids:
            turn["tool_call_id"] = ids[turn["tool_call_id"]]
        renamed.append(turn)
    return renamed


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each of a turn's calls gets a turn of its own, and its result follows it."""
    split: list[Turn] = []
    waiting: deque[dict[str, Any]] = deque()  # calls that have no turn yet
    for are_results, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        run = list(group)
        if are_results and waiting:
            places = {call["id"]: place for place, call in enumerate(waiting, 1)}
            run.sort(key=lambda result: places.get(result.get("tool_call_id"), 0))
        for turn in run:
            while waiting and (not are_results or split[-1]["role"] == "tool"):
                split.append(_calling(waiting.popleft()))
            waiting += turn.get("tool_calls", ())
            split.append(
                turn | {"tool_calls": [waiting.popleft()]} if "tool_calls" in turn else turn
            )
    return [*split, *map(_calling, waiting)]


def with_text_placed(turns: list[Turn], place: Literal["kept", "apart", "reasoning"]) -> list[Turn]:
    """Text beside calls gets a turn of its own before theirs, or ends their reasoning."""
    placed: list[Turn] = []
    for turn in turns:
        if place == "kept" or "tool_calls" not in turn or not (text := text_of(turn)):
            placed.append(turn)
        elif place == "apart":
            placed += _without_calls(turn), with_reasoning(turn, "") | {"content": [""]}
        else:
            reasoning = "\n\n".join(filter(None, (reasoning_of(turn), text)))
            placed.append(with_reasoning(turn, reasoning) | {"content": [""]})
    return placed


def with_calls_as_text(turns: list[Turn], layout: ToolFormat) -> list[Turn]:
    return [_calls_as_text(turn, layout) if "tool_calls" in turn else turn for turn in turns]


def with_results_as_text(turns: list[Turn]) -> list[Turn]:
    """A run of results becomes one turn of the user's."""
    plain: list[Turn] = []
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            results = (
                ["\n", "<tool_response>\n", *t["content"], "\n</tool_response>"] for t in run
            )
            plain.append({"role": "user", "content": [p for each in results for p in each][1:]})
        else:
            plain += run
    return plain


def with_description(
    turns: list[Turn], tools: Sequence[Mapping[str, Any]], layout: ToolFormat, role: str
) -> list[Turn]:
    """Tells the model of its tools in the first turn, which is given that `role` if need be."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = layout.write([("function_name", {"argument_name": "value"})])
    description = (
        f"You can call these functions:\n{listing}\n\n"
        f"To call one, write:\n{example}\n"
        "You will then be given its result. If no function helps, answer in plain words."
    )
    first, *rest = turns
    if first["role"] in INSTRUCTORS:
        return [first | {"content": [*first["content"], f"\n\n{description}"]}, *rest]
    if first["role"] == role:
        return [first | {"content": [f"{description}\n\n", *first["content"]]}, *rest]
    return [{"role": role, "content": [description]}, *turns]


def _calling(call: dict[str, Any]) -> Turn:
    return {"role": "assistant", "content": [""], "tool_calls": [call]}


def _calls_as_text(turn: Turn, layout: ToolFormat) -> Turn:
    functions = (call["function"] for call in turn["tool_calls"])
    calls = layout.write((function["name"], function["arguments"]) for function in functions)
    content = [*turn["content"], f"\n{calls}" if text_of(turn) else calls]
    return _without_calls(turn) | {"content": content}


def _without_calls(turn: Turn) -> Turn:
    return {key: value for key, value in turn.items() if key != "tool_calls"}
