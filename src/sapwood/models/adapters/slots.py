"""Each matrix's slots on the device. They never move, so a graph serves any adapter."""

from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.kernels.interface import LoraSlots
from sapwood.models.adapters.layout import AdapterLayout, slot_shape
from sapwood.models.decoder import Decoder
from sapwood.models.linear import Linear, Update


class AdapterShard(NamedTuple):
    """This rank's piece of one adapter's update to one fused matrix or stack, in host memory."""

    down: Tensor  # [members, parts, rank, inputs]
    up: Tensor  # [members, rows, rank]


class AdapterWeights(NamedTuple):
    """An adapter, ready to be copied into any slot. The first two fields go by matrix."""

    pieces: list[AdapterShard | None]
    ranks: Tensor
    tower: dict[str, Update]  # which runs for one image at a time, and so needs no slots


class AdapterPool:
    def __init__(self, model: Decoder, layout: AdapterLayout) -> None:
        """Gives the model's matrices their slots, all empty."""
        linears, device = layout.linears(model), model.weights.device
        self._pins = device.type == "cuda"
        self._tower_modules = model.tower.shapes.keys() if model.tower else set[str]()
        # Each row starts at a multiple of 16 bytes.
        shape = len(linears), -(-layout.num_slots // 4) * 4
        self._ranks = torch.zeros(shape, dtype=torch.int32, device=device)
        self._matrices = [
            _kind_for(linear)(
                linear, ranks[: layout.num_slots], layout.slot_rank, model.weights.dtype
            )
            for linear, ranks in zip(linears, self._ranks, strict=True)
        ]

    def prepare(self, updates: dict[str, Update]) -> AdapterWeights:
        pieces = [matrix.cut(updates) for matrix in self._matrices]
        ranks = torch.tensor(
            [each.up.shape[2] if each else 0 for each in pieces], dtype=torch.int32
        )
        if self._pins:  # so that a swap does not wait for the steps before it
            pieces = [each and AdapterShard(*(x.pin_memory() for x in each)) for each in pieces]
            ranks = ranks.pin_memory()
        tower = {module: updates[module] for module in self._tower_modules if module in updates}
        return AdapterWeights(pieces, ranks, tower)

    def fill(self, slot: int, weights: AdapterWeights) -> None:
        """In the device's order: after the steps that have been launched."""
        for matrix, piece in zip(self._matrices, weights.pieces, strict=True):
            matrix.fill(slot, piece)
        self._ranks[:, slot].copy_(weights.ranks, non_blocking=True)


class _MatrixSlots:
    """For a matrix, or a stack of experts, whose parts follow one another."""

    def __init__(self, linear: Linear, ranks: Tensor, rank: int, dtype: torch.dtype) -> None:
        members, self._part_rows, inputs = slot_shape(linear)
        self._linear = linear
        self._down = ranks.new_zeros(
            len(ranks), members, len(self._part_rows), rank, inputs, dtype=dtype
        )
        self._up = ranks.new_zeros(len(ranks), members, sum(self._part_rows), rank, dtype=dtype)
        self._ranks_written = [0] * len(ranks)
        down, up = self._down.flatten(0, 1), self._up.flatten(0, 1)
        linear.adapters = LoraSlots(down, up, ranks, self._part_rows)

    def cut(self, updates: dict[str, Update]) -> AdapterShard | None:
        """Zeros stand for a part that is left alone, and pad one of a lower rank."""
        own = [updates.get(module) for module in self._linear.modules]
        if not (rank := max((len(update.down) for update in own if update), default=0)):
            return None
        _, members, num_parts, _, inputs = self._down.shape
        down = torch.zeros(members, num_parts, rank, inputs, dtype=self._down.dtype)
        up = down.new_zeros(members, sum(self._part_rows), rank)
        downs, ups = down.flatten(0, 1), up.flatten(0, 1).split([*self._part_rows] * members)
        for index, (part, update) in enumerate(zip(self._linear.parts, own, strict=True)):
            if update:
                downs[index, : len(update.down)] = part.take_columns(update.down)
                ups[index][:, : len(update.down)] = part.take_rows(update.up)
        return AdapterShard(down, up)

    def fill(self, slot: int, piece: AdapterShard | None) -> None:
        rank = piece.up.shape[2] if piece else 0
        if rank < self._ranks_written[slot]:
            self._down[slot].zero_()
            self._up[slot].zero_()
        self._ranks_written[slot] = rank
        if piece:
            self._down[slot, :, :, :rank].copy_(piece.down, non_blocking=True)
            self._up[slot, :, :, :rank].copy_(piece.up, non_blocking=True)


class _HeadSlots(_MatrixSlots):
    """Each head has its rows of `up`, and all of `down`. Transposed, the two change places."""

    def cut(self, updates: dict[str, Update]) -> AdapterShard | None:
        linear, num_heads = self._linear, self._up.shape[1]
        if (update := updates.get(linear.modules[0])) is None:
            return None
        down = update.down.expand(num_heads, -1, -1)
        up = linear.parts[0].take_rows(update.up).unflatten(0, (num_heads, -1))
        down, up = (up.mT, down.mT) if linear.transposed else (down, up)
        return AdapterShard(down[:, None].contiguous(), up.contiguous())


class _TableSlots(_MatrixSlots):
    """An entry's column of `down` is looked up, not multiplied out."""

    def __init__(self, linear: Linear, ranks: Tensor, rank: int, dtype: torch.dtype) -> None:
        super().__init__(linear, ranks, rank, dtype)
        identity = torch.eye(rank, dtype=dtype, device=ranks.device).repeat(len(ranks), 1, 1, 1)
        linear.adapters = LoraSlots(identity, self._up[:, 0], ranks, self._part_rows)
        linear.entry_downs = self._down[:, 0, 0].mT

    def cut(self, updates: dict[str, Update]) -> AdapterShard | None:
        update = updates.get(self._linear.modules[0])
        return update and AdapterShard(update.down[None, None], update.up[None])


def _kind_for(linear: Linear) -> type[_MatrixSlots]:
    if linear.is_table:
        return _TableSlots
    return _HeadSlots if linear.kind == "heads" else _MatrixSlots
