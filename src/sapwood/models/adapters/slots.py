"""Each matrix's slots on the device. They never move, so a graph serves any adapter."""

from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.kernels.interface import Adapters, Norm
from sapwood.models.adapters.layout import Layout, modules_of
from sapwood.models.adapters.reading import Update
from sapwood.models.decoder import Decoder
from sapwood.models.linear import Linear


class Piece(NamedTuple):
    """This rank's piece of one adapter's update to one fused matrix, in host memory."""

    down: Tensor  # [parts, rank, inputs]
    up: Tensor  # [rows, rank]


class Weights(NamedTuple):
    """An adapter, ready to be copied into any slot. Both fields go by matrix."""

    pieces: list[Piece | None]
    ranks: Tensor


class Slots:
    def __init__(self, model: Decoder, layout: Layout) -> None:
        """Gives the model's matrices their slots, all empty."""
        linears, device = layout.linears(model), model.weights.device
        self._pins = device.type == "cuda"
        # Each row starts at a multiple of 16 bytes.
        shape = len(linears), -(-layout.num_slots // 4) * 4
        self._ranks = torch.zeros(shape, dtype=torch.int32, device=device)
        self._matrices = [
            (_EmbeddingSlots if linear.kind == "embedding" else _MatrixSlots)(
                linear, ranks[: layout.num_slots], layout.slot_rank, model.weights.dtype
            )
            for linear, ranks in zip(linears, self._ranks, strict=True)
        ]

    def prepare(self, updates: dict[str, Update]) -> Weights:
        pieces = [matrix.cut(updates) for matrix in self._matrices]
        ranks = torch.tensor(
            [each.up.shape[1] if each else 0 for each in pieces], dtype=torch.int32
        )
        if self._pins:  # so that a swap does not wait for the steps before it
            pieces = [each and Piece(*(x.pin_memory() for x in each)) for each in pieces]
            ranks = ranks.pin_memory()
        return Weights(pieces, ranks)

    def fill(self, slot: int, weights: Weights) -> None:
        """In the device's order: after the steps that have been launched."""
        for matrix, piece in zip(self._matrices, weights.pieces, strict=True):
            matrix.fill(slot, piece)
        self._ranks[:, slot].copy_(weights.ranks, non_blocking=True)


class _MatrixSlots:
    def __init__(self, linear: Linear, ranks: Tensor, rank: int, dtype: torch.dtype) -> None:
        part_rows, inputs = self._shape_of(linear)
        self._linear = linear
        self._down = ranks.new_zeros(len(ranks), len(part_rows), rank, inputs, dtype=dtype)
        self._up = ranks.new_zeros(len(ranks), sum(part_rows), rank, dtype=dtype)
        self._adapters = Adapters(self._down, self._up, ranks, part_rows)
        self._ranks_written = [0] * len(ranks)
        linear.adapter = self

    def apply(
        self, linear: Linear, x: Tensor, slots: Tensor, norm: Norm | None, residual: Tensor | None
    ) -> Tensor:
        return linear.ops.lora(
            x,
            linear.matrix,
            linear.bias,
            self._adapters,
            slots,
            norm=norm,
            gated=linear.gated,
            activation=linear.activation,
            residual=residual,
        )

    def embed(self, linear: Linear, token_ids: Tensor, slots: Tensor) -> Tensor:
        raise TypeError(f"a {linear.kind} is no embedding")

    def cut(self, updates: dict[str, Update]) -> Piece | None:
        """Zeros stand for a part that is left alone, and pad one of a lower rank."""
        own = [updates.get(module) for module in modules_of(self._linear)]
        if not (rank := max((len(update.down) for update in own if update), default=0)):
            return None
        _, num_parts, _, inputs = self._down.shape
        down = torch.zeros(num_parts, rank, inputs, dtype=self._down.dtype)
        up = down.new_zeros(self._up.shape[1], rank)
        ups = up.split(list(self._adapters.part_rows))
        for index, (part, update) in enumerate(zip(self._linear.parts, own, strict=True)):
            if update:
                down[index, : len(update.down)] = part.take_columns(update.down)
                ups[index][:, : len(update.down)] = part.take_rows(update.up)
        return Piece(down, up)

    def fill(self, slot: int, piece: Piece | None) -> None:
        rank = piece.up.shape[1] if piece else 0
        if rank < self._ranks_written[slot]:
            self._down[slot].zero_()
            self._up[slot].zero_()
        self._ranks_written[slot] = rank
        if piece:
            self._down[slot, :, :rank].copy_(piece.down, non_blocking=True)
            self._up[slot, :, :rank].copy_(piece.up, non_blocking=True)

    @staticmethod
    def _shape_of(linear: Linear) -> tuple[tuple[int, ...], int]:
        """The outputs of each part, and the inputs."""
        return tuple(len(part.rows) for part in linear.parts), linear.parts[0].held_shape[1]


class _EmbeddingSlots(_MatrixSlots):
    """A token's column of `down` is looked up, not multiplied out.

    The rest is the update of a matrix of zeros, with the identity in place of `down`.
    """

    def __init__(self, linear: Linear, ranks: Tensor, rank: int, dtype: torch.dtype) -> None:
        super().__init__(linear, ranks, rank, dtype)
        identity = torch.eye(rank, dtype=dtype, device=ranks.device).repeat(len(ranks), 1, 1, 1)
        self._adapters = self._adapters._replace(down=identity)
        self._zeros = linear.ops.pack(torch.zeros_like(self._up[0]), exact=True)

    def embed(self, linear: Linear, token_ids: Tensor, slots: Tensor) -> Tensor:
        x = linear.ops.embed(linear.matrix, token_ids)
        # Slot -1 reads the last one, to no effect.
        columns = self._down[:, 0].mT[slots, token_ids].to(x.dtype).contiguous()
        return linear.ops.lora(columns, self._zeros, None, self._adapters, slots, residual=x)

    def cut(self, updates: dict[str, Update]) -> Piece | None:
        update = updates.get(modules_of(self._linear)[0])
        return update and Piece(update.down[None], update.up)

    @staticmethod
    def _shape_of(linear: Linear) -> tuple[tuple[int, ...], int]:
        vocab, hidden = linear.parts[0].shape
        return (hidden,), vocab
