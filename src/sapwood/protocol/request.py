"""The one request that every API is translated to: checked, tokenized, for one sample."""

from typing import Self

import numpy as np
from msgspec import Struct


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How to choose a token from the model's logits."""

    temperature: float = 1.0  # exactly 0 for greedy
    top_k: int = 0  # 0 keeps every token; otherwise below the vocabulary size
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    # The noise is a function of (seed, sample_index, position, token id) and of nothing else.
    seed: int = 0  # a signed 64-bit integer
    sample_index: int = 0


class LogprobOptions(Struct, frozen=True, omit_defaults=True):
    """Which logprobs to report. Every generated token gets one."""

    # Prompt tokens after this position are scored too. The one at it is not: it has no logprob.
    prompt_start: int | None = None
    num_top: int = 0
    token_ids: list[int] = []
    # Generated tokens are scored before penalties, bias and temperature, as prompts always are.
    raw: bool = False


class Array(Struct, frozen=True, array_like=True):
    """A numpy array in a message."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        return cls(array.dtype.name, array.shape, array.tobytes())

    def numpy(self) -> np.ndarray:
        """A copy, since PyTorch wants memory that it may write."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape).copy()


class Span(Struct, frozen=True):
    """Prompt positions whose input is not a token's embedding, but is made from `inputs`."""

    start: int
    length: int
    digest: bytes  # SHA-256 of all that shapes the features: equal digests share the cache
    # {"embeddings": [length, hidden]} is taken as it is. Anything else is for the model's tower.
    inputs: dict[str, Array]


class ThinkingBudget(Struct, frozen=True):
    """An output that is still reasoning after `num_tokens` goes on with `closing_ids`."""

    num_tokens: int
    opening: bytes  # with which an output that reasons begins; empty if the prompt has it
    ends: tuple[bytes, ...]  # any of these ends the reasoning
    spellings: dict[int, bytes]  # of the tokens that may have a part in those
    closing_ids: tuple[int, ...]


class Retention(Struct, frozen=True, omit_defaults=True):
    """What a request asks of the cache's lower tiers, for all of its tokens."""

    duration_s: int = 0  # for which they outlast others, within a quota
    in_memory: bool = False  # they go to no folder and no other server


class Request(Struct, frozen=True, omit_defaults=True):
    """The worker trusts every field: the engine has checked them."""

    id: int  # never reused
    prompt: bytes  # array("i") of one or more token ids
    max_new_tokens: int  # 0 only reads the prompt; with the prompt, at most `max_request_tokens`
    min_new_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # EOS ids included; empty under `ignore_eos`
    sampling: Sampling = Sampling()
    logprobs: LogprobOptions | None = None
    cache_salt: str = ""  # requests share cached prefixes only under the same salt
    adapter: int = 0  # the id of one load of a LoRA adapter, never reused; 0 for the base model
    priority: int = 0  # a higher one is admitted first, and preempts a lower
    tenant: str = ""  # tenants, or else clients without a key, get fair shares,
    call: int = 0  # and so do a tenant's calls, each of which may have many requests
    is_streamed: bool = False  # so that someone may be waiting for each token
    # Where in the prompt other requests are likely to part from it. A model that cannot resume at
    # every token keeps what it needs to resume there. A hint at the very end says that the next
    # request will go on from all of it.
    resume_hints: tuple[int, ...] = ()
    second_start: int = 0  # in a pair, the first position of the second token type; else 0
    pooled_start: int = 0  # the first position that an embedding is pooled from
    retention: Retention = Retention()
    spans: tuple[Span, ...] = ()  # in order
    rope_positions: Array | None = None  # int32 [3, prompt]. The output goes on from the highest.
    grammar: str = ""  # llguidance's, and vetted. The worker has been sent the `Vocabulary`.
    thinking_budget: ThinkingBudget | None = None
    processor: str = ""  # one of `WorkerInfo.logit_processors`
    custom_params: str = "{}"  # for it, as JSON
    wants_states: bool = False  # the final state at every position
