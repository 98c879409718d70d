"""Drafts with a smaller model, which is simply another worker.

Each draft is a request for the sequence so far. The radix tree finds what was computed for the last
draft, to the token, and a hint keeps the states of a model that has any. The request has the
sequence's seed, so both models draw with the same noise, and agree wherever their distributions
nearly do.
"""

import itertools
from collections.abc import Mapping
from typing import Protocol

from sapwood.models.config import ModelConfig, read_config
from sapwood.protocol.errors import StartupError
from sapwood.protocol.messages import Event, WorkerInfo
from sapwood.protocol.request import Request, Sampling
from sapwood.protocol.settings import ModelSettings
from sapwood.scheduler.scheduler import Scheduler
from sapwood.scheduler.sequence import Sequence
from sapwood.worker.drafts.drafter import DrafterKind

MAX_POOL_TOKENS = 32768
_MAX_RUNNING = 64
_MAX_VOCAB_PADDING = 1024
_DOUBT = 1 / 3  # until a sequence shows otherwise
_INHERITED = (
    *("download_dir", "dtype", "device", "base_gpu_id", "attention_backend", "sampling_backend"),
    *("disable_cuda_graph", "disable_overlap_schedule"),
)


def draft_settings(settings: ModelSettings, target: ModelConfig) -> ModelSettings:
    own = ModelSettings(
        settings.speculative_draft_model_path,
        speculative_algorithm="none",
        sampling_defaults="openai",  # its own generation_config.json decides nothing
        revision=settings.speculative_draft_model_revision,
        load_format=settings.speculative_draft_load_format
        or ("dummy" if settings.load_format == "dummy" else None),
        max_total_tokens=min(settings.max_total_tokens or MAX_POOL_TOKENS, MAX_POOL_TOKENS),
        max_running_requests=_MAX_RUNNING,
        **{name: getattr(settings, name) for name in _INHERITED},
    ).replace(commits=settings.commits, host_cache_gb=0.0, cache_url=None)
    config = read_config(own)
    if config.task != "generate" or abs(config.vocab_size - target.vocab_size) > _MAX_VOCAB_PADDING:
        raise StartupError(
            f"it must generate from the model's vocabulary, of {target.vocab_size} tokens "
            f"(its own has {config.vocab_size}): choose a smaller model of the same family"
        )
    return own


class StepLoop(Protocol):
    """What a drafter needs of a `Worker`."""

    scheduler: Scheduler

    @property
    def is_idle(self) -> bool: ...

    def submit(self, requests: list[Request]) -> list[Event]: ...

    def step(self) -> list[Event]: ...


class ModelDrafter:
    kind: DrafterKind = "model"

    def __init__(
        self, worker: StepLoop, info: WorkerInfo, target: ModelConfig, token_cost: float
    ) -> None:
        self.token_cost = token_cost
        self.worker = worker
        self._max_len = info.max_request_tokens
        # Two models may pad one vocabulary differently.
        self._own_vocab_size = info.vocab_size
        self._bias = dict.fromkeys(range(target.vocab_size, info.vocab_size), -float("inf"))
        self._request_ids = itertools.count()
        # Each has two states while it drafts, and one between drafts, beside its keys and values.
        # With any more, they would evict each other's, and each draft would read a whole prompt.
        cache = worker.scheduler.cache
        state_pages = cache.shape.state_pages
        self._max_sequences = max(1, cache.num_pages // (3 * state_pages)) if state_pages else None

    def doubts(self, sequence: Sequence, max_tokens: int) -> list[float]:
        if sequence.request.spans:
            return []
        return [_DOUBT] * min(max_tokens, self._max_len - len(sequence.tokens))

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        # Each has grown since it was asked about, by the tokens that were then in flight.
        fitting = {x: n for x, most in lengths.items() if (n := len(self.doubts(x, most)))}
        oldest = sorted(fitting, key=lambda each: each.request.id)[: self._max_sequences]
        asked = {
            next(self._request_ids): sequence
            for sequence in oldest
            if max(sequence.tokens) < self._own_vocab_size
        }
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in asked.values()}
        self.worker.submit([self._request(id_, each, fitting[each]) for id_, each in asked.items()])
        while not self.worker.is_idle:
            for event in self.worker.step():
                drafts[asked[event.request_id]] += event.token_ids
        return drafts

    def _request(self, request_id: int, sequence: Sequence, length: int) -> Request:
        theirs = sequence.request.sampling
        sampling = Sampling(
            theirs.temperature,
            theirs.top_k if theirs.top_k < self._own_vocab_size else 0,
            theirs.top_p,
            theirs.min_p,
            logit_bias=self._bias,
            seed=theirs.seed,
            sample_index=theirs.sample_index,
        )
        prompt, salt = sequence.tokens.tobytes(), sequence.request.cache_salt
        hints = (len(sequence.tokens),)
        return Request(
            request_id, prompt, length, sampling=sampling, cache_salt=salt, resume_hints=hints
        )
