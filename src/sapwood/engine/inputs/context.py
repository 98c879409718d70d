"""What the model reads of a prompt: token ids, some of which may stand for other inputs."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from sapwood.engine.inputs.token_ids import TokenIds
from sapwood.protocol.errors import RequestError
from sapwood.protocol.request import Span


@dataclass(frozen=True, slots=True)
class Context:
    token_ids: TokenIds
    spans: tuple[Span, ...] = ()
    rope_positions: NDArray[np.int32] | None = None  # [3, tokens], if they are not just 0, 1, 2...
    resume_hints: tuple[int, ...] = ()  # those of its latest part: see `Request`

    def __len__(self) -> int:
        return len(self.token_ids)

    def __add__(self, later: "Context") -> "Context":
        positions = None
        if self.rope_positions is not None or later.rope_positions is not None:
            own = self._positions()
            positions = np.concatenate([own, later._positions() + own.max(initial=-1) + 1], axis=1)
        moved = (replace(span, start=len(self) + span.start) for span in later.spans)
        token_ids = np.concatenate([self.token_ids, later.token_ids])
        hints = tuple(len(self) + hint for hint in later.resume_hints)
        return Context(token_ids, (*self.spans, *moved), positions, hints)

    def cut(self, end: int, field: str) -> "Context":
        """`[:end]`. `field` is at fault if that ends within a span."""
        token_ids = self.token_ids[:end]
        spans = tuple(span for span in self.spans if span.start < len(token_ids))
        if spans and spans[-1].start + spans[-1].length > len(token_ids):
            problem = f"would be cut at token {len(token_ids)}, within an image or embeddings"
            raise RequestError(field, f"{problem}: end it at token {spans[-1].start} or earlier")
        has_axes = spans and self.rope_positions is not None
        hints = tuple(hint for hint in self.resume_hints if hint < len(token_ids))
        return Context(token_ids, spans, self._positions()[:, :end] if has_axes else None, hints)

    def without_first(self) -> "Context":
        """The first token must lie in no span."""
        spans = tuple(replace(span, start=span.start - 1) for span in self.spans)
        positions = None if self.rope_positions is None else self.rope_positions[:, 1:] - 1
        hints = tuple(hint - 1 for hint in self.resume_hints)
        return Context(self.token_ids[1:], spans, positions, hints)

    def _positions(self) -> NDArray[np.int32]:
        if self.rope_positions is None:
            return np.tile(np.arange(len(self), dtype=np.int32), (3, 1))
        return self.rope_positions


def span_bytes(spans: tuple[Span, ...]) -> int:
    return sum(len(array.data) for span in spans for array in span.inputs.values())
