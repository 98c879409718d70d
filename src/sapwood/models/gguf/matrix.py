"""A file's matrices, unread, and what a backend gets for those that are fused into one."""

import logging
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from sapwood.kernels.blocks import BlockRows, Blocks
from sapwood.models.linear import Linear, Part
from sapwood.protocol.blocks import KEPT_TYPES

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FileMatrix:
    """It has the rows and columns of the original checkpoint, wherever the converter put them."""

    stored: BlockRows
    rows: Tensor | None = None  # which of the stored rows each is
    order: Tensor | None = None  # as `Quantized.order`
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.stored.width

    @property
    def T(self) -> "FileMatrix":
        """The converter has transposed GPT-2's already."""
        return self

    def __len__(self) -> int:
        return len(self.stored.data if self.rows is None else self.rows)

    def __getitem__(self, rows: slice | Tensor) -> "FileMatrix":
        if self.rows is not None:
            return replace(self, rows=self.rows[rows])
        if isinstance(rows, Tensor):
            return replace(self, rows=torch.arange(len(self))[rows])
        return replace(self, stored=self.stored._replace(data=self.stored.data[rows]))

    def tensors(self) -> list[Tensor]:
        return [self.stored.data]

    def decode(self, part: Part | None = None) -> Tensor:
        """`part.take` of the plain matrix, by default all of it."""
        part = part or Part.whole("", *self.shape)
        plain = self._take_rows(part).decode()
        return part.take_columns(plain if self.order is None else plain[:, self.order.argsort()])

    def take(self, part: Part) -> BlockRows | None:
        """None if it is plain, or the part's columns are not whole blocks."""
        type, width, columns = self.stored.type, self.stored.width, part.columns
        if type.is_plain:
            return None
        if columns is None or len(columns) == width:
            return self._take_rows(part)
        bounds = columns.start, columns.stop
        if self.order is not None or any(each % type.num_weights for each in bounds):
            return None
        return BlockRows(type, self._take_rows(part).data[:, slice(*map(type.bytes_of, bounds))])

    def _take_rows(self, part: Part) -> BlockRows:
        type, data = self.stored
        own = part.take_rows(data) if self.rows is None else data[part.take_rows(self.rows)]
        return BlockRows(type, own)


def fuse_blocks(linear: Linear, sources: Sequence[FileMatrix], dtype: torch.dtype) -> Blocks | None:
    """None if it has to be plain."""
    taken = [source.take(part) for part, source in zip(linear.parts, sources, strict=True)]
    pieces = [each for each in taken if each is not None]
    if len(pieces) < len(taken):
        return None
    # Gates share panels with what they gate, and a stack's matrices are all alike.
    is_mixed = len({each.type for each in pieces}) > 1 and (linear.gated or linear.num_stacked)
    if is_mixed:
        logger.info("%s is fused with another type, so both take 8 bits", linear.parts[0].name)
    kept = (x if x.type.name in KEPT_TYPES and not is_mixed else x.widened() for x in pieces)
    sections = []
    for type, same in groupby(kept, lambda each: each.type):
        sections.append(BlockRows(type, _joined([each.data for each in same])))
    rows, width, count = sum(len(x.data) for x in sections), pieces[0].width, linear.num_stacked
    shape = (rows, width) if count is None else (count, rows // count, width)
    return Blocks(tuple(sections), shape, dtype, sources[0].order)


def _joined(pieces: list[Tensor]) -> Tensor:
    """In a mapping of its own: freed on the heap, among a layer's norms, it would stay resident."""
    if len(pieces) == 1:
        return pieces[0]
    memory = mmap.mmap(-1, sum(each.nbytes for each in pieces), flags=mmap.MAP_PRIVATE)
    out = torch.frombuffer(memory, dtype=torch.uint8).view(-1, pieces[0].shape[1])
    return torch.cat(pieces, out=out)
