"""A checkpoint's quantised matrices: finding them, cutting them for a rank, and fusing them."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sapwood.kernels.interface import Quantized, by_rows
from sapwood.kernels.reference.rounding import dequantize
from sapwood.models.gguf.matrix import FileMatrix
from sapwood.models.linear import Part
from sapwood.models.quantized.config import GROUP_MULTIPLE, QuantizationConfig
from sapwood.models.quantized.layouts import LAYOUTS, Fp4, QuantizedLayout
from sapwood.models.quantized.scheme import NVFP4, Scheme
from sapwood.protocol.blocks import GGUF
from sapwood.protocol.errors import StartupError

# What was measured of activations on sample text. Each product here measures its own inputs.
_CALIBRATED = tuple(
    f".{of}_{kind}"
    for of in ("input", "activation", "output", "q", "k", "v", "kv", "prob")
    for kind in ("scale", "global_scale", "zero_point")
)


@dataclass(frozen=True)
class Encoded:
    """Some rows of a quantised matrix, unread. A family arranges it as it would the plain one."""

    layout: QuantizedLayout
    rows: range
    device: torch.device  # to which it is read
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.layout.shape[1]

    @property
    def T(self) -> "Encoded":
        """Every format stores GPT-2's transposed matrices as it stores any other."""
        return self

    def tensor_split(self, starts: Sequence[int]) -> list["Encoded"]:
        bounds = zip([0, *starts], [*starts, None], strict=True)
        return [replace(self, rows=self.rows[start:stop]) for start, stop in bounds]

    def tensors(self) -> list[Tensor]:
        return list(self.layout.tensors.values())

    def decode(self, part: Part) -> Tensor:
        """`part.take` of the plain matrix."""
        return part.take_columns(dequantize(self._read_rows(part, torch.float32)))

    def take(self, part: Part, dtype: torch.dtype) -> Quantized | None:
        """None if the part's columns cut the groups into pieces that the kernels do not take."""
        weight, columns = self._read_rows(part, dtype), part.columns
        if columns is None or len(columns) == self.shape[1]:
            return weight
        values = part.take_columns(weight.values)
        if weight.group_width >= self.shape[1] and not weight.is_fp4:
            return weight._replace(values=values, group_size=0)
        if weight.order is not None or not (scheme := cut_at(Scheme.of(weight), columns.start)):
            return None
        size = scheme.group_size
        groups = (
            torch.arange(columns.start, columns.stop, size, device=self.device) // weight.group_size
        )
        zeros = None if weight.zeros is None else weight.zeros[:, groups]
        return weight._replace(
            values=values, scales=weight.scales[:, groups], zeros=zeros, group_size=size
        )

    def _read_rows(self, part: Part, dtype: torch.dtype) -> Quantized:
        own = slice(self.rows.start, self.rows.stop)
        return by_rows(lambda x: part.take_rows(x[own]), self.layout.read(self.device, dtype))


Source = Tensor | Encoded | FileMatrix
Stored = dict[str, Source]


def cut_at(scheme: Scheme, column: int) -> Scheme | None:
    """That of the columns from there on, or None if their groups are too small for the kernels."""
    size = math.gcd(scheme.group_size, column) if scheme.group_size else 0
    unit = NVFP4.group_size if scheme.is_fp4 else GROUP_MULTIPLE
    return None if size % unit else scheme._replace(group_size=size)


def gather(
    tensors: dict[str, Tensor], description: QuantizationConfig, device: torch.device
) -> Stored:
    """A checkpoint with each quantised matrix as one `Encoded`, named as its `.weight`.

    Its tensors say which those are, since a skip list may not name all that was left plain.
    """
    if description.method in (None, GGUF):
        return dict(tensors)
    usual, schemes = LAYOUTS[str(description.method)], {scheme for _, scheme in description.rules}
    stored: Stored = {name: x for name, x in tensors.items() if not name.endswith(_CALIBRATED)}
    split_names = (name.rpartition(".") for name in tensors)
    for module in dict.fromkeys(module for module, _, end in split_names if end in usual.marks):
        values = tensors.get(f"{module}.weight_packed", tensors.get(f"{module}.weight"))
        scheme = _scheme_of(module, values, schemes, description)
        layout = Fp4 if scheme.is_fp4 else usual
        own = {
            end: tensors[name] for end in layout.suffixes if (name := f"{module}.{end}") in stored
        }
        for end in own:
            del stored[f"{module}.{end}"]
        matrix = layout(module, own, scheme, description)
        stored[f"{module}.weight"] = Encoded(matrix, range(matrix.shape[0]), device)
    return stored


def drop_blank_biases(stored: Stored, wanted: Container[str]) -> None:
    """AutoGPTQ gives every quantised matrix a bias, of zeros if it had none."""
    for name in [name for name in stored if name.endswith(".bias") and name not in wanted]:
        bias, weight = stored[name], stored.get(f"{name.removesuffix('bias')}weight")
        if isinstance(weight, Encoded) and isinstance(bias, Tensor) and not bias.any():
            del stored[name]


def fuse(pieces: list[Quantized]) -> Quantized | None:
    """One after another by rows, or None if they are not of one kind."""
    first = pieces[0]
    for other in pieces[1:]:
        if Scheme.of(other) != Scheme.of(first) or not _same(other.order, first.order):
            return None
    return by_rows(lambda *same: torch.cat(same), *pieces)


def _same(order: Tensor | None, other: Tensor | None) -> bool:
    return order is other if order is None or other is None else torch.equal(order, other)


def _scheme_of(
    module: str, values: Tensor | None, schemes: set[Scheme], description: QuantizationConfig
) -> Scheme:
    """A config may use other names than its checkpoint, which matters only if it has a choice."""
    is_fp4 = values is not None and values.dtype is torch.uint8
    fitting = [scheme for scheme in schemes if scheme.is_fp4 == is_fp4] or list(schemes)
    scheme = fitting[0] if len(fitting) == 1 else description.scheme_of(module)
    if scheme is None:
        raise StartupError(
            f"{module} is stored quantised, but quantization_config does not say how"
        )
    return scheme
