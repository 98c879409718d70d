"""Where Triton's interpreter differs from a card."""

from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from sapwood.kernels.reference.rounding import narrow

_DTYPES = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp16": torch.float16,
    "fp32": torch.float32,
}


def mend_fp8():
    """Its own conversions lose a carry into the exponent, and know no NaN."""
    original = interpreter._convert_float

    def convert(array, source, target, rounding):
        if not (source.is_fp8() or target.is_fp8()):
            return original(array, source, target, rounding)
        x = torch.from_numpy(array.copy()).view(_DTYPES[source.name]).float()
        x = (
            narrow(x, torch.float8_e4m3fn)
            if target == tl.float8e4nv
            else x.to(_DTYPES[target.name])
        )
        return (x.view(torch.uint8) if target.is_fp8() else x).numpy()

    interpreter._convert_float = convert


def mend_scalar_masks():
    """It gives a comparison its operands' type, so a scalar one spreads into integers."""
    original = interpreter.InterpreterBuilder.create_splat

    def splat(builder, shape, scalar):
        if scalar.data.dtype == np.bool_:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return original(builder, shape, scalar)

    interpreter.InterpreterBuilder.create_splat = splat


def skip_unread_checks():
    """It works out whether each integer operation overflows, but reads the answer only to debug."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def add_as_matrix_units(monkeypatch):
    """Its own products add in whatever order suits a tile. A card's add 32 bytes of inputs at a
    time, in order, and round after each step."""

    def values_of(x):
        if x.dtype.is_fp8():
            return interpreter._convert_float(x.data, x.dtype, tl.float32, None).astype(np.float64)
        return x.data.astype(np.float64)

    def dot(builder, a, b, sums, *_):
        left, right, total = values_of(a), values_of(b), sums.data
        step = 1 if a.dtype == tl.float32 else 256 // a.dtype.primitive_bitwidth
        for first in range(0, len(right), step):
            exact = left[:, first : first + step] @ right[first : first + step]
            total = (total + exact).astype(total.dtype)
        return interpreter.TensorHandle(total, sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
