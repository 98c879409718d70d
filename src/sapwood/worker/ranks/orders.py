"""What rank 0 tells the others to do, just before it does the same.

A result needs no message, since the collectives inside the model bring it to rank 0.
"""

from typing import Self

import msgspec
import numpy as np

from sapwood.protocol.messages import Call, Joined
from sapwood.protocol.plan import Ints, Plan
from sapwood.protocol.request import Array
from sapwood.protocol.transfers import Transfers


class ForwardInputs(msgspec.Struct, array_like=True):
    """Of `ModelRunner.forward`."""

    plan: Plan
    output_indices: Ints | None
    span_positions: Ints | None
    has_features: bool


class Forward(msgspec.Struct, tag=True):
    encoded: bytes  # once, for all ranks

    @classmethod
    def of(cls, inputs: ForwardInputs) -> Self:
        return cls(_encoder.encode(inputs))

    def inputs(self) -> ForwardInputs:
        return _decoder.decode(self.encoded)


class Logits(msgspec.Struct, tag=True):
    """Rank 0 then broadcasts any adapter slots, and the states."""

    num_rows: int
    has_adapters: bool


class Verify(msgspec.Struct, tag=True):
    """Rank 0 then broadcasts how much of each draft it accepts."""

    checks: Array


class DummyRun(msgspec.Struct, tag=True):
    num_tokens: int


class Capture(msgspec.Struct, tag=True):
    sizes: list[int]


class Prepare(msgspec.Struct, tag=True):
    """Enters or leaves `Backend.preparing`."""

    begins: bool


Order = Forward | Logits | Verify | DummyRun | Capture | Prepare | Transfers | Call | Joined


def _encode(value: np.ndarray | np.generic) -> object:
    return Array.of(value) if isinstance(value, np.ndarray) else value.item()


_encoder = msgspec.msgpack.Encoder(enc_hook=_encode)
_decoder = msgspec.msgpack.Decoder(ForwardInputs, dec_hook=lambda _, raw: Array(*raw).numpy())
