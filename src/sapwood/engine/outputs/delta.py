"""What a caller receives: the part of a choice that is new since it last looked."""

from msgspec import Struct

from sapwood.protocol.messages import FinishReason, TokenLogprobs

_STATUS_CODES: dict[str | None, int] = {"refused": 400, "error": 500}


class Delta(Struct, gc=False):
    """A choice's deltas, joined, are the same however its tokens were grouped.

    A job that does not stream has one delta for each choice, which holds all of it.
    """

    index: int  # of the choice
    text: str  # may lag behind `token_ids`: split characters and possible stops are held back
    token_ids: list[int]
    # On the last delta, and only there. A grammar that is complete is a "stop" with no match.
    finish: FinishReason | None
    matched: int | str | None  # under "stop": the token id or the text
    error: str | None  # why it was cut short
    # The counts are totals so far.
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    num_preemptions: int
    latency_s: float  # from submission to the finish; 0 before it
    # These three are empty unless logprobs were asked for. The first two follow `token_ids`.
    logprobs: list[TokenLogprobs]
    text_offsets: list[int]  # where each token begins in the choice's whole text, in characters
    # All on the first delta: the prompt's tokens after the one at `Prompt.logprob_start`.
    prompt_logprobs: list[TokenLogprobs]
    # float32 rows. If asked for, the final state at each position that has been read, the prompt's
    # first. From a model that pools, its one vector.
    states: bytes = b""
    weight_version: str = ""  # empty if the worker never answered
    # Of `completion_tokens`, those that cost no step: a grammar's, and those of accepted drafts.
    jumped_tokens: int = 0
    drafted_tokens: int = 0

    @property
    def status_code(self) -> int | None:
        """If the choice failed: 400 by the request's fault, 500 by ours."""
        return _STATUS_CODES.get(self.finish)
