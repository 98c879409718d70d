"""What the replies of completions and chat share: the envelope, usage and the end of a choice."""

import time
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from fastapi import HTTPException
from msgspec.structs import replace

from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.engine.inputs.job import Job
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.server.http.body import Body
from sapwood.server.http.responses import encode
from sapwood.server.openai.fields import model_name, tokenizer_of
from sapwood.text.parts import End

_MARK = "<text>"


class OpenAIReplies(ABC):
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, core: Core, job: Job, body: Body, rid: object) -> None:
        stream_options = body.get("stream_options")
        if not isinstance(stream_options, dict | None):
            raise RequestError("stream_options", "must be an object")
        stream_options = stream_options or {}

        # /generate ends such a choice as aborted, but here a choice has no place for the reason.
        if lost_turn := next(filter(None, (prompt.lost_turn for prompt in job.prompts)), None):
            raise RequestError(*lost_turn.split(": ", 1))

        self.job = job
        self._tokenizer = tokenizer_of(core)
        self._envelope = {
            # Every choice's id begins with a lone rid, so /abort_request finds them all by it.
            "id": rid if isinstance(rid, str) else job.rid_of(0),
            "object": self.event_object if job.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name(core, body),
        }
        self._ends_with_usage, self._repeats_usage = (
            fields.flag(f"stream_options.{name}", stream_options.get(name))
            for name in ("include_usage", "continuous_usage_stats")
        )
        self._has_logprobs = job.prompts[0].logprobs is not None
        # Whether a delta's text is all that its event holds.
        self._is_plain = not (
            self._has_logprobs or self._repeats_usage or job.prompts[0].wants_states
        )
        self._hidden_size = core.info.hidden_size
        self._states: dict[int, list[float]] = {}  # at each choice's last position so far
        self._reports_cache = core.settings.enable_cache_report
        self._latest: dict[int, Delta] = {}  # of each choice that has begun
        self._frames: dict[int, tuple[bytes, bytes]] = {}  # the JSON around each choice's text
        self._num_unfinished = job.num_choices

    @abstractmethod
    def _contents(self, delta: Delta, is_first: bool) -> tuple[list[Json], End | None]:
        """The route's own keys of the choice, for each event that it needs, and its end.

        A whole reply, and plain text, need exactly one.
        """

    def _opening(self) -> Json | None:
        """What a stream sends before any of a choice's content, if the route has such a thing."""
        return None

    def _num_reasoning_tokens(self) -> int:
        return 0

    def whole(self, results: list[Delta]) -> Json:
        self._latest = {delta.index: delta for delta in results}
        choices = [choice for delta in results for choice in self._choices(delta, is_first=True)]
        return {**self._envelope, "choices": choices, "usage": self.usage()}

    def events(self, delta: Delta) -> list[bytes]:
        is_first = delta.index not in self._latest
        self._latest[delta.index] = delta
        if self._is_plain and not (is_first or delta.finish):
            before, after = self._frames.get(delta.index) or self._new_frame(delta)
            return [before + encode(delta.text) + after]

        choices = self._choices(delta, is_first)
        if is_first and (opening := self._opening()):
            choices.insert(0, _choice(delta.index, opening))
        events = [self._event([choice]) for choice in choices]
        if delta.finish:
            self._num_unfinished -= 1
            if self._ends_with_usage and not self._num_unfinished:
                events.append(self._event([]))
        return events

    def _event(self, choices: list[Json]) -> bytes:
        usage = self.usage() if self._repeats_usage or not choices else None
        return encode({**self._envelope, "choices": choices, "usage": usage})

    def _new_frame(self, delta: Delta) -> tuple[bytes, bytes]:
        """Most of a choice's events differ only in their text, so the rest is encoded once."""
        event = self._event(self._choices(replace(delta, text=_MARK), is_first=False))
        before, _, after = event.rpartition(encode(_MARK))  # what the client wrote comes earlier
        self._frames[delta.index] = before, after
        return before, after

    def _choices(self, delta: Delta, is_first: bool) -> list[Json]:
        contents, end = self._contents(delta, is_first)
        choices = [_choice(delta.index, content) for content in contents]
        if delta.states:
            rows = np.frombuffer(delta.states, np.float32)
            self._states[delta.index] = rows[-self._hidden_size :].tolist()
        if end and delta.index in self._states:
            choices[-1].get("delta", choices[-1])["hidden_states"] = self._states.pop(delta.index)
        if end:
            choices[-1] |= {"finish_reason": end.reason, "matched_stop": end.matched}
        return choices

    def usage(self) -> Json:
        """A prompt counts once, however many samples it has."""
        num_prompt = sum(len(prompt.token_ids) for prompt in self.job.prompts)
        num_completion = sum(delta.completion_tokens for delta in self._latest.values())
        num_reasoning = self._num_reasoning_tokens()
        usage: Json = {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_completion,
            "total_tokens": num_prompt + num_completion,
            "reasoning_tokens": num_reasoning,  # where SGLang's clients look
            "prompt_tokens_details": None,
            "completion_tokens_details": {"reasoning_tokens": num_reasoning},
        }
        if self._reports_cache:
            # Later samples always hit what the first has computed, which is no saving to report.
            firsts = (delta for delta in self._latest.values() if delta.index % self.job.n == 0)
            num_cached = sum(delta.cached_tokens for delta in firsts)
            usage["prompt_tokens_details"] = {"cached_tokens": num_cached}
        return usage

    def _token_name(self, token_id: int) -> str:
        """Part of a character is spelled out as OpenAI does, so that no two such names collide."""
        spelling = self._tokenizer.token_bytes(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def end_of(delta: Delta) -> End | None:
    finish = delta.finish
    if finish and finish.status_code:  # a choice has no place for the reason of a failure
        raise HTTPException(finish.status_code, finish.message)
    return End(finish.reason, finish.matched) if finish else None


def _choice(index: int, content: Json) -> Json:
    return {"index": index, **content, "finish_reason": None, "matched_stop": None}
