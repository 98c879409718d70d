"""Runs a chat template on turns, in the form that it reads. That is found by trying it."""

import json
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import groupby, pairwise
from typing import Any, Literal

from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.text.messages import (
    INSTRUCTORS,
    REASONING_KEYS,
    MediaPart,
    Turn,
    reasoning_of,
    text_of,
)
from sapwood.text.sandbox import Template

_PROBE = "sapwood_probe"
_PROBE_TOOL: Json = {
    "type": "function",
    "function": {
        "name": f"{_PROBE}_tool",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
_NUM_PROBE_ROUNDS = 16  # some templates keep only the last few
_OPENING_CHARACTERS = 8


def _probe_call(number: int, key: str) -> dict[str, Any]:
    function = {"name": f"{_PROBE}_tool", "arguments": {key: 1}}
    return {"id": f"{number:09d}", "type": "function", "function": function}


_SAID, _RESULT = f"{_PROBE}_said", f"{_PROBE}_result"
_QUESTION: Turn = {"role": "user", "content": ["?"]}
_ANSWER: Turn = {"role": "assistant", "content": ["."]}
_CALLING: Turn = {"role": "assistant", "content": [""], "tool_calls": [_probe_call(0, "a")]}
_ANSWERED: Turn = {"role": "tool", "content": [_RESULT], "tool_call_id": f"{0:09d}"}


class ProbedTemplate:
    """Each of its traits is tried once, when first asked for. Raises jinja2.TemplateSyntaxError."""

    def __init__(
        self,
        source: str,
        tool_source: str | None,
        named_tokens: Mapping[str, str],
        defaults: Mapping[str, Any],
        media_text: str,
    ) -> None:
        self._template = Template(source)
        self._tool_template = Template(tool_source) if tool_source else self._template
        self._named_tokens, self._defaults, self._media_text = named_tokens, defaults, media_text
        self.variables = self._template.variables | self._tool_template.variables
        # Many templates drop, without a word, a message whose role they do not know.
        self._knows_developer = "'developer'" in source or '"developer"' in source
        self._shows, self.keeps = cache(self._shown), cache(self._is_kept)
        self.takes_effort, self.takes_answer = cache(self._takes_effort), cache(self._takes_answer)
        self.shows_media = cache(self._shows_media)

    def drops(self, role: str) -> bool:
        """Whether a lone message of that role is lost without an error."""
        shown = self._shows(role)
        return _PROBE not in shown if shown is not None else "messages" not in self.variables

    @cached_property
    def conversation_fault(self) -> str | None:
        """Why it cannot lay out an ordinary conversation, if it cannot."""
        roles = ["user", *["assistant", "user"] * _NUM_PROBE_ROUNDS]
        turns: list[Turn] = [{"role": role, "content": ["?"]} for role in roles]
        try:
            lost = self.first_lost(turns, (), {**self._defaults, "add_generation_prompt": True})
        except RequestError as error:
            return str(error)
        return None if lost is None else f"it drops a message of the {lost['role']}'s"

    @property
    def shows_pairs(self) -> bool:
        """Whether it lays out a query and a document, as a reranker's does."""
        shown = self._shows("query", "document") or ""
        return f"{_PROBE}0" in shown and f"{_PROBE}1" in shown

    @cached_property
    def user_opening(self) -> str:
        """The last few characters before a user's text."""
        before, found, _ = (self._shows("user", "assistant", "user") or "").partition(f"{_PROBE}2")
        return before[-_OPENING_CHARACTERS:] if found else ""

    def has_place_for_system(self, turns: list[Turn], has_tools: bool) -> bool:
        """Many templates show a system prompt only if the user speaks next, or last.

        With tools, a later turn may end in a result, and moving it then would lose the cache.
        """
        speakers = [turn["role"] for turn in turns if turn["role"] not in INSTRUCTORS]
        ending = {"assistant": ["assistant"], "tool": ["call", "tool"]}
        roles = ["user", *ending.get(speakers[-1], [])] if "user" in speakers else []
        shapes = [roles]
        if speakers and speakers[0] != "user":  # an answer may be laid out by what follows it
            shapes = [["assistant", *roles], ["assistant", "user"]]
        if has_tools and self.reads_calls:
            shapes.append(["user", "call", "tool"])
        texts = (self._shows("system", *shape) or "" for shape in shapes)
        return all(f"{_PROBE}0" in text and f"{_PROBE}0{_PROBE}" not in text for text in texts)

    def first_lost(
        self, turns: list[Turn], tools: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> Turn | None:
        """Raises RequestError if the template fails."""
        marks = [secrets.token_hex(8) for _ in turns]
        pairs = list(zip(turns, marks, strict=True))
        marked = [turn | {"content": [*turn["content"], mark]} for turn, mark in pairs]
        text = self.laid_out(marked, tools, variables)
        return next((turn for turn, mark in pairs if text_of(turn) and mark not in text), None)

    def laid_out(
        self, turns: list[Turn], tools: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        try:
            return self._run(list(map(self._message, turns)), tools, variables)
        except Exception as error:  # a template can raise anything
            raise RequestError("messages", f"the chat template failed: {error!s:.300}") from None

    def _message(self, turn: Turn) -> dict[str, Any]:
        message = turn | {"content": self._content(turn["content"])}
        if turn["role"] == "developer" and not self._knows_developer:
            message["role"] = "system"
        if (reasoning := reasoning_of(turn)) and self.reasoning_key:
            message[self.reasoning_key] = reasoning
        elif turn["role"] == "assistant" and self._needs_reasoning:
            message["reasoning_content"] = ""
        if "tool_calls" in turn and self._reads_arguments == "json":
            message["tool_calls"] = list(map(_with_json_arguments, turn["tool_calls"]))
        return message

    def _content(self, parts: list[str | MediaPart]) -> str | list[dict[str, Any]]:
        has_media = any(isinstance(part, MediaPart) for part in parts)
        if self._reads_only_parts or (has_media and self._reads_media):
            return list(_as_parts(parts))
        return "".join(part if isinstance(part, str) else self._media_text for part in parts)

    def _run(
        self,
        messages: list[dict[str, Any]],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
    ) -> str:
        template = self._tool_template if tools else self._template
        arguments = {"messages": messages, "tools": list(tools) or None}
        return template.render({"documents": None, **variables, **self._named_tokens, **arguments})

    def _trial(
        self,
        *messages: Json,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Json | None = None,
    ) -> str:
        """Empty if the template fails."""
        try:
            return self._run(list(messages), tools, variables or self._defaults)
        except Exception:
            return ""

    def _shown(self, *roles: str, pictured: str | None = None) -> str | None:
        """A conversation of numbered probes, or None if that is refused.

        The roles "call" and "calls" are the assistant's, with one call and with two. Turns of the
        role `pictured` have an image.
        """
        turns: list[Turn] = []
        for place, role in enumerate(roles):
            turn: Turn = {"role": role, "content": [f"{_PROBE}{place}"]}
            if role in ("call", "calls"):
                calls = [
                    _probe_call(n, f"{_PROBE}{place}_{n}") for n in range(1 + (role == "calls"))
                ]
                turn = {"role": "assistant", "content": [""], "tool_calls": calls}
            elif role == "tool":
                number = roles[:place].count("tool")
                turn |= {"tool_call_id": f"{number:09d}", "name": f"{_PROBE}_tool"}
            if role == pictured:
                turn["content"].append(MediaPart("image", ""))
            turns.append(turn)
        tools = [_PROBE_TOOL] if "tool" in roles or "call" in roles else []
        try:
            return self.laid_out(turns, tools, {**self._defaults, "add_generation_prompt": True})
        except RequestError:
            return None

    def _is_kept(self, *roles: str) -> bool:
        """Whether each message is shown, in its order and apart from the next."""
        if "call" in roles and self._reads_arguments is None:  # it is given calls as text
            roles = tuple("assistant" if role == "call" else role for role in roles)
        text = self._shows(*roles) or ""
        starts = [text.find(f"{_PROBE}{place}") for place in range(len(roles))]
        return starts[0] >= 0 and all(a + len(_PROBE) + 1 < b for a, b in pairwise(starts))

    def _shows_media(self, role: str) -> bool:
        """Whether a picture in a turn of that role adds what one of the user's does."""
        if role == "user" or not self._reads_media:
            return True
        shapes = {"tool": ["user", "call", "tool"], "assistant": ["user", "assistant", "user"]}
        roles = shapes.get(role, [role, "user"])
        plain, own, users = (
            Counter("".join((self._shows(*shape, pictured=pictured) or "").split()))
            for shape, pictured in ((roles, None), (roles, role), (["user"], "user"))
        )
        return own - plain == users - Counter("".join((self._shows("user") or "").split()))

    @cached_property
    def always_prompts(self) -> bool:
        """A template without the switch may have no opening to write, or may always write it."""
        if "add_generation_prompt" in self.variables:
            return False
        answered, continued = (self._shows("user", "assistant", *more) for more in ([], ["user"]))
        ended = (answered or "").rstrip().removesuffix(self._named_tokens.get("eos_token", ""))
        return continued is not None and not continued.startswith(ended)

    @cached_property
    def reads_names(self) -> bool:
        return _PROBE in self._trial(self._message(_QUESTION | {"name": _PROBE}))

    @cached_property
    def reads_tools(self) -> bool:
        return _PROBE in self._trial(self._message(_QUESTION), tools=[_PROBE_TOOL])

    @cached_property
    def reads_calls(self) -> bool:
        """And their results."""
        return self._reads_arguments is not None and self.reads_results

    @cached_property
    def reads_results(self) -> bool:
        return f"{_PROBE}2" in (self._shows("user", "call", "tool") or "")

    @cached_property
    def reads_several_calls(self) -> bool:
        shown = self._shows("user", "calls", "tool", "tool") or ""
        return all(f"{_PROBE}{each}" in shown for each in ("1_0", "1_1", "2", "3"))

    @cached_property
    def _reads_only_parts(self) -> bool:
        as_text, as_parts = (
            _PROBE in self._trial({"role": "user", "content": content})
            for content in (_PROBE, [{"type": "text", "text": _PROBE}])
        )
        return as_parts and not as_text

    @cached_property
    def _reads_media(self) -> bool:
        text = {"type": "text", "text": _PROBE}
        without, with_image = (
            self._trial({"role": "user", "content": content})
            for content in ([text], [{"type": "image"}, text])
        )
        is_dumped = repr(text) in with_image or json.dumps(text) in with_image
        return _PROBE in with_image and with_image != without and not is_dumped

    @cached_property
    def _reads_arguments(self) -> Literal["object", "json"] | None:
        """Most templates take an object. Some join the arguments to other text, or drop calls."""
        key = f"{_PROBE}_key"
        call = _probe_call(0, key)
        question, answer = (
            self._message({"role": role, "content": [""]}) for role in ("user", "assistant")
        )
        as_object, as_json = (
            self._trial(question, answer | {"tool_calls": [each]}, tools=[_PROBE_TOOL])
            for each in (call, _with_json_arguments(call))
        )
        if key in as_object and repr(key) not in as_object:
            return "object"
        return "json" if key in as_json else None

    @cached_property
    def _needs_reasoning(self) -> bool:
        """Whether it refuses an answer that has none, not even an empty one."""
        question, answer = ({"role": role, "content": "?"} for role in ("user", "assistant"))
        with_empty = answer | {"reasoning_content": ""}
        return not self._trial(question, answer) and bool(self._trial(question, with_empty))

    @cached_property
    def reasoning_key(self) -> str | None:
        """Where in an assistant's message it looks for reasoning."""
        return next(
            (
                key
                for key in REASONING_KEYS
                for turn in (_ANSWER, _CALLING)
                if _SAID in self._exchange(self._message(turn) | {key: _SAID})
            ),
            None,
        )

    @cached_property
    def text_beside_calls(self) -> Literal["kept", "apart", "reasoning"] | None:
        """Where it has a place for that text: in the calls' turn, before it, or as reasoning."""
        calling, said = self._message(_CALLING), self._message(_ANSWER | {"content": [_SAID]})
        alone, beside = self._exchange(calling), calling | {"content": said["content"]}
        shown = self._exchange(beside | {self.reasoning_key or "": "?"})
        is_moved = _SAID in shown.partition(_RESULT)[2]
        if not alone:
            return "kept"
        if _SAID in shown and not is_moved:  # DeepSeek V3's shows it only beside the first call
            again = self._exchange(calling, self._message(_ANSWERED), beside)
            return "kept" if _SAID in again or not again else None
        if self._exchange(said, calling).replace(_SAID, "", 1) == alone:
            return "apart"
        return "reasoning" if self.reasoning_key and not shown else None

    @cached_property
    def _tool_repairs(self) -> list[Callable[[Json], Json]]:
        """Those that it cannot do without."""
        question, function = self._message(_QUESTION), _PROBE_TOOL["function"]
        counted = {"type": "integer", "description": "", "enum": [1], "default": 1}
        hard = {
            _described: {key: function[key] for key in ("name", "parameters")},
            _with_parameters: {key: function[key] for key in ("name", "description")},
            _without_bare_schemas: function | {"parameters": {"properties": {"a": True}}},
            _with_spelled_defaults: function | {"parameters": {"properties": {"a": counted}}},
        }
        return [
            repair
            for repair, each in hard.items()
            if not self._trial(question, tools=[_PROBE_TOOL | {"function": each}])
        ]

    def repaired(self, tool: Mapping[str, Any]) -> Json:
        """The same tool, in a form that the template does not fail on."""
        function = tool["function"]
        for repair in self._tool_repairs:
            function = repair(function)
        return {**tool, "function": function}

    def _takes_effort(self, effort: str) -> bool:
        variables = {
            **self._defaults,
            "enable_thinking": effort != "none",
            "reasoning_effort": effort,
        }
        return bool(self._trial(self._message(_QUESTION), variables=variables))

    def _takes_answer(self, text: str) -> bool:
        return bool(self._exchange(self._message(_ANSWER | {"content": [text]})))

    def _exchange(self, *answers: Json) -> str:
        """A question, the answers, and the result of the last one's call if it has one."""
        if "tool_calls" not in answers[-1]:
            return self._trial(self._message(_QUESTION), *answers)
        messages = self._message(_QUESTION), *answers, self._message(_ANSWERED)
        return self._trial(*messages, tools=[_PROBE_TOOL])


def _as_parts(parts: list[str | MediaPart]) -> Iterator[dict[str, Any]]:
    """Neighbouring texts are joined, since some templates read only a message's first."""
    for is_text, run in groupby(parts or [""], lambda part: isinstance(part, str)):
        if is_text:
            yield {"type": "text", "text": "".join(map(str, run))}
        else:
            yield from ({"type": part.kind} for part in run if isinstance(part, MediaPart))


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _described(function: Json) -> Json:
    return {**function, "description": function.get("description", "")}


def _with_parameters(function: Json) -> Json:
    return {
        **function,
        "parameters": function.get("parameters", {"type": "object", "properties": {}}),
    }


def _without_bare_schemas(function: Json) -> Json:
    """`true` and `false` are schemas too, of any value and of none."""

    def as_object(schema: Any) -> Any:
        return {} if schema is True else {"not": {}} if schema is False else schema

    return _with_each_property(function, as_object)


def _with_spelled_defaults(function: Json) -> Json:
    """Harmony's template joins the default of a choice to other text, as if it were a string."""

    def spelled(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(default := schema.get("default", ""), str):
            return schema | {"default": json.dumps(default)}
        return schema

    return _with_each_property(function, spelled)


def _with_each_property(function: Json, change: Callable[[Any], Any]) -> Json:
    parameters = function.get("parameters", {})
    if not isinstance(properties := parameters.get("properties"), dict):
        return function
    changed = {key: change(schema) for key, schema in properties.items()}
    return function | {"parameters": parameters | {"properties": changed}}
