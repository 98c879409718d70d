"""The pool's memory, and each layer's view of it."""

import math

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import LayerCache, upload
from sapwood.kernels.recurrence import LayerState, StatePieces
from sapwood.models.resident import prefer_huge_pages
from sapwood.worker.execution.cache_layout import CacheLayout, KvPlace, PiecesPlace

_COPY_BYTES = 128 << 20  # bounds the temporary


class CachePool:
    def __init__(self, layout: CacheLayout, num_pages: int, device: torch.device) -> None:
        self.layout = layout
        self.pages = torch.empty(num_pages, layout.page_bytes, dtype=torch.uint8, device=device)
        prefer_huge_pages(self.pages)
        self.caches = {index: self._cache(place) for index, place in layout.kv_places.items()}
        kinds = layout.histories, layout.matrices, layout.terms
        self.states = {
            index: LayerState(*(self._pieces(kind[index]) for kind in kinds if index in kind))
            for index in layout.histories
        }

    def copy(self, copies: list[tuple[int, int]]) -> None:
        """As `Plan.copies`."""
        words = self.pages.view(torch.int64)  # indexing moves one element at a time
        stride = max(1, _COPY_BYTES // self.layout.page_bytes)
        for first in range(0, len(copies), stride):
            sources, targets = upload(
                np.array(copies[first : first + stride]).T.copy(), words.device
            )
            words[targets] = words[sources]

    def _cache(self, place: KvPlace) -> LayerCache:
        heads, dtype = place.group.heads, self.layout.kv_dtype
        shapes = [(heads.num_kv, self.layout.shape.page_size, size) for size in heads.stored_sizes]
        keys = self._view(place.offset_bytes, shapes[0], dtype)
        return LayerCache(keys, self._view(place.offset_bytes + keys[0].nbytes, shapes[1], dtype))

    def _pieces(self, place: PiecesPlace) -> StatePieces:
        in_page = self.layout.page_bytes // (math.prod(place.shape) * place.dtype.itemsize)
        return StatePieces(self._view(0, (in_page, *place.shape), place.dtype), place.first)

    def _view(self, offset_bytes: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """[pages, *shape]"""
        start = offset_bytes // dtype.itemsize
        return self.pages.view(dtype)[:, start : start + math.prod(shape)].view(-1, *shape)
