"""The mixers that keep one state for a sequence: an input product, then one call of `Recur`.

Each rank has some of the heads, and with them those channels of the convolution.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor

from sapwood.kernels.interface import Norm
from sapwood.kernels.recurrence import Convolution, DeltaRule, Ssd
from sapwood.models.batch import Batch
from sapwood.models.config import ModelConfig
from sapwood.models.layer_spec import DeltaSpec, ShortConvSpec, SsdSpec
from sapwood.models.linear import Part
from sapwood.models.shard import Shard
from sapwood.models.weights import Weights

# Some consecutive rows of a tensor: the heads or groups that they serve, and the rows of each.
_Section = tuple[int, int]


class ShortConvMixer:
    def __init__(
        self, config: ModelConfig, own: ShortConvSpec, index: int, norm: Norm, weights: Weights
    ) -> None:
        name, hidden, channels = f"model.layers.{index}.conv", config.hidden_size, (own.channels, 1)
        self.index = index
        self.norm = norm
        inputs = _cut(f"{name}.in_proj.weight", [channels] * 3, weights.shard, hidden)
        self.inputs = weights.linear("projection", inputs, has_bias=own.biased)
        self.convolution = _convolution(f"{name}.conv", [channels], own.taps, own.biased, weights)
        self.output = weights.output(f"{name}.out_proj.weight", hidden, own.channels, own.biased)

    def mix(self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch) -> Tensor:
        state, recur = batch.recurrent[self.index]
        inputs = self.inputs.apply(x, batch.adapter_slots, self.norm)
        return recur.short_conv(inputs, self.convolution, state)


class DeltaMixer:
    def __init__(
        self, config: ModelConfig, own: DeltaSpec, index: int, norm: Norm, weights: Weights
    ) -> None:
        name, hidden, shard = f"model.layers.{index}.linear_attn", config.hidden_size, weights.shard
        keys, values = (own.num_key_heads, own.key_size), (own.num_value_heads, own.value_size)
        heads = own.num_value_heads, 1

        def parts(fused: str, **sections: list[_Section]) -> list[Part]:
            if own.interleaved:
                every = list(chain(*sections.values()))
                return [_deal(f"{name}.in_proj_{fused}.weight", every, keys[0], shard, hidden)]
            return [
                _cut(f"{name}.in_proj_{of}.weight", x, shard, hidden) for of, x in sections.items()
            ]

        self.index = index
        self.norm = norm
        inputs = parts("qkvz", qkv=[keys, keys, values], z=[values])
        gates = parts("ba", b=[heads], a=[heads])
        self.width = sum(len(part.rows) for part in inputs)
        # An error in the gates compounds from token to token, so publishers leave those few rows
        # plain. A fused matrix is all of one kind.
        self.gates = weights.linear("exact", *gates) if config.is_quantized else None
        self.inputs = weights.linear("projection", *inputs, *([] if self.gates else gates))
        self.rule = DeltaRule(
            _convolution(f"{name}.conv1d", [keys, keys, values], own.taps, False, weights),
            own.num_key_heads // shard.size,
            _by_head(f"{name}.A_log", own.num_value_heads, weights),
            _by_head(f"{name}.dt_bias", own.num_value_heads, weights),
            weights.norm(f"{name}.norm", own.value_size, config.norm_eps),
        )
        width = own.num_value_heads * own.value_size
        self.output = weights.output(f"{name}.out_proj.weight", hidden, width, False)

    def mix(self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch) -> Tensor:
        (state, recur), adapters = batch.recurrent[self.index], batch.adapter_slots
        if self.gates is None:
            both = self.inputs.apply(x, adapters, self.norm)
            inputs, gates = both[:, : self.width], both[:, self.width :]
        else:
            gates = self.gates.apply(x, adapters, self.norm)
            inputs = self.inputs.apply(x, adapters, self.norm)
        return recur.gated_delta(inputs, gates, self.rule, state)


class SsdMixer:
    def __init__(
        self, config: ModelConfig, own: SsdSpec, index: int, norm: Norm, weights: Weights
    ) -> None:
        name, hidden, shard = f"model.layers.{index}.mamba", config.hidden_size, weights.shard
        heads, groups = (own.num_heads, own.head_size), (own.num_groups, own.state_size)
        convolved, width = [heads, groups, groups], own.num_heads * own.head_size
        self.index = index
        self.norm = norm
        sections = [heads, *convolved, (own.num_heads, 1)]
        inputs = _cut(f"{name}.in_proj.weight", sections, shard, hidden)
        self.inputs = weights.linear("projection", inputs, has_bias=own.biased)
        scales = _cut(f"{name}.norm.weight", [(own.num_groups, width // own.num_groups)], shard)
        gated_norm = Norm(weights.stack_parts([scales]), config.norm_eps)
        is_split = own.num_groups < shard.size
        self.split_norm = _SplitNorm(gated_norm, own.num_groups, weights) if is_split else None
        self.rule = Ssd(
            _convolution(f"{name}.conv1d", convolved, own.taps, own.convolution_biased, weights),
            len(shard.cut(own.num_groups)),
            _by_head(f"{name}.A_log", own.num_heads, weights),
            _by_head(f"{name}.dt_bias", own.num_heads, weights),
            _by_head(f"{name}.D", own.num_heads, weights),
            own.step_limits,
            None if is_split else gated_norm,
        )
        self.output = weights.output(f"{name}.out_proj.weight", hidden, width, own.biased)

    def mix(self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch) -> Tensor:
        state, recur = batch.recurrent[self.index]
        y = recur.ssd(self.inputs.apply(x, batch.adapter_slots, self.norm), self.rule, state)
        return self.split_norm.apply(y) if self.split_norm else y


class _SplitNorm:
    """The norm of a group whose heads lie on several ranks.

    They pool the groups whole, as a sum with zeros, which is exact. So the backend's norm gives
    each the same in any batch.
    """

    def __init__(self, norm: Norm, num_groups: int, weights: Weights) -> None:
        rank, size, collectives = weights.shard
        self._ops = weights.ops
        self._norm = norm
        self._collectives = collectives
        self._num_groups = num_groups
        self._group, place = divmod(rank, sharers := size // num_groups)
        width = len(norm.weight) // sharers
        self._columns = slice(place * width, (place + 1) * width)

    def apply(self, y: Tensor) -> Tensor:
        """In place."""
        assert self._collectives is not None
        groups = y.new_zeros(self._num_groups, len(y), len(self._norm.weight))
        groups[self._group, :, self._columns] = y
        whole = self._collectives.sum(groups)[self._group]
        return y.copy_(self._ops.norm(whole, self._norm)[:, self._columns])


def _cut(name: str, sections: list[_Section], shard: Shard, *columns: int) -> Part:
    """This rank's share of each section."""
    starts = [0, *accumulate(count * size for count, size in sections)]
    shares = (shard.cut(*section) for section in sections)
    runs = (range(at + own.start, at + own.stop) for at, own in zip(starts, shares, strict=False))
    return Part(name, (starts[-1], *columns), _joined(runs))


def _deal(name: str, sections: list[_Section], num_heads: int, shard: Shard, columns: int) -> Part:
    """The same, where each of `num_heads` heads has its share of all the sections together."""
    starts = [0, *accumulate(count * size // num_heads for count, size in sections)]
    firsts = [head * starts[-1] for head in shard.cut(num_heads)]
    runs = (range(at + start, at + stop) for start, stop in pairwise(starts) for at in firsts)
    return Part(name, (num_heads * starts[-1], columns), _joined(runs))


def _joined(runs: Iterable[range]) -> Sequence[int]:
    """A range if they make one, since that is read without a copy."""
    runs = list(runs)
    if all(before.stop == after.start for before, after in pairwise(runs)):
        return range(runs[0].start, runs[-1].stop)
    return list(chain(*runs))


def _convolution(
    name: str, sections: list[_Section], taps: int, has_bias: bool, weights: Weights
) -> Convolution:
    weight = weights.stack_parts([_cut(f"{name}.weight", sections, weights.shard, 1, taps)])
    if not has_bias:
        return Convolution(weight)
    return Convolution(weight, weights.stack_parts([_cut(f"{name}.bias", sections, weights.shard)]))


def _by_head(name: str, num_heads: int, weights: Weights) -> Tensor:
    return weights.stack_parts([_cut(name, [(num_heads, 1)], weights.shard)], torch.float32)
