"""Rotary position embeddings, and the scalings that stretch them over a longer context.

A head's values form pairs, and each pair turns at its own frequency, in radians per position.
Frequencies are float32 because the models were trained with that rounding, which shows at large
positions.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from sapwood.protocol.errors import StartupError

Positive = Annotated[float, Meta(gt=0)]
Length = Annotated[int, Meta(gt=1)]
Pairs = Annotated[int, Meta(ge=0)]

# (positions, prompt lengths) -> float32 [tokens, head size]: cosines, then sines. It never waits
# for the device, so a CUDA graph can capture it.
Rotate = Callable[[Tensor, Tensor], Tensor | None]


class Rope(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """No scaling. The fields after `head_size` are named as in config.json."""

    head_size: int  # or the size of the part that is rotated
    max_position_embeddings: int
    rope_theta: Annotated[float, Meta(gt=1)] = 10_000.0
    original_max_position_embeddings: Length | None = None
    # How many pairs follow each axis of positions that come as [3, tokens].
    mrope_section: tuple[Pairs, Pairs, Pairs] | None = None
    mrope_interleaved: bool = False  # whether the axes take a pair in turn, rather than a run each

    @property
    def trained_length(self) -> int:
        return self.original_max_position_embeddings or self.max_position_embeddings

    def context_length(self, stated: int) -> int:
        """The model's context, given the length that its config states."""
        return stated

    @property
    def recomputed_past(self) -> int | None:
        """A sequence that grows past this length is computed again, as if it were all prompt."""
        return None

    def cache_key(self, prompt_len: int) -> int:
        """Two prompts may share keys and values only if this number is the same for both."""
        return 0

    def frequencies(self) -> Tensor:
        """[pairs]"""
        return 1 / self.rope_theta ** self.exponents()

    def exponents(self) -> Tensor:
        """[pairs] from 0 to nearly 1."""
        return torch.arange(0, self.head_size, 2, dtype=torch.float32) / self.head_size

    def amplitude(self) -> float:
        return 1.0

    def latent_sharpness(self) -> float:
        """A factor on the scores of latent attention, where `amplitude` reaches only a part."""
        return 1.0

    def prepare(self, context_length: int, device: torch.device) -> Rotate:
        positions = torch.arange(context_length, device=device)
        table = self.rotation(positions, self.frequencies().to(device))
        if self.mrope_section is None:
            return lambda positions, prompt_lens: table.index_select(0, positions)
        axes = torch.tensor(2 * self._axes(self.mrope_section), device=device)

        def rotate(positions: Tensor, prompt_lens: Tensor) -> Tensor:
            rows = table.index_select(0, positions.flatten())
            if positions.ndim == 1:
                return rows
            by_axis = rows.view(3, -1, self.head_size)
            return by_axis.gather(0, axes.expand_as(by_axis[:1]))[0]

        return rotate

    def rotation(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        angles = positions[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self.amplitude())

    def _axes(self, counts: tuple[int, int, int]) -> list[int]:
        """For each pair. Interleaved, the first axis has all that the others leave."""
        if not self.mrope_interleaved:
            return [axis for axis, count in enumerate(counts) for _ in range(count)]
        turns = (divmod(pair, 3) for pair in range(self.head_size // 2))
        return [axis if turn < counts[axis] else 0 for turn, axis in turns]


class NoRope(Rope, kw_only=True, frozen=True):
    """For a model that knows positions in some other way."""

    def prepare(self, context_length: int, device: torch.device) -> Rotate:
        return lambda positions, prompt_lens: None


class LinearScaling(Rope, kw_only=True, frozen=True):
    """Every pair turns `factor` times slower."""

    factor: Positive

    def context_length(self, stated: int) -> int:
        return stated if self.original_max_position_embeddings else int(stated * self.factor)

    def frequencies(self) -> Tensor:
        return super().frequencies() / self.factor


class Proportional(Rope, kw_only=True, frozen=True):
    """Only the fastest pairs turn. They keep the places and frequencies that a whole head gives."""

    partial_rotary_factor: Annotated[float, Meta(ge=0, le=1)] = 1.0
    factor: Positive = 1.0

    def frequencies(self) -> Tensor:
        frequencies = super().frequencies() / self.factor
        frequencies[int(self.partial_rotary_factor * self.head_size // 2) :] = 0
        return frequencies


class ByPair(Rope, kw_only=True, frozen=True):
    """Each pair is slowed by a factor of its own, which is how GGUF holds several scalings."""

    factors: list[Positive]

    def __post_init__(self) -> None:
        if len(self.factors) != self.head_size // 2:
            raise ValueError(f"`factors` needs {self.head_size // 2} entries")

    def frequencies(self) -> Tensor:
        return super().frequencies() / torch.tensor(self.factors, dtype=torch.float32)


class Llama3(Rope, kw_only=True, frozen=True):
    """Pairs that made few turns in the trained length are slowed; those that made many are not."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive

    def __post_init__(self) -> None:
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError("`high_freq_factor` is below `low_freq_factor`")

    def frequencies(self) -> Tensor:
        plain = super().frequencies()
        turns = plain * (self.trained_length / math.tau)
        kept = _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        return torch.lerp(plain / self.factor, plain, kept)


class Yarn(Rope, kw_only=True, frozen=True):
    """Like `Llama3`, but blended by the pair's index, and with sharper attention."""

    factor: Positive | None = None
    attention_factor: Positive | None = None
    attn_factor: Positive = 1.0  # on top of the usual amplitude, as in YaRN's own code
    extrapolation_factor: Annotated[float, Meta(ge=1, le=1)] = 1.0  # that code's, at its default
    beta_fast: Positive = 32.0  # turns in the trained length, above which a pair is left alone
    beta_slow: Positive = 1.0  # and below which it is slowed in full
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    finetuned: bool = False  # a note on the model's training, with no effect

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.trained_length

    def context_length(self, stated: int) -> int:
        # Qwen's recipe for long contexts adds this scaling, and leaves the stated length alone.
        return max(stated, int(self.trained_length * self.stretch))

    def frequencies(self) -> Tensor:
        first, last = self._pair_that_turns(self.beta_fast), self._pair_that_turns(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        plain = super().frequencies()
        slowed = _ramp(torch.arange(len(plain)), max(first, 0), min(last, self.head_size - 1))
        return torch.lerp(plain, plain / self.stretch, slowed)

    def amplitude(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.stretch, 1))
        if self.mscale and self.mscale_all_dim:
            return (
                self.attn_factor * (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
            )
        return self.attn_factor * (1 + growth)

    def latent_sharpness(self) -> float:
        return (1 + 0.1 * math.log(max(self.stretch, 1)) * self.mscale_all_dim) ** 2

    def _pair_that_turns(self, times: float) -> float:
        period = self.trained_length / times
        return self.head_size / 2 * math.log(period / math.tau, self.rope_theta)


class Dynamic(Rope, kw_only=True, frozen=True):
    """Past `max_position_embeddings`, the base grows with the sequence's length."""

    factor: Positive

    def context_length(self, stated: int) -> int:
        return stated if self.original_max_position_embeddings else int(stated * self.factor)

    def cache_key(self, prompt_len: int) -> int:
        return prompt_len if prompt_len > self.max_position_embeddings else 0

    def prepare(self, context_length: int, device: torch.device) -> Rotate:
        exponents = self.exponents().to(device)
        limit, power = self.max_position_embeddings, self.head_size / (self.head_size - 2)

        def rotate(positions: Tensor, prompt_lens: Tensor) -> Tensor:
            # The length at which a token is first seen, however its sequence is cut into steps:
            # all of the prompt at once, then a token at a time.
            lengths = torch.maximum(prompt_lens, positions + 1)[:, None]
            excess = (lengths - limit).clamp(min=0)
            bases = self.rope_theta * (1 + excess * (self.factor / limit)) ** power
            return self.rotation(positions, 1 / bases**exponents)

        return rotate


class LongRope(Rope, kw_only=True, frozen=True):
    """Each pair has two factors: one for sequences within the trained length, one for longer."""

    short_factor: list[Positive]
    long_factor: list[Positive]
    factor: Positive | None = None
    attention_factor: Positive | None = None

    def __post_init__(self) -> None:
        num_pairs = self.head_size // 2
        if not len(self.short_factor) == len(self.long_factor) == num_pairs:
            raise ValueError(f"`short_factor` and `long_factor` need {num_pairs} entries each")

    @property
    def recomputed_past(self) -> int:
        return self.trained_length

    def cache_key(self, prompt_len: int) -> int:
        return int(prompt_len > self.trained_length)

    def amplitude(self) -> float:
        stretch = self.factor or self.max_position_embeddings / self.trained_length
        growth = math.log(max(stretch, 1), self.trained_length)
        return self.attention_factor or math.sqrt(1 + growth)

    def prepare(self, context_length: int, device: torch.device) -> Rotate:
        factors = torch.tensor([self.short_factor, self.long_factor], dtype=torch.float32)
        short, long = (self.frequencies() / factors).to(device)

        def rotate(positions: Tensor, prompt_lens: Tensor) -> Tensor:
            is_long = prompt_lens[:, None] > self.trained_length
            return self.rotation(positions, torch.where(is_long, long, short))

        return rotate


_TYPES: dict[str, type[Rope]] = {
    "default": Rope,
    "mrope": Rope,
    "linear": LinearScaling,
    "proportional": Proportional,
    "dynamic": Dynamic,
    "by_pair": ByPair,
    "llama3": Llama3,
    "yarn": Yarn,
    "longrope": LongRope,
}


def read_rope(
    parameters: dict[str, Any],
    head_size: int,
    max_position_embeddings: int,
    *,
    partial: bool = False,
) -> Rope:
    """`parameters` is a config's `rope_parameters`. A key that its type lacks is refused.

    Only if `partial` may they leave a part of each head alone.
    """
    fields = {key: value for key, value in parameters.items() if value is not None}
    name = fields.pop("rope_type", "default")
    if not isinstance(name, str) or name not in _TYPES:
        raise StartupError(
            f"the model's rope_type {name!r} is not supported; Sapwood has {', '.join(_TYPES)}"
        )
    share = 1 if name == "proportional" else fields.pop("partial_rotary_factor", 1)
    if share != 1 and not (partial and isinstance(share, float) and 0 < share < 1):
        raise StartupError(f"the model's partial_rotary_factor {share} is not supported: use 1")
    if (size := int(head_size * share)) % 2 or size < 4:
        raise StartupError(f"the model rotates {size} numbers of a head: it must be 4, 6, 8...")
    fields |= {"head_size": size, "max_position_embeddings": max_position_embeddings}
    try:
        rope = msgspec.convert(fields, _TYPES[name], strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"the model's {name} rope settings cannot be used: {error}") from error
    sections = rope.mrope_section
    if sections and not rope.mrope_interleaved and 2 * sum(sections) != size:
        raise StartupError(f"the model's mrope_section must add up to {size // 2}")
    if sections and isinstance(rope, Dynamic | LongRope):
        raise StartupError("the model's mrope_section cannot go with dynamic or longrope scaling")
    return rope


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    """0 up to `start`, 1 from `end`, and a straight line between."""
    return ((x - start) / (end - start or 1e-3)).clamp(0, 1)
