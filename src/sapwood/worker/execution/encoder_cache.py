"""The inputs of a step that are not tokens: images, video, and embeddings given as they are."""

import logging
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.interface import upload
from sapwood.models.decoder import Decoder
from sapwood.protocol.plan import Ints, Plan
from sapwood.protocol.request import Request, Span
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.step import Step
from sapwood.worker.execution.adapters import AdapterManager

logger = logging.getLogger(__name__)

CACHE_BYTES = 1 << 28


class _Key(NamedTuple):
    cache_salt: str  # or a hit would tell what another salt had sent
    adapter: int  # if it changes the tower, and otherwise 0
    digest: bytes


class SpanInputs(NamedTuple):
    positions: Ints  # for rope: [tokens], or [3, tokens] only beside `features`
    features: tuple[Tensor, Tensor] | None  # as in `Batch`
    # Those with a span that the tower failed on. What the step computes for them is worthless.
    failed: tuple[Sequence, ...] = ()


class EncoderCache:
    """Encodes a span when a chunk first reaches it, and keeps the latest for the chunks to come."""

    def __init__(
        self, model: Decoder, device: torch.device, adapters: AdapterManager | None
    ) -> None:
        self.num_encoded = 0  # by the tower
        self._model = model
        self._device = device
        self._adapters = adapters
        self._cache: OrderedDict[_Key, Tensor] = OrderedDict()  # oldest use first
        self._num_bytes = 0

    def of_step(self, step: Step, plan: Plan) -> SpanInputs | None:
        chunks = [chunk for chunk, each in enumerate(step.sequences) if each.request.spans]
        if not chunks:
            return None
        positions, has_axes = np.tile(plan.positions, (3, 1)), False
        indices, rows = [], []
        unencoded: set[_Key] = set()
        for chunk in chunks:
            sequence, start, end = step.sequences[chunk], step.starts[chunk], step.ends[chunk]
            shift = int(plan.token_offsets[chunk]) - start  # from a position to its place
            if (given := sequence.rope_positions) is not None:
                has_axes = True
                own = positions[:, start + shift : end + shift]
                own += sequence.rope_shift
                in_prompt = given[:, start:end]
                own[:, : in_prompt.shape[1]] = in_prompt
            for span in sequence.request.spans if start < sequence.prompt_len else ():
                first, last = max(start, span.start), min(end, span.start + span.length)
                if first < last:
                    indices.append(np.arange(first + shift, last + shift))
                    try:
                        whole = self._of_span(span, sequence.request)
                    except Exception:  # above all, for want of memory
                        logger.exception("The tower failed, and the requests with that image.")
                        unencoded.add(self._key(span, sequence.request))
                        shape = span.length, self._model.config.feature_width
                        whole = torch.zeros(shape, device=self._device)
                    rows.append(whole[first - span.start : last - span.start])
        if not rows:  # the axes differ only within a span
            return SpanInputs(positions[0], None)
        features = upload(np.concatenate(indices), self._device), torch.cat(rows)
        # Not only those that reached the span: others may share the pages that this step gives it.
        failed = tuple(
            sequence
            for sequence in (step.sequences if unencoded else ())
            if any(
                self._key(span, sequence.request) in unencoded for span in sequence.request.spans
            )
        )
        return SpanInputs(positions if has_axes else positions[0], features, failed)

    def clear(self) -> None:
        self._cache.clear()
        self._num_bytes = 0

    def _key(self, span: Span, request: Request) -> _Key:
        is_adapted = self._adapters and self._adapters.changes_tower(request.adapter)
        return _Key(request.cache_salt, request.adapter if is_adapted else 0, span.digest)

    def _of_span(self, span: Span, request: Request) -> Tensor:
        if (key := self._key(span, request)) in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        if "embeddings" in span.inputs:
            given = upload(span.inputs["embeddings"].numpy(), self._device)
            features = F.pad(given, (0, self._model.config.feature_width - given.shape[1]))
        else:
            assert self._model.tower is not None
            adapters = self._adapters
            updates = adapters.tower_updates(key.adapter) if adapters and key.adapter else None
            features = self._model.tower.encode(span, updates)
            self.num_encoded += 1
        self._num_bytes += features.nbytes
        while self._cache and self._num_bytes > CACHE_BYTES:
            self._num_bytes -= self._cache.popitem(last=False)[1].nbytes
        self._cache[key] = features
        return features
