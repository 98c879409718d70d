"""One sample of one prompt, from its first event to its finish."""

import time
from copy import copy

from sapwood.engine.inputs.job import Job
from sapwood.engine.outputs.delta import Delta
from sapwood.engine.outputs.generation import Mailbox
from sapwood.protocol.errors import RequestError
from sapwood.protocol.messages import Event, FinishReason, TokenLogprobs
from sapwood.protocol.request import Request
from sapwood.text.detokenizer import Detokenizer
from sapwood.text.stops import StopScanner
from sapwood.text.tokenizer import Tokenizer

_TOKENS_PER_DECODING = 16  # so that replies which end together have little left to do


class Choice:
    """Events go in through `add`, and deltas come out through `take`.

    It has the last word on where the output ends: the worker may run on past a stop string.
    Only a choice with stops or logprobs is decoded token by token. Any other is decoded in runs,
    and when taken.
    """

    def __init__(
        self, job: Job, index: int, request: Request, mailbox: Mailbox, tokenizer: Tokenizer | None
    ) -> None:
        prompt = job.prompt_of(index)
        params = prompt.params
        self.job, self.index, self.request, self.mailbox = job, index, request, mailbox
        self.may_retry = True  # on another replica, if its own is lost
        self.finish: FinishReason | None = None
        self._matched: int | str | None = None
        self._error: str | None = None
        self.weight_version = ""  # of the weights behind its latest event; the client sets it
        self._stops = prompt.stops
        self._keeps_stop = bool(params.no_stop_trim)
        self._skips_special = params.skips_special_tokens
        self._interval = params.stream_interval or 1
        self._turn = prompt.turns[index % job.n] if prompt.turns else None
        self._streams = job.stream
        self._has_logprobs = request.logprobs is not None
        self._tokenizer = tokenizer
        self._detokenizer: Detokenizer | None = None
        if tokenizer:
            self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=self._skips_special)
        self._scanner = prompt.stops and StopScanner(prompt.stops, keep_match=self._keeps_stop)
        self._decodes_each_token = bool(tokenizer and (self._scanner or self._has_logprobs))
        self.submitted_s = time.perf_counter()
        self._latency_s = 0.0

        self._num_prompt_tokens = len(prompt.token_ids)
        self._num_taken = 0
        self._num_cached = 0
        self._num_preemptions = 0
        self._num_jumped = 0
        self._num_drafted = 0
        self._num_characters = 0  # decoded token by token so far, held back or not
        self._hides_last_token = False  # it is a stop token, and no part of the text
        self._was_cut = False  # at a stop in the text, so that what was held back is dropped

        # Not yet taken:
        self._token_ids: list[int] = []
        self._num_decoded = 0  # of those, in runs
        self._text_pieces: list[str] = []
        self._text_offsets: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._prompt_logprobs: list[TokenLogprobs] = []
        self._states: list[bytes] = []

        # These need nothing of the worker.
        if prompt.lost_turn:
            self._end("refused", error=prompt.lost_turn)
        elif not self._num_prompt_tokens:
            self._end("length")

    @property
    def has_begun(self) -> bool:
        """Whether the model has written any of it."""
        return self._num_taken + len(self._token_ids) > self._num_jumped

    def add(self, event: Event) -> bool:
        """Returns whether a delta is due. Takes no event after the finish."""
        self._num_cached = event.num_cached
        self._num_preemptions = max(self._num_preemptions, event.num_preemptions)
        if event.prompt_logprobs:
            self._prompt_logprobs += event.prompt_logprobs
        if event.states:
            self._states.append(event.states)
        num_before = len(self._token_ids)
        self._hides_last_token = event.finish == "stop" and not self._keeps_stop
        if self._decodes_each_token:
            self._add_each_token(event)
        else:
            self._token_ids += event.token_ids
            if event.logprobs:
                self._logprobs += event.logprobs
            if len(self._token_ids) - self._num_decoded >= _TOKENS_PER_DECODING:
                self._decode_run()
        if event.num_jumped or event.is_drafted:
            num_cut = num_before + len(event.token_ids) - len(self._token_ids)  # by a stop string
            self._num_jumped += max(0, event.num_jumped - num_cut)
            self._num_drafted += bool(event.is_drafted and event.token_ids)
        if self._turn:
            self._turn.output_ids += self._token_ids[num_before:]
            self._turn.is_finished = self.finish is not None
            if self._turn.is_replaced and not (self.finish or event.finish):
                self._end("abort", error="a later request in its session replaced it")
        if event.finish and not self.finish:
            matched = event.token_ids[-1] if event.finish == "stop" else None
            error = "the request was aborted" if event.finish == "abort" else event.error
            self._end("stop" if event.finish == "complete" else event.finish, matched, error)
        if self.finish:
            return True
        # The first token never waits for the interval.
        least = self._interval if self._num_taken else 1
        return self._streams and len(self._token_ids) >= least

    def _end(
        self, finish: FinishReason, matched: int | str | None = None, error: str | None = None
    ) -> None:
        self.finish, self._matched, self._error = finish, matched, error
        if self._turn:
            self._turn.is_finished = True
        self._latency_s = time.perf_counter() - self.submitted_s

    def take(self) -> Delta:
        token_ids = self._token_ids
        self._num_taken += len(token_ids)
        delta = Delta(
            index=self.index,
            text=self._take_text(),
            token_ids=token_ids,
            finish=self.finish,
            matched=self._matched,
            error=self._error,
            prompt_tokens=self._num_prompt_tokens,
            completion_tokens=self._num_taken,
            cached_tokens=self._num_cached,
            num_preemptions=self._num_preemptions,
            latency_s=self._latency_s,
            logprobs=self._logprobs,
            text_offsets=self._text_offsets,
            prompt_logprobs=self._prompt_logprobs,
            states=b"".join(self._states),
            weight_version=self.weight_version,
            jumped_tokens=self._num_jumped,
            drafted_tokens=self._num_drafted,
        )
        self._states.clear()
        self._token_ids, self._text_offsets, self._num_decoded = [], [], 0
        self._logprobs, self._prompt_logprobs = [], []
        return delta

    def _take_text(self) -> str:
        if self._detokenizer is None:
            return ""
        if not self._decodes_each_token:
            self._decode_run()
        text = "".join(self._text_pieces)
        self._text_pieces.clear()
        if self.finish is None or self._was_cut:
            return text
        return text + (self._scanner.held if self._scanner else "") + self._detokenizer.flush()

    def _decode_run(self) -> None:
        run, self._num_decoded = self._token_ids[self._num_decoded :], len(self._token_ids)
        if self._detokenizer:
            shown = run[:-1] if self._hides_last_token else run
            self._text_pieces.append(self._detokenizer.add(shown))

    def _add_each_token(self, event: Event) -> None:
        for place, token_id in enumerate(event.token_ids):
            self._token_ids.append(token_id)
            if event.logprobs:
                self._logprobs.append(event.logprobs[place])
                self._text_offsets.append(self._num_characters)
            is_hidden = self._hides_last_token and place == len(event.token_ids) - 1
            try:
                matched = self._decode(token_id, is_hidden)
            except RequestError as error:
                return self._end("refused", error=str(error))
            if matched is not None:
                return self._end("stop", matched)
        return None

    def _decode(self, token_id: int, is_hidden: bool) -> str | None:
        """Adds the token's text. Returns the stop string that it completes, if any."""
        assert self._tokenizer and self._detokenizer
        if self._skips_special and token_id in self._tokenizer.special_ids:
            # It adds no text, but callers do write stop=["<|im_end|>"].
            name, stops = self._tokenizer.token_text(token_id), self._stops
            return name if stops and name in stops.strings else None

        # A stop token's text counts only if it completes a stop string, so try it on copies.
        detokenizer = copy(self._detokenizer) if is_hidden else self._detokenizer
        scanner = copy(self._scanner) if is_hidden else self._scanner
        text = detokenizer.add((token_id,))
        self._num_characters += len(text)
        matched = None
        if scanner and text:
            text, matched = scanner.add(text), scanner.matched
            self._was_cut = matched is not None
        if matched is not None or not is_hidden:
            self._text_pieces.append(text)
        return matched
