"""Overwrites a loaded model's tensors in place, and reads them back, by their checkpoint names."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from sapwood.kernels.blocks import Blocks
from sapwood.kernels.interface import Quantized, by_rows
from sapwood.kernels.reference.rounding import dequantize
from sapwood.models.config import ModelConfig, read_config
from sapwood.models.decoder import EMBEDDING, HEAD, Decoder
from sapwood.models.heads.updating import HeadUpdates
from sapwood.models.layer_spec import AttentionSpec, LayerSpec
from sapwood.models.linear import Linear, Part, Stack
from sapwood.models.loader import arrange, outline, read_checkpoint
from sapwood.models.quantized.encoded import Stored
from sapwood.models.quantized.scheme import FP8
from sapwood.models.quantizer import Quantizer, choose_quantizer
from sapwood.models.resident import MappedFiles
from sapwood.models.rope import Rope
from sapwood.protocol.settings import ModelSettings

MAX_READ_VALUES = 1 << 24
# All that a config decides of the logits, beside its layers and the shapes of tensors.
_FIXED = ("model_type", "role", "spec", "causal", "norm_eps")
_FREE_KEYS = ("eos_token_id", "tie_word_embeddings")  # which are never why a config is refused
_MAX_KEYS_SHOWN = 4


class Refill:
    """Raises ValueError, with nothing changed, for tensors that do not fit the model."""

    def __init__(self, model: Decoder, settings: ModelSettings) -> None:
        self._config = model.config
        self._weights = model.weights
        self._form = model.weights.device, model.weights.dtype
        self._quantizer = choose_quantizer(model.config, settings, *self._form)
        # Another rank may hold what this one lacks, but transformers' models have only one.
        whole = model if model.config.family.is_foreign else outline(model.config)
        self._shapes = {name: held[0][1].shape for name, held in whole.weights.holders.items()}
        self._head = HeadUpdates(model)

    def checkpoint(self, settings: ModelSettings) -> Stored:
        """Every tensor of another checkpoint of this model. It may raise StartupError too."""
        own, config = self._config, read_config(settings)
        if not _compute_alike(own, config):
            raise ValueError(
                f"its config differs in {_differences(own, config)}: only a new start changes that"
            )
        if own.vision and config.vision and own.vision.sight != config.vision.sight:
            raise ValueError("its vision tower or image processor has other settings")
        if config.token_bias and config.token_bias != own.token_bias:
            raise ValueError("its generation_config.json bars or favours other tokens")
        if own.recipe.pooling != config.recipe.pooling:
            raise ValueError("its modules.json pools otherwise: only a new start changes that")
        if own.family.is_foreign:
            from sapwood.models.fallback.successor import read_successor

            stored = self.named(read_successor(own, config, settings, self._weights.dtype))
        else:
            # The flags said how to hold the model. They say nothing of what it is updated from.
            config, stored = read_checkpoint(config, settings, Quantizer(config, None, *self._form))
            if config.cache_scales != own.cache_scales:
                raise ValueError("its KV cache's scales differ: only a new start changes them")
            if own.has_own_head and not config.has_own_head:
                stored[HEAD] = stored[EMBEDDING]
            stored |= self._head.checkpoint(config, settings)
            if config.has_own_head and not own.has_own_head:
                raise ValueError(f"its {HEAD} differs from {EMBEDDING}, but this model ties them")
        if missing := self._shapes.keys() - stored.keys():
            raise ValueError(f"it lacks {min(missing)}")
        return stored

    def named(self, tensors: dict[str, Tensor]) -> Stored:
        """Any of a checkpoint's tensors, under the decoder's names."""
        stored: dict[str, Any] = self._arranged(tensors)
        for alias, name in self._weights.aliases.items():
            x = stored.pop(alias, None)
            if x is not None and not _are_equal(stored.setdefault(name, x), x):
                raise ValueError(f"{alias} differs from {name}, but this model ties the two")
        if self._config.task != "generate" and HEAD not in self._shapes:
            stored.pop(HEAD, None)
        return stored

    def check(self, stored: Stored) -> None:
        """Reads the values too: one that is not finite would fail every later request."""
        files, dtype = MappedFiles(), self._weights.dtype
        for name, x in stored.items():
            if tuple(x.shape) != (shape := self._shape(name)):
                raise ValueError(f"{name} is {list(x.shape)}, but the model's is {list(shape)}")
            for values in [x] if isinstance(x, Tensor) else x.tensors():
                if values.is_floating_point() and not _fits(values, dtype):
                    raise ValueError(f"{name} has values that are not finite in {dtype}")
                files.release(values)

    def holders(self, stored: Stored) -> list[Linear | Stack]:
        """The largest comes first, so if the first finds room on the device, the others will."""
        every = self._weights.holders, self._head.holders
        pieces = (piece for name in stored for each in every for piece in each.get(name, ()))
        return sorted(dict.fromkeys(holder for holder, _ in pieces), key=_num_values, reverse=True)

    def replacements(self, stored: Stored) -> Iterator[tuple[Linear | Stack, Any]]:
        """New values for each holder of those tensors. It is lazy, and changes nothing."""
        files = MappedFiles()
        for holder in self.holders(stored):
            yield holder, self._replacement(holder, stored)
            for part in holder.parts:
                if isinstance(source := stored.get(part.name), Tensor):
                    files.release(source)

    def write(self, holder: Linear | Stack, values: Any) -> None:
        if isinstance(holder, Stack):
            holder.tensor.copy_(values)
        else:
            holder.ops.overwrite(holder.matrix, values)

    def read(self, name: str, num_rows: int) -> Tensor:
        """The leading rows, in float32. What other ranks hold is -inf."""
        name = self._own_name(name)
        rows, *rest = self._shape(name)
        shape = min(rows, num_rows), *rest
        if math.prod(shape) > MAX_READ_VALUES:
            raise ValueError(f"{list(shape)} is over {MAX_READ_VALUES} values: lower truncate_size")
        whole = torch.full(shape, -math.inf, dtype=torch.float32, device=self._weights.device)
        for holder, part in self._weights.holders.get(name) or self._head.own_pieces(name):
            start = next(rows.start for each, rows in _places(holder) if each is part)
            wanted = {start + i: row for i, row in enumerate(part.rows) if row < num_rows}
            if wanted:
                part.take_columns(whole)[list(wanted.values())] = _rows(holder, list(wanted))
        return whole

    def _replacement(self, holder: Linear | Stack, stored: Stored) -> Any:
        def fill(part: Part, out: Tensor) -> None:
            if (source := stored.get(part.name)) is None:
                out.zero_()
            else:
                out.copy_(part.take(source) if isinstance(source, Tensor) else source.decode(part))

        kept = [rows for part, rows in _places(holder) if part.name not in stored]
        if isinstance(holder, Stack):
            values = self._weights.read(holder.parts, fill, holder.tensor.dtype) + holder.offset
            for rows in kept:
                values[rows] = holder.tensor[rows]
            return values
        read = partial(self._weights.plain, holder, fill)
        sources = None if kept else [stored[part.name] for part in holder.parts]
        quantizer = self._head.quantizer_of(holder) or self._quantizer
        new = quantizer.quantize(holder, sources, read) if quantizer else read()
        if kept:  # as they are held: quantising them again would let them drift
            pairs = zip(
                _row_tensors(new), _row_tensors(holder.ops.unpack(holder.matrix)), strict=True
            )
            for into, old in pairs:
                for rows in kept:
                    into.view(-1, into.shape[-1])[rows] = old.flatten(0, -2)[rows]
        return new

    def _arranged(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self._config.family.is_foreign:
            return dict(tensors)
        # A vision family's own `arrange` would fill a partial update's gaps from the tower's files.
        vision = self._config.vision
        renamed = vision.rename(tensors) if vision else dict(tensors)
        return arrange(renamed, replace(self._config, vision=None)) | self._head.named(tensors)

    def _own_name(self, name: str) -> str:
        name = self._weights.aliases.get(name, name)
        probe = torch.empty(2, 3, device="meta")
        found = [(own, x.shape) for own, x in self._arranged({name: probe}).items()]
        if name in self._shapes or not found:
            return name
        if [shape for _, shape in found] != [probe.shape]:
            names = ", ".join(own for own, _ in found)
            raise ValueError(f"{name} is held cut or transposed: ask for {names}")
        return found[0][0]

    def _shape(self, name: str) -> tuple[int, ...]:
        if (shape := self._shapes.get(name) or self._head.shapes.get(name)) is None:
            raise ValueError(f"the model has no tensor {name!a:.200}: use its checkpoint's names")
        return shape


def _compute_alike(own: ModelConfig, new: ModelConfig) -> bool:
    if own.family.is_foreign or new.family.is_foreign:  # `read_successor` compares every key
        return own.family.is_foreign and new.family.is_foreign
    return (
        all(getattr(own, name) == getattr(new, name) for name in _FIXED)
        and own.num_layers == new.num_layers
        and all(map(_layers_alike, own.layers, new.layers))
    )


def _layers_alike(own: LayerSpec, new: LayerSpec) -> bool:
    a, b = own.mixer, new.mixer
    if isinstance(a, AttentionSpec) and isinstance(b, AttentionSpec) and a.rope and b.rope:
        b = b._replace(rope=a.rope) if _turn_alike(a.rope, b.rope) else b
    return (a, own.mixture) == (b, new.mixture)


def _turn_alike(a: Rope, b: Rope) -> bool:
    """Only some scalings depend on `max_position_embeddings`, and some only beyond it."""
    beyond = min(a.max_position_embeddings, b.max_position_embeddings) + 1

    def effects(rope: Rope) -> tuple[object, ...]:
        frequencies = rope.frequencies().tolist()
        return frequencies, rope.amplitude(), rope.latent_sharpness(), rope.cache_key(beyond)

    stated_alike = structs.replace(b, max_position_embeddings=a.max_position_embeddings)
    return a == stated_alike and effects(a) == effects(b)


def _differences(own: ModelConfig, new: ModelConfig) -> str:
    """By the keys of config.json, since what follows from them has no name that a user knows."""

    def by_key(config: ModelConfig) -> dict[str, Any]:
        spelt = {ours: theirs for theirs, ours in config.family.aliases.items()}
        keys = {spelt.get(key, key): x for key, x in structs.asdict(config.family).items()}
        return {"architectures": config.architecture} | keys | {"model_type": config.model_type}

    before, after = by_key(own), by_key(new)
    changed = [key for key, x in before.items() if after.get(key, x) != x and key not in _FREE_KEYS]
    return ", ".join(
        f"{key} ({after[key]!r:.200}, but the model's is {before[key]!r:.200})"
        for key in changed[:_MAX_KEYS_SHOWN]
    )


def _places(holder: Linear | Stack) -> Iterator[tuple[Part, slice]]:
    """Each part, and its rows among the holder's."""
    start = 0
    for part in holder.parts:
        yield part, slice(start, start := start + len(part.rows))


def _num_values(holder: Linear | Stack) -> int:
    return sum(math.prod(part.held_shape) for part in holder.parts)


def _row_tensors(weight: Tensor | Quantized | Blocks) -> list[Tensor]:
    """Its tensors that have a row for each of the matrix's."""
    assert not isinstance(weight, Blocks)  # which are only replaced whole
    return [weight] if isinstance(weight, Tensor) else list(weight.row_tensors().values())


def _rows(holder: Linear | Stack, rows: list[int]) -> Tensor:
    if isinstance(holder, Stack):
        return holder.tensor[rows].float() - holder.offset
    weight = holder.ops.unpack(holder.matrix)
    if isinstance(weight, Blocks):
        return weight.rows(rows)
    if holder.transposed:
        weight = dequantize(weight).mT
    # Rows are chosen first, since a whole matrix in float32 may not fit.
    if isinstance(weight, Tensor):
        return weight.flatten(0, -2)[rows].float()
    return dequantize(by_rows(lambda x: x.flatten(0, -2)[rows], weight), torch.float32)


def _fits(x: Tensor, dtype: torch.dtype) -> bool:
    if x.itemsize == 1:  # it has no aminmax. E4M3 has no infinity, and these two NaNs.
        return x.dtype is not FP8 or bool(
            x.view(torch.int8).max() < 0x7F and x.view(torch.uint8).max() < 0xFF
        )
    # In the order of memory, since a transposed view would be copied.
    lowest, highest = torch.aminmax(x.T if x.ndim == 2 and not x.is_contiguous() else x)
    return -torch.finfo(dtype).max <= float(lowest) <= float(highest) <= torch.finfo(dtype).max


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a is b or torch.equal(a, b.to(a))
