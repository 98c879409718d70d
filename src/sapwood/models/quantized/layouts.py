"""How each format lays out one quantised matrix, in tensors whose names differ by a suffix."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from sapwood.kernels.interface import Quantized
from sapwood.models.quantized.config import QuantizationConfig
from sapwood.models.quantized.scheme import FP8, INT4, INT8, NVFP4, Scheme
from sapwood.protocol.errors import StartupError

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring outputs in their word

Tensors = dict[str, Tensor]  # by suffix


class QuantizedLayout(ABC):
    """Making one checks the tensors' types and shapes, and reads no weight."""

    marks: ClassVar[tuple[str, ...]]  # the suffixes of which a quantised module has at least one
    suffixes: ClassVar[tuple[str, ...]]

    def __init__(
        self, module: str, tensors: Tensors, scheme: Scheme, description: QuantizationConfig
    ) -> None:
        self.module = module
        self.tensors = tensors
        self.scheme = scheme
        self._zero_offset = description.zero_offset
        self.shape = self._check()

    def read(self, device: torch.device, dtype: torch.dtype) -> Quantized:
        """The words are unpacked on the device, where that is fast."""
        scheme, tensors = self.scheme, {name: x.to(device) for name, x in self.tensors.items()}
        values, scales, zeros = self._unpack(tensors)
        if scheme.values is not INT4 or scales.itemsize != 2:
            scales = scales.float()
        order = self._order(tensors.get("g_idx", tensors.get("weight_g_idx")))
        values = values if order is None else values.index_select(1, order)
        rounds_inputs = scheme.rounds_inputs and order is None
        return Quantized(values, scales, dtype, scheme.group_size, zeros, rounds_inputs, order)

    @abstractmethod
    def _check(self) -> tuple[int, int]:
        """Returns the matrix's outputs and inputs."""

    @abstractmethod
    def _unpack(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor | None]:
        """`Quantized`'s values, scales and zeros."""

    def _expect(self, suffix: str, dtype: torch.dtype | None, *shapes: tuple[int, ...]) -> Tensor:
        """Without a dtype any float will do, and without a shape any matrix."""
        name = f"{self.module}.{suffix}"
        if (x := self.tensors.get(suffix)) is None:
            raise StartupError(f"the checkpoint lacks {name}, which its config calls for")
        has_type = x.dtype is dtype if dtype else x.is_floating_point()
        if not has_type or (x.shape not in shapes if shapes else x.ndim != 2 or not x.numel()):
            wanted = f"{dtype or 'floats'} {list(shapes[0]) if shapes else 'in a matrix'}"
            raise StartupError(
                f"{name} is {x.dtype} {list(x.shape)} in the checkpoint, but its "
                f"config calls for {wanted}"
            )
        return x

    def _order(self, groups: Tensor | None) -> Tensor | None:
        """`groups` gives each input's group, where they were formed by size of activation."""
        if groups is None or bool((groups == -1).all()):  # never filled in
            return None
        inputs = self.shape[1]
        in_turn = torch.arange(inputs, device=groups.device) // (self.scheme.group_size or inputs)
        if groups.shape != in_turn.shape or not torch.equal(groups.sort()[0].long(), in_turn):
            raise StartupError(f"the g_idx of {self.module} does not form groups of one size")
        return None if torch.equal(groups.long(), in_turn) else groups.argsort(stable=True)

    def _split(self, words: Tensor) -> Tensor:
        """The numbers in each row's int32 words, lowest bits first, as `values` has them."""
        numbers = words.contiguous().view(torch.uint8)
        if self.scheme.values is INT4:
            return torch.stack([numbers & 15, numbers >> 4], dim=-1).flatten(1)
        return (numbers ^ 0x80).view(torch.int8)  # they are stored 128 too high

    def _num_words(self, count: int) -> int:
        return -(-count * self.scheme.bits // 32)


class Awq(QuantizedLayout):
    """A row for each input, or group. A word holds eight outputs."""

    marks = ("qweight",)
    suffixes = ("qweight", "qzeros", "scales")

    def _check(self) -> tuple[int, int]:
        inputs, num_words = self._expect("qweight", torch.int32).shape
        num_groups = self.scheme.num_groups(inputs)
        self._expect("scales", None, (num_groups, 8 * num_words))
        self._expect("qzeros", torch.int32, (num_groups, num_words))
        return 8 * num_words, inputs

    def _unpack(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor | None]:
        def by_output(words: Tensor) -> Tensor:
            numbers = self._split(words.T).unflatten(1, (-1, 8))
            return torch.stack([numbers[..., place] for place in _AWQ_PLACES], 1).flatten(0, 1)

        return by_output(tensors["qweight"]), tensors["scales"].T, by_output(tensors["qzeros"])


class Gptq(QuantizedLayout):
    """A column for each output. A word holds several inputs, or the zeros of several outputs."""

    marks = ("qweight",)
    suffixes = ("qweight", "qzeros", "scales", "g_idx")

    def _check(self) -> tuple[int, int]:
        num_words, outputs = self._expect("qweight", torch.int32).shape
        inputs = num_words * 32 // self.scheme.bits
        num_groups = self.scheme.num_groups(inputs)
        self._expect("scales", None, (num_groups, outputs))
        self._expect("qzeros", torch.int32, (num_groups, self._num_words(outputs)))
        return outputs, inputs

    def _unpack(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor | None]:
        zeros = self._split(tensors["qzeros"])[:, : self.shape[0]].T + self._zero_offset
        if self.scheme.values is INT4:
            zeros &= 15  # taking the offset from 0 wrapped it
        return self._split(tensors["qweight"].T), tensors["scales"].T, zeros


class Scaled(QuantizedLayout):
    """FP8's and compressed-tensors': a row for each output, with scales of any granularity."""

    marks = ("weight_scale", "weight_scale_inv", "weight_packed")
    suffixes = (*marks, "weight", "weight_shape", "weight_zero_point", "weight_g_idx")

    def _check(self) -> tuple[int, int]:
        scheme, is_packed = self.scheme, "weight_packed" in self.tensors
        if is_packed and scheme.values is not FP8:
            dtype = self.tensors.get("weight_shape", torch.tensor(0)).dtype
            outputs, inputs = map(int, self._expect("weight_shape", dtype, (2,)).tolist())
            self._expect("weight_packed", torch.int32, (outputs, self._num_words(inputs)))
        else:
            outputs, inputs = self._expect("weight", FP8 if scheme.values is FP8 else INT8).shape
        shapes: list[tuple[int, ...]] = [
            (-(-outputs // scheme.block_rows), scheme.num_groups(inputs))
        ]
        shapes.append((shapes[0][0], 1, shapes[0][1], 1))  # ModelOpt's blocks
        if not scheme.group_size:
            shapes += [(outputs,), (1, 1), (1,), ()]
        scales = self._expect(self._scales_suffix, None, *shapes)
        if scheme.has_zeros and (scheme.values is INT8 or "weight_zero_point" in self.tensors):
            if self._packs_zeros:
                self._expect(
                    "weight_zero_point", torch.int32, (self._num_words(outputs), shapes[0][1])
                )
            else:
                self._expect("weight_zero_point", INT8, scales.shape)
        return outputs, inputs

    def _unpack(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor | None]:
        scheme, (outputs, inputs) = self.scheme, self.shape

        def by_row(x: Tensor) -> Tensor:
            rows = x.reshape(-1, scheme.num_groups(inputs))
            return rows.repeat_interleave(scheme.block_rows if len(rows) > 1 else outputs, 0)[
                :outputs
            ]

        def as_values(signed: Tensor) -> Tensor:
            return (signed + 8).view(INT4) if scheme.values is INT4 else signed

        if "weight" in tensors:
            values = as_values(tensors["weight"])
        else:
            values = self._split(tensors["weight_packed"])[:, :inputs]
        scales, zeros = tensors[self._scales_suffix], tensors.get("weight_zero_point")
        scales = by_row(scales.float() if scales.itemsize == 1 else scales)
        if not scheme.has_zeros:
            zeros = None
        elif zeros is None:
            zeros = torch.full_like(scales, 8, dtype=INT4)
        elif self._packs_zeros:
            zeros = self._split(zeros.T)[:, :outputs].T
        else:
            zeros = as_values(by_row(zeros))
        return values, scales, zeros

    @property
    def _scales_suffix(self) -> str:
        """Despite its name, the second multiplies too."""
        return "weight_scale_inv" if "weight_scale_inv" in self.tensors else "weight_scale"

    @property
    def _packs_zeros(self) -> bool:
        zeros = self.tensors.get("weight_zero_point")
        return zeros is not None and zeros.dtype is torch.int32


class Fp4(QuantizedLayout):
    """A row for each output, with two inputs in a byte, of which the first has the low bits.

    MXFP4's scales are exponents, 127 too high. NVFP4's are E4M3, beside one for the whole tensor,
    by which ModelOpt multiplies and compressed-tensors divides.
    """

    marks = ("weight_scale",)
    suffixes = (*marks, "weight", "weight_packed", "weight_scale_2", "weight_global_scale")

    def read(self, device: torch.device, dtype: torch.dtype) -> Quantized:
        values, scales, _ = self._unpack({name: x.to(device) for name, x in self.tensors.items()})
        factor = 1.0
        if self.scheme == NVFP4:
            factor = float(self.tensors[self._factor_suffix])
            factor = 1 / factor if factor and self._divides else factor
        row_scales = torch.full_like(scales[:, :1], factor, dtype=torch.float32)
        return Quantized(values, scales, dtype, self.scheme.group_size, row_scales=row_scales)

    def _check(self) -> tuple[int, int]:
        outputs, num_bytes = self._expect(self._values_suffix, torch.uint8).shape
        shape = outputs, self.scheme.num_groups(2 * num_bytes)
        self._expect("weight_scale", FP8 if self.scheme == NVFP4 else torch.uint8, shape)
        if self.scheme == NVFP4:
            self._expect(self._factor_suffix, None, (), (1,))
        elif self._factor_suffix in self.tensors:
            raise StartupError(f"{self.module} has a {self._factor_suffix}, which MXFP4 lacks")
        return outputs, 2 * num_bytes

    def _unpack(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor | None]:
        scales = tensors["weight_scale"]
        scales = scales.bfloat16() if scales.dtype is FP8 else scales.short() << 7
        return self._split(tensors[self._values_suffix]), scales.view(torch.bfloat16), None

    @property
    def _values_suffix(self) -> str:
        return "weight_packed" if "weight_packed" in self.tensors else "weight"

    @property
    def _divides(self) -> bool:
        return "weight_packed" in self.tensors and "weight_scale_2" not in self.tensors

    @property
    def _factor_suffix(self) -> str:
        return "weight_global_scale" if self._divides else "weight_scale_2"


# That of each method's matrices, but for those of 4-bit floats.
LAYOUTS: dict[str, type[QuantizedLayout]] = {
    "awq": Awq,
    "gptq": Gptq,
    "fp8": Scaled,
    "compressed-tensors": Scaled,
    "modelopt": Scaled,
    "mxfp4": Fp4,
}
