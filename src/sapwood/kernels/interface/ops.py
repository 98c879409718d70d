"""The operations that a layer is made of."""

from typing import Protocol

from torch import Tensor

from sapwood.kernels.blocks import Blocks
from sapwood.kernels.interface.attention import PLAIN_QKV, HeadNorms, LayerCache, QkvLayout
from sapwood.kernels.interface.weights import (
    Activation,
    ExpertAdapters,
    Experts,
    Junction,
    LoraSlots,
    Matrix,
    Norm,
    Quantized,
)


class Ops(Protocol):
    """A layer's operations, attention aside. Activations are contiguous [tokens, width]."""

    def pack(
        self, weight: Tensor | Quantized | Blocks, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        """[outputs, inputs], or a stack of such, as the rest take it. It may be `weight` itself.

        An `exact` matrix is a tensor, and its inputs are never rounded. A backend without kernels
        for `Blocks` packs the plain matrix that they stand for.
        """

    def overwrite(self, matrix: Matrix, weight: Tensor | Quantized | Blocks) -> None:
        """Packs a weight of the same shape and kind in its place, so that graphs stay valid."""

    def unpack(self, matrix: Matrix) -> Tensor | Quantized | Blocks:
        """What was packed. It may share the matrix's memory."""

    def embed(self, weight: Matrix, token_ids: Tensor) -> Tensor:
        """Those rows, in the dtype that the backend gives activations."""

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """`residual` is added last, here and below, and may be overwritten with the result."""

    def post_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        """norm(x + residual). It may overwrite `residual`."""

    def add_branches(
        self, residual: Tensor, junction: Junction, first: Tensor, second: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """(residual + norm(the branches' sum)) x scale, and then that under each next norm."""

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        """Number by number. It may overwrite `x`. `factors` may be some columns of a wider one."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap x tanh(x / cap). It may overwrite `x`."""

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`activation(norm(x) @ weight.T + bias)`, with the neighbours that a backend may fuse.

        If `gated`, the product's halves (a, b) become activation(a) * b, by default with silu.
        """

    def lora(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        adapters: LoraSlots,
        adapter_slots: Tensor,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`linear`, with each token's matrix updated by the adapter in its slot.

        `adapter_slots` is int32 [tokens], negative for no adapter. Only the device reads it.
        """

    def low_rank(self, x: Tensor, adapters: LoraSlots, adapter_slots: Tensor) -> Tensor:
        """Only what the adapters add to a product or, for a stack, to `linear_by_head`."""

    def linear_by_head(self, x: Tensor, weights: Matrix) -> Tensor:
        """[tokens, heads x inputs] -> [tokens, heads x outputs], for [heads, outputs, inputs]."""

    def experts(
        self,
        x: Tensor,
        experts: Experts,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        slots: Tensor | None = None,
        adapters: ExpertAdapters | None = None,
        router_x: Tensor | None = None,
    ) -> Tensor:
        """The weighted sum of each token's experts, on `norm(x)`. `residual` may be `x`.

        The router reads the same or, if given, `router_x`, with no norm and of any width.
        A negative slot marks padding, whose result may be anything, and need cost nothing.
        """

    def rope_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: LayerCache,
        slots: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        value_norm: Norm | None = None,
        layout: QkvLayout = PLAIN_QKV,
    ) -> Tensor:
        """Norms and rotates queries and keys, stores keys and values, and returns the queries.

        `qkv` is [tokens, heads x head size]. `rotation` is float32 [tokens, r]: cosines, then
        sines, for pairs (i, i + r / 2) of a head's first r numbers. The norms are of one kind, with
        no bias, and all have a weight of [head size] or all of [heads, head size]. A negative slot
        marks padding, and stores nothing. The result is [tokens, query heads, head size].
        """

    def project_and_store(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        norm: Norm | None,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        head_norms: HeadNorms,
    ) -> Tensor | None:
        """`rope_and_store` of `linear`, in the plain layout, where doing both at once is faster.

        Elsewhere it does nothing, and gives None.
        """

    def absorb_and_store(
        self,
        queries: Tensor,
        latents: Tensor,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        norm: Norm,
        key_weights: Matrix,
    ) -> Tensor:
        """`rope_and_store` for latent attention, with a latent of c numbers and r rotary ones.

        `latents` is [tokens, c + r]: c are normed (RMS), r are rotated, and both are stored.
        `queries` is [tokens, heads x (n + r)]: n are taken into the latent's space by
        `key_weights`, [heads, c, n], and r are rotated. The result is [tokens, heads, c + r].
        Either input may be some columns of a wider tensor.
        """
