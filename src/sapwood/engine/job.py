"""A call to generate, checked and tokenized: nothing in it can be refused any more."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sapwood.protocol.request import LogprobOptions, Sampling
from sapwood.text.stops import Stops

TokenIds = NDArray[np.int32]


@dataclass(frozen=True)
class Dialect:
    """How an API that is translated to the native request differs from it."""

    # Native field -> the name that errors give it. Sampling parameters go by their bare names.
    names: Mapping[str, str] = field(default_factory=dict)
    raw_logprobs: bool = False  # score the output before penalties, bias and temperature
    allows_empty_prompt: bool = False  # only ever with max_new_tokens = 0
    is_trusted: bool = False  # the caller spends its own memory, so a batch may be of any size


NATIVE = Dialect(allows_empty_prompt=True)


@dataclass(frozen=True, slots=True)
class Params:
    """A request's `sampling_params`."""

    n: int
    max_new_tokens: int | None  # None: as many as fit
    min_new_tokens: int
    sampling: Sampling  # its seed is filled in when a sample is submitted
    seed: int | None
    stop_token_ids: frozenset[int]  # EOS ids included
    stops: Stops | None
    no_stop_trim: bool
    skip_special_tokens: bool
    stream_interval: int


@dataclass(frozen=True, slots=True)
class Prompt:
    """One item of a batch."""

    rids: list[str]  # one for each of its samples
    token_ids: TokenIds
    params: Params
    max_new_tokens: int  # these two fit beside this prompt, unlike those in `params`
    min_new_tokens: int
    logprobs: LogprobOptions | None
    logprob_start: int  # the first position that a reply lists; len(token_ids) for none
    cache_salt: str


@dataclass(frozen=True, slots=True)
class Job:
    """Sample j of prompt i is choice i * n + j."""

    prompts: list[Prompt]
    n: int
    is_batch: bool  # several choices, or a list of one prompt: the native reply is a list
    stream: bool
    text_in_logprobs: bool

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n

    def prompt_of(self, index: int) -> Prompt:
        return self.prompts[index // self.n]

    def rid_of(self, index: int) -> str:
        return self.prompt_of(index).rids[index % self.n]
