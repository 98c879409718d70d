"""Where each layer's keys, values and states lie in the pool's pages.

All pages are alike, so that memory moves between these uses as the load asks:

    a page of every-token layers   | layer 3 keys | values | layer 7 keys | values |
    an entry of the window layers  | layer 0 | layer 1 |  +  | layer 2 | layer 4 |  +  ...
    a state                        | heads' matrices |  +  ...  +  | terms | histories |
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from sapwood.kernels.interface import Heads
from sapwood.models.config import ModelConfig
from sapwood.models.draft_head_spec import DraftHeadSpec
from sapwood.protocol.plan import CacheShape

_ALIGNMENT_BYTES = 64
_MAX_ROWS = (1 << 31) - 1  # kernels count the pool's keys and values in 32 bits


class CacheGroup(NamedTuple):
    """Attention layers that share a page table, a shape and a mask, and so a step's layout."""

    heads: Heads  # of one rank
    window: int | None
    bidirectional_spans: bool
    is_windowed: bool  # whether it has the window layers' table, which lets go of old tokens


class KvPlace(NamedTuple):
    group: CacheGroup
    column: int  # of its table
    offset_bytes: int  # in a page. Values follow keys.


class PiecesPlace(NamedTuple):
    """Of `StatePieces`."""

    shape: tuple[int, int]
    dtype: torch.dtype
    first: int


class _Pieces(NamedTuple):
    """Of one kind, in one layer."""

    shape: tuple[int, int]
    dtype: torch.dtype
    num_pieces: int

    @property
    def bytes_each(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class CacheLayout:
    shape: CacheShape
    page_bytes: int
    kv_dtype: torch.dtype
    kv_places: dict[int, KvPlace]  # by layer, as are the rest
    histories: dict[int, PiecesPlace]
    matrices: dict[int, PiecesPlace]
    terms: dict[int, PiecesPlace]

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        page_size: int,
        kv_dtype: torch.dtype,
        history_dtype: torch.dtype,
        head: DraftHeadSpec | None = None,
    ) -> Self:
        """A draft head is one more layer that keeps every token."""
        window = _window_to_keep(config)
        attentions = config.attention_layers | (head.config.attention_layers if head else {})
        groups = {
            index: CacheGroup(
                each.rank_heads(config.num_ranks),
                each.window,
                each.bidirectional_spans,
                bool(window and each.window and not (head and index == head.index)),
            )
            for index, each in attentions.items()
            if each.source is None and not config.is_encoder
        }
        kv_bytes = {
            index: heads.num_kv * page_size * sum(heads.stored_sizes) * kv_dtype.itemsize
            for index, (heads, *_) in groups.items()
        }
        states = config.state_shapes
        ruled = {i: x for i, x in states.items() if x.num_matrices}
        kinds = [
            {i: _Pieces(x.matrix, torch.float32, x.num_matrices) for i, x in ruled.items()},
            {i: _Pieces(x.terms, torch.float32, x.num_matrices) for i, x in ruled.items()},
            {i: _Pieces(x.history_ring, history_dtype, 1) for i, x in states.items()},
        ]
        needed = max(
            1,  # an encoder's pages hold nothing, and only count its tokens
            sum(kv_bytes[index] for index, group in groups.items() if not group.is_windowed),
            *kv_bytes.values(),
            *(pieces.bytes_each for kind in kinds for pieces in kind.values()),
        )
        unit = math.lcm(_ALIGNMENT_BYTES, *_row_bytes(list(groups.values()), kv_dtype))
        page_bytes = -(-needed // unit) * unit

        kv_places, ends = {}, {False: 0, True: 0}  # of what is laid out, over a table's columns
        for index, group in groups.items():
            start = ends[group.is_windowed]
            if start % page_bytes + kv_bytes[index] > page_bytes:
                start += -start % page_bytes
            kv_places[index] = KvPlace(group, *divmod(start, page_bytes))
            ends[group.is_windowed] = start + kv_bytes[index]
        for index, each in config.attention_layers.items():
            if each.source is not None:
                kv_places[index] = kv_places[each.source]

        (matrices, terms, histories), num_pages = _place_pieces(kinds, page_bytes)
        shape = CacheShape(page_size, window, -(-ends[True] // page_bytes), num_pages)
        return cls(shape, page_bytes, kv_dtype, kv_places, histories, matrices, terms)

    @property
    def groups(self) -> list[CacheGroup]:
        return list(dict.fromkeys(place.group for place in self.kv_places.values()))

    @property
    def max_pages(self) -> int:
        row_bytes = min(_row_bytes(self.groups, self.kv_dtype), default=self.page_bytes)
        return _MAX_ROWS * row_bytes // self.page_bytes


def _window_to_keep(config: ModelConfig) -> int:
    """0 if every layer keeps every token, since the tree's own pages must hold something."""
    windows = [each.window for each in config.attention_layers.values()]
    widest = max(filter(None, windows), default=0)
    saves = None in windows and widest < config.context_length and not config.reads_whole_prompts
    return widest if saves else 0


def _row_bytes(groups: list[CacheGroup], dtype: torch.dtype) -> list[int]:
    """Kernels see the pool as rows of one key or value, so a page is a whole number of each."""
    return [size * dtype.itemsize for group in groups for size in group.heads.stored_sizes]


def _place_pieces(
    kinds: list[dict[int, _Pieces]], page_bytes: int
) -> tuple[list[dict[int, PiecesPlace]], int]:
    """Each kind's places, by layer, and the pages that they take. Kinds share a page at a seam."""
    places: list[dict[int, PiecesPlace]] = [{} for _ in kinds]
    column = used_bytes = 0
    for kind, own_places in zip(kinds, places, strict=True):
        for index, pieces in kind.items():
            in_page = page_bytes // pieces.bytes_each
            first = column * in_page + min(in_page, -(-used_bytes // pieces.bytes_each))
            own_places[index] = PiecesPlace(pieces.shape, pieces.dtype, first)
            column, place = divmod(first + pieces.num_pieces, in_page)
            used_bytes = place * pieces.bytes_each
    return places, column + bool(used_bytes)
