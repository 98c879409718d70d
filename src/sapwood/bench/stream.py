"""Reads one completion, keeping only when its tokens arrived and how many there were."""

from collections import defaultdict
from time import perf_counter
from typing import Any

import msgspec
from msgspec import Struct

from sapwood.bench.http import ExchangeError, excerpt
from sapwood.protocol.sse import DONE, SseReader


class _ChunkChoice(Struct, gc=False):
    index: int = 0
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _StreamChunk(Struct, gc=False):
    choices: list[_ChunkChoice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_StreamChunk).decode


class Stream:
    def __init__(self) -> None:
        self.arrivals: dict[int, list[float]] = defaultdict(list)  # by choice: its events' times
        self.reported_tokens: int | None = None  # from the server's `usage`
        self.cached_tokens = 0
        self._finish_reasons: dict[int, str] = {}
        self._reader = SseReader()

    @property
    def num_tokens(self) -> int:
        return self.reported_tokens or sum(map(len, self.arrivals.values()))

    def receive(self, chunk: bytes) -> None:
        now = perf_counter()
        for data in self._reader.feed(chunk):
            if data != DONE:
                self._read_event(data, now)

    def check(self, num_choices: int, tokens_each: int) -> None:
        """Raises ExchangeError unless all that was asked for has come."""
        if len(self._finish_reasons) != num_choices:
            raise ExchangeError("the stream ended before every choice had a finish_reason")
        for reason in self._finish_reasons.values():
            if reason != "length":
                hint = ": the server must honour ignore_eos" if reason == "stop" else ""
                raise ExchangeError(f"finish_reason was {reason!r}, not 'length'{hint}")
        if self.reported_tokens not in (None, num_choices * tokens_each):
            raise ExchangeError("usage.completion_tokens differs from the tokens asked for")

    def _read_event(self, data: bytearray, now: float) -> None:
        try:
            event = _decode(data)
        except ValueError:
            raise ExchangeError(f"an event is not a completion: {excerpt(data)}") from None
        if event.error is not None:
            raise ExchangeError(f"an error in the stream: {excerpt(data)}")
        if event.usage is not None:
            self.reported_tokens = event.usage.completion_tokens
            if details := event.usage.prompt_tokens_details:
                self.cached_tokens = details.cached_tokens or 0
        for choice in event.choices or ():
            times = self.arrivals[choice.index]
            if choice.finish_reason is not None:
                self._finish_reasons[choice.index] = choice.finish_reason
                if times and not choice.text:
                    continue  # some servers send the reason in an event of its own
            times.append(now)


class WholeReply(Stream):
    """One that is not streamed, and so is like a stream of one event."""

    def __init__(self) -> None:
        super().__init__()
        self._body = bytearray()

    def receive(self, chunk: bytes) -> None:
        self._body += chunk

    def check(self, num_choices: int, tokens_each: int) -> None:
        self._read_event(self._body, perf_counter())
        super().check(num_choices, tokens_each)
