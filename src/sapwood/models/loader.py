"""Builds a decoder, from a checkpoint that matches it exactly or with random values."""

import logging
import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn
from torch import Tensor

from sapwood.kernels.interface import Ops
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import ModelConfig
from sapwood.models.decoder import EMBEDDING, HEAD, Decoder
from sapwood.models.linear import Linear, Part
from sapwood.models.pooling import stage_tensors
from sapwood.models.quantized.cache import by_layer, take_cache_scales
from sapwood.models.quantized.encoded import Source, Stored, drop_blank_biases
from sapwood.models.quantizer import Quantizer, choose_quantizer, rounding
from sapwood.models.resident import MappedFiles
from sapwood.models.shard import Shard
from sapwood.models.tensors import check_names
from sapwood.models.weights import Fill, Quantize, Weights
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

logger = logging.getLogger(__name__)

# Older checkpoints store these, though they follow from the config.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_DERIVED_IDS = ("embeddings.position_ids", "embeddings.token_type_ids")
# How names start in a checkpoint that was saved without a head.
_BARE = ("embed_", "per_layer_", "layers.", "norm.")
# Random recurrent heads have rates and steps in these ranges, as when training starts, so that
# they remember from one token to a thousand.
_DECAYS = {"A_log": (1, 16), "dt_bias": (0.001, 0.1)}
_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def load_model(
    config: ModelConfig,
    settings: ModelSettings,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    shard: Shard | None = None,
) -> Decoder:
    quantizer = choose_quantizer(config, settings, device, dtype)
    if config.family.is_foreign:
        from sapwood.models.fallback.decoder import load_foreign

        return load_foreign(config, settings, ops, device, dtype, quantizer)
    build = partial(_build, ops, device, dtype, shard)
    if settings.load_format == "dummy":
        model = build(config, *random_source(device, quantizer), "Making random weights")
        for stack in model.weights.stacks:  # a norm is near 1, even if it is stored less 1
            stack.tensor.sub_(stack.offset)
        return model

    config, stored = read_checkpoint(config, settings, quantizer)
    if quantizer:
        quantizer.check(stored)
    return build(config, *stored_source(stored, quantizer), "Loading weights")


def random_source(
    device: torch.device, quantizer: Quantizer | None
) -> tuple[Fill, Quantize | None]:
    """What `Weights` takes to make random tensors."""
    return partial(_randomize, torch.Generator(device)), rounding(quantizer)


def stored_source(stored: Stored, quantizer: Quantizer | None) -> tuple[Fill, Quantize | None]:
    """What `Weights` takes to read those."""
    files, last_sources = MappedFiles(), list[Source]()

    def release(source: Source) -> None:
        for tensor in [source] if isinstance(source, Tensor) else source.tensors():
            files.release(tensor)

    def copy(part: Part, weight: Tensor) -> None:
        source = stored[part.name]
        weight.copy_(part.take(source) if isinstance(source, Tensor) else source.decode(part))
        release(source)

    def quantize(linear: Linear, read: Callable[[], Tensor]) -> Any:
        assert quantizer is not None
        sources = [stored[part.name] for part in linear.parts]
        while last_sources:  # again, since packing may have read a view of the file
            release(last_sources.pop())
        weight = quantizer.quantize(linear, sources, read)
        for source in sources:
            release(source)
        last_sources.extend(sources)
        return weight

    return copy, quantize if quantizer else None


def read_checkpoint(
    config: ModelConfig, settings: ModelSettings, quantizer: Quantizer | None = None
) -> tuple[ModelConfig, Stored]:
    """Exactly the tensors of `weight_shapes`, unread, and the config with what they add to it."""
    checkpoint = Checkpoint.of(settings)
    tensors = config.family.unstack(checkpoint.tensors())
    scales = take_cache_scales(tensors)
    if settings.kv_cache_dtype.startswith("fp8"):
        config = replace(config, cache_scales=by_layer(scales, config.attention_layers))
    stored = arrange(quantizer.gather(tensors) if quantizer else tensors, config)
    stored |= stage_tensors(config, settings)
    if config.task != "generate" and EMBEDDING in stored:
        stored.pop(HEAD, None)
    if config.tied_embeddings and not _tie(stored):
        logger.warning(
            "tie_word_embeddings is set, but %s differs from the embeddings: using both", HEAD
        )
        config = replace(config, tied_embeddings=False)
    shapes = weight_shapes(config)
    drop_blank_biases(stored, shapes)
    check_stored(stored, shapes)
    return config, stored


def outline(config: ModelConfig, shard: Shard | None = None) -> Decoder:
    """The model on the meta device, where it allocates nothing."""
    meta = torch.device("meta")
    weights = Weights(ReferenceOps(), meta, torch.float32, lambda *_: None, shard=shard)
    return Decoder(config, weights, rotates=[])


def weight_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    """What a checkpoint must hold."""
    holders = outline(config).weights.holders
    return {name: torch.Size(held[0][1].shape) for name, held in holders.items()}


def _build(
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    shard: Shard | None,
    config: ModelConfig,
    fill: Fill,
    quantize: Quantize | None,
    label: str,
) -> Decoder:
    total_bytes, console = config.rank_parameters * dtype.itemsize, Console(stderr=True)
    columns = label, BarColumn(), DownloadColumn(), TimeElapsedColumn()
    is_shown = console.is_terminal and not (shard and shard.rank)
    progress = Progress(*columns, console=console, transient=True, disable=not is_shown)
    task = progress.add_task(label, total=total_bytes)

    def fill_and_count(part: Part, weight: Tensor) -> None:
        fill(part, weight)
        progress.advance(task, weight.nbytes)

    try:
        with progress:
            rotates = [rope.prepare(config.context_length, device) for rope in config.ropes]
            weights = Weights(ops, device, dtype, fill_and_count, quantize, shard)
            model = Decoder(config, weights, rotates)
            weights.finish()
            return model
    except (RuntimeError, OSError) as error:
        # The CPU's allocators have no error class of their own.
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise StartupError(
            f"the weights need {total_bytes / 2**30:.1f} GiB, "
            f"more than {device} has free: free some memory, or choose a smaller model"
        ) from error


def arrange(stored: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    """Gives tensors the decoder's names, whichever way the model was saved."""
    stored = {name: x for name, x in stored.items() if not name.endswith(_DERIVED + _DERIVED_IDS)}
    if config.vision:
        stored = config.vision.arrange(stored)
    arranged: dict[str, Tensor] = {}
    for name, x in config.family.arrange(stored).items():
        if name.startswith("score.") and config.task == "embed":  # such as BERT's pooler
            continue
        if name.startswith(_BARE):
            name = f"model.{name}"
        if name in arranged:
            raise StartupError(f"the checkpoint holds {name} under two names")
        arranged |= by_expert(name, x)
    return arranged


def by_expert(name: str, x: Any) -> dict[str, Any]:
    """transformers can save a layer's experts as one tensor."""
    prefix, _, fused = name.rpartition(".experts.")
    parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
    if fused not in ("gate_up_proj", "up_proj", "down_proj") or x.ndim != 3:
        return {name: x}
    return {
        f"{prefix}.experts.{index}.{part}.weight": rows
        for index, expert in enumerate(x)
        for part, rows in zip(parts, expert.tensor_split(len(parts)), strict=True)
    }


def _tie(stored: dict[str, Any]) -> bool:
    """Leaves one copy of the tied matrix, under the embedding's name, unless two copies differ."""
    if HEAD in stored and EMBEDDING in stored:
        both = stored[HEAD], stored[EMBEDDING]
        if not all(isinstance(x, Tensor) for x in both) or not torch.equal(*both):
            return False
        MappedFiles().release(stored[HEAD])
    if HEAD in stored:
        stored.setdefault(EMBEDDING, stored.pop(HEAD))
    return True


def check_stored(stored: Stored, shapes: dict[str, torch.Size]) -> None:
    missing = [name for name in shapes if name not in stored]
    if missing == [HEAD]:
        raise StartupError(
            f"the checkpoint has no {HEAD}, and tie_word_embeddings is false: if the model is "
            "tied, set that with --json-model-override-args"
        )
    check_names(missing, [name for name in stored if name not in shapes])
    for name, shape in shapes.items():
        if (x := stored[name]).shape != shape:
            raise StartupError(
                f"{name} is {list(x.shape)} in the checkpoint, "
                f"but its config calls for {list(shape)}"
            )
        if isinstance(x, Tensor) and x.dtype not in _PLAIN_DTYPES:
            raise StartupError(
                f"{name} is stored as {x.dtype}, but the model's config has no "
                "quantization_config that says how to read it"
            )


def _randomize(generator: torch.Generator, part: Part, weight: Tensor) -> None:
    """Every matrix keeps the variance of its input, so logits have a deviation near 1.

    Zeros would flatter a benchmark: a GPU draws less power on them, and so runs faster. The
    values follow from the name, so that all ranks cut the same model.
    """
    generator.manual_seed(zlib.crc32(part.name.encode()))
    whole = weight if weight.shape == part.shape else weight.new_empty(part.shape)
    if whole.ndim > 1:
        whole.normal_(0, math.prod(part.shape[1:]) ** -0.5, generator=generator)
    elif bounds := _DECAYS.get(part.name.rpartition(".")[2]):
        whole.uniform_(*map(math.log, bounds), generator=generator)
    else:
        whole.normal_(0 if part.name.endswith("bias") else 1, 0.05, generator=generator)
    weight.copy_(part.take(whole))
