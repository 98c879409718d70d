"""Writes tools, and a conversation's earlier calls, so that a chat template can show them."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, groupby
from typing import Any, Literal

from sapwood.text.messages import INSTRUCTORS, Turn, joined, reasoning_of, text_of, with_reasoning
from sapwood.text.tools.formats.base import ToolFormat


def with_results_paired(turns: list[Turn]) -> list[Turn]:
    """Results follow their calls at once and in their order, and each pair has its own id.

    Most templates show no id, so the order is all that a model has. A result that answers no call
    is shown by the user. No later arrangement changes the order of images.
    """
    paired: list[Turn] = []
    taken, spare = {""}, (f"call_{number}" for number in count())
    for said, heard in _exchanges(turns):
        results = [turn for turn in heard if turn["role"] == "tool"]
        first = next((place for place, turn in enumerate(said) if "tool_calls" in turn), None)
        if first is None or not results:
            paired += said + [_shown([turn]) if turn["role"] == "tool" else turn for turn in heard]
            continue
        calling = joined(said[first], *said[first:])  # some clients send a message for each call
        answers, strays = _matched(calling["tool_calls"], results)
        calls = []
        for place, call in enumerate(calling["tool_calls"]):
            call_id = call["id"]
            while call_id in taken:
                call_id = next(spare)
            taken.add(call_id)
            calls.append(call | {"id": call_id})
            if place in answers:
                answers[place] = answers[place] | {"tool_call_id": call_id}
        paired += *said[:first], calling | {"tool_calls": calls}
        paired += (answers[place] for place in sorted(answers))
        paired += [_shown(strays)] if strays else []
        paired += (turn for turn in heard if turn["role"] != "tool")
    return paired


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
    for turn, results in _with_results(turns):
        if "tool_calls" not in turn:
            split.append(turn)
            continue
        for place, call in enumerate(turn["tool_calls"]):
            split.append(_calling(call) if place else turn | {"tool_calls": [call]})
            split += [results[call["id"]]] if call["id"] in results else []
    return split


def with_open_calls_as_text(turns: list[Turn], layout: ToolFormat) -> list[Turn]:
    """Those that have no result, as when they were cut short or the user broke in."""
    closed: list[Turn] = []
    for turn, results in _with_results(turns):
        calls = turn.get("tool_calls", ())
        if unanswered := [call for call in calls if call["id"] not in results]:
            turn = _calls_as_text(turn | {"tool_calls": unanswered}, layout)
            if results:
                turn["tool_calls"] = [call for call in calls if call["id"] in results]
        closed += turn, *results.values()
    return closed


def with_spoken_calls_as_text(
    turns: list[Turn], layout: ToolFormat, keeps_results: bool
) -> list[Turn]:
    """A turn that has both text and calls is given as the model wrote it."""
    written: list[Turn] = []
    for turn, by_id in _with_results(turns):
        results = [*by_id.values()]
        if "tool_calls" in turn and text_of(turn).strip():
            turn = _calls_as_text(turn, layout)
            results = results if keeps_results else with_results_as_text(results)
        written += turn, *results
    return written


def with_text_placed(turns: list[Turn], place: Literal["apart", "reasoning"]) -> list[Turn]:
    """Text beside calls gets a turn of its own before theirs, or ends their reasoning."""
    placed: list[Turn] = []
    for turn in turns:
        if "tool_calls" not in turn or not (text := text_of(turn)):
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
    for are_results, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        run = list(group)
        plain += [_shown(run)] if are_results else run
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


def _exchanges(turns: list[Turn]) -> Iterator[tuple[list[Turn], list[Turn]]]:
    """Each run of the assistant's turns, with the others' that follow it. Either may be empty."""
    said: list[Turn] = []
    for is_own, run in groupby(turns, lambda turn: turn["role"] == "assistant"):
        if is_own:
            said = list(run)
        else:
            yield said, list(run)
            said = []
    yield said, []


def _matched(
    calls: list[dict[str, Any]], results: list[Turn]
) -> tuple[dict[int, Turn], list[Turn]]:
    """Each result under its call's place, and the rest. Order decides where ids do not."""
    places: dict[str, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call["id"]].append(place)
    answers, unmatched, strays = dict[int, Turn](), list[Turn](), list[Turn]()
    for result in results:
        if waiting := places.get(result.get("tool_call_id", "")):
            answers[waiting.popleft()] = result
        else:
            unmatched.append(result)
    free = deque(place for place in range(len(calls)) if place not in answers)
    if not answers and len(results) == len(calls):  # some proxies respell the ids of one side
        return dict(enumerate(results)), []
    for result in unmatched:
        if free and not (result.get("tool_call_id") and calls[free[0]]["id"]):
            answers[free.popleft()] = result
        else:
            strays.append(result)
    return answers, strays


def _with_results(turns: list[Turn]) -> list[tuple[Turn, dict[str, Turn]]]:
    """Each other turn of a paired conversation, with the results that follow it by their ids."""
    grouped: list[tuple[Turn, dict[str, Turn]]] = []
    for turn in turns:
        if turn["role"] == "tool":
            grouped[-1][1][turn["tool_call_id"]] = turn
        else:
            grouped.append((turn, {}))
    return grouped


def _shown(results: Iterable[Turn]) -> Turn:
    tagged = (["\n", "<tool_response>\n", *t["content"], "\n</tool_response>"] for t in results)
    return {"role": "user", "content": [part for each in tagged for part in each][1:]}


def _calling(call: dict[str, Any]) -> Turn:
    return {"role": "assistant", "content": [""], "tool_calls": [call]}


def _calls_as_text(turn: Turn, layout: ToolFormat) -> Turn:
    functions = (call["function"] for call in turn["tool_calls"])
    calls = layout.write((function["name"], function["arguments"]) for function in functions)
    content = [*turn["content"], f"\n{calls}" if text_of(turn) else calls]
    return _without_calls(turn) | {"content": content}


def _without_calls(turn: Turn) -> Turn:
    return {key: value for key, value in turn.items() if key != "tool_calls"}
