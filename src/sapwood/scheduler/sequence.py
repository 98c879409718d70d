"""A request as the scheduler sees it: tokens, of which some are computed."""

from array import array
from typing import Protocol

from sapwood.protocol.messages import Event, FinishReason
from sapwood.protocol.request import Request
from sapwood.scheduler.aliases import Aliases
from sapwood.scheduler.radix import BlockTable

LOGPROBS_PER_TOKEN = 32
TOKENS_PER_STATE = 4


class Lengths(Protocol):
    """How a model's keys and values depend on a sequence's length. A rope scaling says."""

    @property
    def recomputed_past(self) -> int | None: ...

    def cache_key(self, prompt_len: int) -> int: ...


class Sequence(BlockTable):
    """
    | computed, or in a step in flight | not yet computed |
    0                            num_computed        len(tokens)

    When a running sequence has nothing left to compute, its next token is being sampled. The next
    step takes that token straight from the device, so `num_computed` may pass `len(tokens)` by one.
    That step may also verify a draft, and the next then begins up to `num_unverified` later.
    """

    __slots__ = (
        "_lengths",
        "adapter_slot",
        "capacity",
        "closed_at",
        "finished",
        "max_computed",
        "max_len",
        "next_scored",
        "num_cached",
        "num_computed",
        "num_preemptions",
        "num_unresumed",
        "num_unverified",
        "prompt_len",
        "request",
        "rope_len",
        "rope_positions",
        "rope_shift",
        "row",
        "stop_token_ids",
    )

    def __init__(
        self,
        request: Request,
        lengths: Lengths | None = None,
        aliases: Aliases | None = None,
    ) -> None:
        tokens = array("i", request.prompt)
        for span in request.spans:
            assert aliases is not None
            alias = array("i", [aliases.of(span.digest)])
            tokens[span.start : span.start + span.length] = alias * span.length
        super().__init__(tokens)
        self.request = request
        self._lengths = lengths
        self.prompt_len = len(self.tokens)
        self.max_len = self.prompt_len + request.max_new_tokens
        self.take_as_prompt()
        self.row = -1  # of device state, while it runs
        self.adapter_slot = -1  # where its adapter was when it last ran
        self.capacity = 0  # the position up to which it has pages of every kind, while it runs
        self.num_computed = 0
        self.num_unverified = 0  # drafted tokens in flight
        self.num_cached = 0
        self.num_unresumed = 0  # see `Event`; until it has been reported
        self.num_preemptions = 0
        self.finished = False
        # Under a thinking budget, a length by which its reasoning has ended, once one is known.
        self.closed_at: int | None = None
        # Under a grammar, only its matcher can tell whether such a token ends the output.
        self.stop_token_ids = frozenset() if request.grammar else request.stop_token_ids
        self.rope_positions = given = (
            request.rope_positions.numpy() if request.rope_positions else None
        )
        self.rope_shift = 0 if given is None else int(given.max()) + 1 - self.prompt_len
        # The next prompt position whose final state is wanted, to report it or to score the token
        # after it; past the prompt if none.
        start = request.logprobs.prompt_start if request.logprobs else None
        self.next_scored = (
            0 if request.wants_states else self.prompt_len if start is None else start
        )

    def take_as_prompt(self) -> None:
        """Its keys and values are to be those of a prompt of all its tokens. It holds no page."""
        lengths, request = self._lengths, self.request
        self.rope_len = len(self.tokens)
        key = lengths.cache_key(self.rope_len) if lengths else 0
        limit = lengths.recomputed_past if lengths else None
        # Those keys and values serve up to this length.
        self.max_computed = limit if limit and self.rope_len <= limit else self.max_len
        self.rename(f"{key}/{request.adapter}/{request.cache_salt}".encode())

    @property
    def must_continue(self) -> bool:
        """Whether the next token is too early to be a stop token."""
        return len(self.tokens) - self.prompt_len < self.request.min_new_tokens

    @property
    def num_in_flight(self) -> int:
        """Between steps, the most tokens that the step in flight may sample for it."""
        return 0 if self.num_computed < len(self.tokens) else 1 + self.num_unverified

    @property
    def room_to_draft(self) -> int:
        """Between steps, the longest draft whose every sample could be wanted and kept."""
        return min(self.max_len, self.max_computed) - len(self.tokens) - self.num_in_flight - 1

    def is_steered(self, num_drafted: int) -> bool:
        """Whether the host must see each sample of such a draft before it can draw the next."""
        request, sampling, budget = (
            self.request,
            self.request.sampling,
            self.request.thinking_budget,
        )
        num_output = len(self.tokens) - self.prompt_len
        may_be_closed = (
            budget is not None
            and num_output + num_drafted >= budget.num_tokens
            and (self.closed_at is None or len(self.tokens) < self.closed_at)
        )
        return bool(
            request.grammar
            or request.processor
            or may_be_closed
            or num_output < request.min_new_tokens <= num_output + num_drafted
            or sampling.frequency_penalty
            or sampling.presence_penalty
            or sampling.repetition_penalty != 1
        )

    @property
    def max_cached(self) -> int:
        """A position whose logits are wanted must be computed, whatever the cache holds."""
        scoring = self.next_scored < self.prompt_len - 1
        return self.next_scored if scoring else len(self.tokens) - 1

    @property
    def token_cost(self) -> int:
        """In a step's budget. A prompt token that brings much back counts as several."""
        if self.next_scored >= self.prompt_len - 1:
            return 1
        options = self.request.logprobs
        num_logprobs = options.num_top + len(options.token_ids) if options else 0
        return 1 + num_logprobs // LOGPROBS_PER_TOKEN + TOKENS_PER_STATE * self.request.wants_states

    def extend(self, event: Event) -> None:
        """Appends its tokens up to the first that ends the request, and leaves it with those.

        Its `finish` is how the last of them ends it, if that is known already.
        """
        token_ids = event.token_ids
        for count, token_id in enumerate(token_ids, 1):
            is_stop = token_id in self.stop_token_ids and not self.must_continue
            self.tokens.append(token_id)
            if is_stop or (
                len(self.tokens) == self.max_len and not (event.finish and count == len(token_ids))
            ):
                event.token_ids, event.finish = token_ids[:count], "stop" if is_stop else "length"
                return
        if not self.request.max_new_tokens:
            event.finish = "length"

    def event(
        self, token_ids: list[int], finish: FinishReason | None = None, error: str | None = None
    ) -> Event:
        cached, preemptions = self.num_cached, self.num_preemptions
        return Event(self.request.id, token_ids, cached, finish, None, None, preemptions, error)
