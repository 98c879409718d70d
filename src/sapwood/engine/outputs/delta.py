"""What a caller receives: the part of a choice that is new since it last looked."""

from typing import Literal

from msgspec import Struct

from sapwood.protocol.messages import TokenLogprobs


class Conclusion(Struct, frozen=True):
    """Why a choice ended."""

    reason: Literal["stop", "length", "abort"]
    # Under "stop": the token id or the text that matched, or None if a grammar is complete.
    matched: int | str | None = None
    message: str | None = None  # under "abort"
    # Under "abort", when the choice failed: 400 by the request's fault, 500 by ours.
    status_code: int | None = None


class Delta(Struct, gc=False):
    """A choice's deltas, joined, are the same however its tokens were grouped.

    A job that does not stream has one delta for each choice, which holds all of it.
    """

    index: int  # of the choice
    text: str  # may lag behind `token_ids`: split characters and possible stops are held back
    token_ids: list[int]
    finish: Conclusion | None  # on the last delta, and only there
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
