"""What the replies of completions and chat share: the envelope, usage and the end of a choice."""

import time
from abc import ABC, abstractmethod
from typing import Annotated, ClassVar, Generic, Literal, TypeVar

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from sapwood.engine.core import Core
from sapwood.engine.inputs.job import Job
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.schema import doc
from sapwood.server.common.generating import GeneratingBody, StreamOptions
from sapwood.server.http.responses import encode

_MARK = "<text>"


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    reasoning_tokens: int  # where SGLang's clients look
    prompt_tokens_details: Annotated[dict[str, int] | None, doc("Has cached_tokens.")]
    completion_tokens_details: Annotated[dict[str, int], doc("Has reasoning_tokens.")]


class BaseChoice(Struct, kw_only=True):
    index: int
    hidden_states: list[float] | UnsetType = UNSET
    finish_reason: Literal["stop", "length", "tool_calls", "abort"] | None = None
    matched_stop: int | str | None = None

    def add_states(self, states: list[float]) -> None:
        self.hidden_states = states


C = TypeVar("C", bound=BaseChoice)


class CompletionReply(Struct, Generic[C]):
    id: str
    object: str
    created: int
    model: str
    choices: list[C]
    usage: CompletionUsage | None


class OpenAIReplies(ABC):
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, core: Core, job: Job, body: GeneratingBody) -> None:
        self.job, first = job, job.prompts[0]
        # Every choice's id begins with a lone rid, so /abort_request finds them all by it.
        rid = job.rid_of(0) if isinstance(body.rid, list) else first.batch_rid or first.rid
        kind = self.event_object if job.stream else self.whole_object
        model = core.adapters.name_of(body.model, body.lora_path)
        self._envelope = rid, kind, int(time.time()), model
        self._options = body.stream_options or StreamOptions()
        self._has_logprobs = first.request.logprobs is not None
        # Whether a delta's text is all that its event holds.
        self._is_plain = not (
            self._has_logprobs or self._options.continuous_usage_stats or first.request.wants_states
        )
        self._hidden_size = core.info.hidden_size
        self._states: dict[int, list[float]] = {}  # at each choice's last position so far
        self._reports_cache = core.settings.enable_cache_report
        self._latest: dict[int, Delta] = {}  # of each choice that has begun
        self._frames: dict[int, tuple[bytes, bytes]] = {}  # the JSON around each choice's text
        self._num_unfinished = job.num_choices

    @abstractmethod
    def _contents(self, delta: Delta, is_first: bool) -> list[BaseChoice]:
        """One for each event that the delta needs. A whole reply, and plain text, need one."""

    def _ends_in_calls(self, last: Delta) -> bool:
        return False

    def _num_reasoning_tokens(self) -> int:
        return 0

    def whole(self, results: list[Delta]) -> CompletionReply[BaseChoice]:
        self._latest = {delta.index: delta for delta in results}
        choices = [choice for delta in results for choice in self._choices(delta, is_first=True)]
        return CompletionReply(*self._envelope, choices, self._usage())

    def events(self, delta: Delta) -> list[bytes]:
        is_first = delta.index not in self._latest
        self._latest[delta.index] = delta
        if self._is_plain and not (is_first or delta.finish):
            before, after = self._frames.get(delta.index) or self._new_frame(delta)
            return [before + encode(delta.text) + after]

        events = [self._event([choice]) for choice in self._choices(delta, is_first)]
        if delta.finish:
            self._num_unfinished -= 1
            if self._options.include_usage and not self._num_unfinished:
                events.append(self._event([]))
        return events

    def _event(self, choices: list[BaseChoice]) -> bytes:
        usage = self._usage() if self._options.continuous_usage_stats or not choices else None
        return encode(CompletionReply(*self._envelope, choices, usage))

    def _new_frame(self, delta: Delta) -> tuple[bytes, bytes]:
        """Most of a choice's events differ only in their text, so the rest is encoded once."""
        event = self._event(self._choices(replace(delta, text=_MARK), is_first=False))
        before, _, after = event.rpartition(encode(_MARK))  # what the client wrote comes earlier
        self._frames[delta.index] = before, after
        return before, after

    def _choices(self, delta: Delta, is_first: bool) -> list[BaseChoice]:
        choices = self._contents(delta, is_first)
        if delta.states:
            rows = np.frombuffer(delta.states, np.float32)
            self._states[delta.index] = rows[-self._hidden_size :].tolist()
        if delta.finish in ("stop", "length", "abort"):  # `_contents` has raised for any other
            last = choices[-1]
            if delta.index in self._states:
                last.add_states(self._states.pop(delta.index))
            if self._ends_in_calls(delta):
                last.finish_reason = "tool_calls"
            else:
                last.finish_reason, last.matched_stop = delta.finish, delta.matched
        return choices

    def _usage(self) -> CompletionUsage:
        """A prompt counts once, however many samples it has."""
        num_prompt = sum(len(prompt.token_ids) for prompt in self.job.prompts)
        num_new = sum(delta.completion_tokens for delta in self._latest.values())
        num_reasoning, cached = self._num_reasoning_tokens(), None
        if self._reports_cache:
            # Later samples always hit what the first has computed, which is no saving to report.
            firsts = (delta for delta in self._latest.values() if delta.index % self.job.n == 0)
            cached = {"cached_tokens": sum(delta.cached_tokens for delta in firsts)}
        details = {"reasoning_tokens": num_reasoning}
        return CompletionUsage(
            num_prompt, num_new, num_prompt + num_new, num_reasoning, cached, details
        )
