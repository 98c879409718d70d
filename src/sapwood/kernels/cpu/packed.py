"""An encoder's attention, straight from the step's `qkv`."""

from functools import partial

from torch import Tensor

from sapwood.kernels.cpu._native import PIECE_QUERIES, Kernels
from sapwood.kernels.cpu.arguments import address, norm_of
from sapwood.kernels.packed import AttendPacked, PackedLayer, cut_prompts
from sapwood.protocol.plan import Ints


class CpuPacked:
    replayable = False

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def prepare(self, counts: Ints, num_tokens: int, *, replayed: bool = False) -> AttendPacked:
        assert num_tokens == counts.sum(), "only graphs pad a step"
        return partial(self._attend, cut_prompts(counts, PIECE_QUERIES), num_tokens)

    def _attend(
        self,
        pieces: Ints,
        num_tokens: int,
        qkv: Tensor,
        layer: PackedLayer,
        rotation: Tensor | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        num_query, num_kv, size, _ = layer.heads
        rotary_size = 0 if rotation is None else min(size, rotation.shape[1])
        num_distances = 0 if biases is None else biases.shape[1]
        if biases is not None and num_distances < 2 * pieces[0, 1] - 1:
            raise ValueError(f"biases: {num_distances} are too few for {pieces[0, 1]} tokens")
        out = qkv.new_empty((num_tokens, num_query * size))
        self._kernels.attend_packed(
            address(qkv, (num_tokens, (num_query + 2 * num_kv) * size)),
            pieces.ctypes.data,
            len(pieces),
            (num_query, num_kv, size),
            layer.scale,
            layer.reach,
            norm_of(layer.query_norm, size),
            norm_of(layer.key_norm, size),
            0 if rotation is None else address(rotation, (num_tokens, rotary_size)),
            rotary_size,
            0 if biases is None else address(biases, (num_query, num_distances)),
            num_distances,
            out.data_ptr(),
        )
        return out
