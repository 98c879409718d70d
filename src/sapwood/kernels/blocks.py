"""Matrices in GGUF's own blocks: what every backend is given, and what they stand for."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.protocol.blocks import Q8_0, BlockType

_PLAIN_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SCALES_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}  # in a block, unless at its start
_DECODED_AT_ONCE = 1 << 18  # weights, so that the decoder's temporaries stay in cache


class BlockRows(NamedTuple):
    type: BlockType
    data: Tensor  # uint8 [rows, a row's bytes], as in a file

    @property
    def width(self) -> int:
        return self.data.shape[1] // self.type.num_bytes * self.type.num_weights

    def decode(self, dtype: torch.dtype | None = None) -> Tensor:
        """By default in float32, or a view if the type is plain. The host does the work."""
        if self.type.is_plain:
            plain = self.data.view(_PLAIN_DTYPES[self.type.name])
            return plain.to(dtype or plain.dtype)
        out = torch.empty(len(self.data), self.width, dtype=dtype or torch.float32)
        for rows in self._slices():
            out[rows] = torch.from_numpy(self._decode(rows))
        return out.to(self.data.device)

    def is_finite(self) -> bool:
        """Whether each block's first scale is, for `KEPT_TYPES`. Any other bits are valid."""
        name, blocks = self.type.name, self.data.unflatten(1, (-1, self.type.num_bytes))
        at, exponent = (0, 0xFF) if name == "MXFP4" else (_SCALES_AT.get(name, 0) + 1, 0x7C)
        return bool((blocks[..., at] & exponent).max() < exponent)

    def widened(self) -> "BlockRows":
        """Rounded to Q8_0."""
        import gguf

        if self.type == Q8_0:
            return self
        out = torch.empty(len(self.data), Q8_0.bytes_of(self.width), dtype=torch.uint8)
        for rows in self._slices():
            rounded = gguf.quantize(self._decode(rows), gguf.GGMLQuantizationType.Q8_0)
            out[rows] = torch.from_numpy(rounded)
        return BlockRows(Q8_0, out)

    def _slices(self) -> list[slice]:
        step = max(1, _DECODED_AT_ONCE // self.width)
        return [slice(first, first + step) for first in range(0, len(self.data), step)]

    def _decode(self, rows: slice) -> np.ndarray:
        import gguf

        own = self.data[rows].cpu().contiguous().numpy()
        return np.asarray(gguf.dequantize(own, gguf.GGMLQuantizationType[self.type.name]))


class Blocks(NamedTuple):
    """A matrix, or a stack of them, in `KEPT_TYPES`. A backend may round its inputs to 8 bits."""

    # One after another by rows. On a CPU a stack and a gated matrix have only one. Elsewhere each
    # of a stack's matrices may have the same few.
    sections: tuple[BlockRows, ...]
    shape: tuple[int, ...]  # [outputs, inputs], or that of a stack
    dtype: torch.dtype  # the model's
    # As `Quantized.order`. On a card a stack may have one too, and so may blocks that ranks share:
    # another rank's columns then multiply a zero, which follows the inputs.
    order: Tensor | None = None

    @property
    def types(self) -> tuple[tuple[BlockType, int], ...]:
        """Each section's, with its number of rows."""
        return tuple((each.type, len(each.data)) for each in self.sections)

    def decode(self, dtype: torch.dtype | None = None) -> Tensor:
        """The plain matrix or stack, by default in the model's dtype."""
        plain = torch.cat([each.decode(dtype or self.dtype) for each in self.sections])
        if self.order is not None:
            ordered = plain.new_empty(len(plain), self.shape[-1] + 1)
            plain = ordered.index_copy_(1, self.order, plain)[:, :-1].contiguous()
        return plain.view(self.shape)

    def rows(self, indices: list[int]) -> Tensor:
        """Those of all its matrices' rows, in float32."""
        sizes = np.array([len(each.data) for each in self.sections])
        starts, picked = sizes.cumsum() - sizes, []
        for index in indices:
            section = int(starts.searchsorted(index, "right")) - 1
            type, data = self.sections[section]
            picked.append(BlockRows(type, data[index - int(starts[section])][None]))
        shape = len(indices), self.shape[-1]
        return self._replace(sections=tuple(picked), shape=shape).decode(torch.float32)
