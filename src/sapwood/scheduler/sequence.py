"""A request as the scheduler sees it: tokens, of which some are computed."""

from array import array
from collections.abc import Callable

from sapwood.protocol.messages import Event, Finish
from sapwood.protocol.request import Request
from sapwood.scheduler.radix import Lease

LOGPROBS_PER_TOKEN = 32


class Sequence(Lease):
    """
    | computed, or in a step in flight | not yet computed |
    0                            num_computed        len(tokens)

    When a running sequence has nothing left to compute, its next token is being sampled. The next
    step takes that token straight from the device, so `num_computed` may pass `len(tokens)` by one.
    """

    __slots__ = (
        "finished",
        "max_len",
        "next_scored",
        "num_cached",
        "num_computed",
        "num_preemptions",
        "prompt_len",
        "request",
        "row",
    )

    def __init__(self, request: Request, length_key: Callable[[int], int] = lambda _: 0) -> None:
        """`length_key` tells apart the prompt lengths for which the model's KV differs."""
        tokens = array("i", request.prompt)
        super().__init__(tokens, f"{length_key(len(tokens))}/{request.cache_salt}".encode())
        self.request = request
        self.prompt_len = len(self.tokens)
        self.max_len = self.prompt_len + request.max_new_tokens
        self.row = -1  # of device state, while it runs
        self.num_computed = 0
        self.num_cached = 0
        self.num_preemptions = 0
        self.finished = False
        # The next position whose logits score the prompt token after it; past the prompt if none.
        start = request.logprobs.prompt_start if request.logprobs else None
        self.next_scored = self.prompt_len if start is None else start

    @property
    def max_cached(self) -> int:
        """A position whose logits are wanted must be computed, whatever the cache holds."""
        scoring = self.next_scored < self.prompt_len - 1
        return self.next_scored if scoring else len(self.tokens) - 1

    @property
    def token_cost(self) -> int:
        """In a step's budget. A prompt token that brings many logprobs back counts as several."""
        options = self.request.logprobs
        if options is None or self.next_scored >= self.prompt_len - 1:
            return 1
        return 1 + (options.num_top + len(options.token_ids)) // LOGPROBS_PER_TOKEN

    def extend(self, token_ids: list[int]) -> Event:
        """Appends tokens up to the first that ends the request. The event has those it kept."""
        for count, token_id in enumerate(token_ids, 1):
            self.tokens.append(token_id)
            length = len(self.tokens)
            may_stop = length > self.prompt_len + self.request.min_new_tokens
            if may_stop and token_id in self.request.stop_token_ids:
                return self.event(token_ids[:count], "stop")
            if length == self.max_len:
                return self.event(token_ids[:count], "length")
        return self.event(token_ids, None if self.request.max_new_tokens else "length")

    def event(self, token_ids: list[int], finish: Finish | None = None) -> Event:
        return Event(
            self.request.id, token_ids, self.num_cached, finish, None, None, self.num_preemptions
        )
