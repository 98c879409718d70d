"""Builds a decoder, from a checkpoint that matches it exactly or with random values."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn
from torch import Tensor

from sapwood.kernels.interface import Ops
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.config import ModelConfig
from sapwood.models.decoder import EMBEDDING, HEAD, Decoder
from sapwood.models.resident import MappedFiles
from sapwood.models.tensors import check_names, open_tensors
from sapwood.models.weights import Weights
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings

logger = logging.getLogger(__name__)

# Older checkpoints store these, though they follow from the config.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
# How names start in a checkpoint that was saved without a head.
_BARE = ("embed_tokens.", "embed_positions.", "layers.", "norm.")
_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def load_model(
    config: ModelConfig, settings: Settings, ops: Ops, device: torch.device, dtype: torch.dtype
) -> Decoder:
    if config.family.is_foreign:
        from sapwood.models.fallback.decoder import load_foreign

        return load_foreign(config, settings, ops, device, dtype)
    if settings.load_format == "dummy":
        fill = partial(_randomize, torch.Generator(device).manual_seed(0))
        return _build(config, ops, device, dtype, fill, "Making random weights")

    stored = _arrange(open_tensors(settings), config)
    files = MappedFiles()
    if config.task != "generate" and EMBEDDING in stored:
        stored.pop(HEAD, None)
    if config.tied_embeddings and not _tie(stored, files):
        logger.warning(
            "tie_word_embeddings is set, but %s differs from the embeddings: using both", HEAD
        )
        config = replace(config, tied_embeddings=False)
    _check(stored, weight_shapes(config))

    def copy(name: str, weight: Tensor) -> None:
        weight.copy_(source := stored.pop(name))
        files.release(source)

    return _build(config, ops, device, dtype, copy, "Loading weights")


def weight_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    """What a checkpoint must hold. Building a model on the meta device allocates nothing."""
    tensors: dict[str, Tensor] = {}
    weights = Weights(ReferenceOps(), torch.device("meta"), torch.float32, tensors.__setitem__)
    Decoder(config, weights, rotates=[])
    return {name: x.shape for name, x in tensors.items()}


def _build(
    config: ModelConfig,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    fill: Callable[[str, Tensor], None],
    label: str,
) -> Decoder:
    total_bytes, console = config.num_parameters * dtype.itemsize, Console(stderr=True)
    columns = label, BarColumn(), DownloadColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = progress.add_task(label, total=total_bytes)

    def fill_and_count(name: str, weight: Tensor) -> None:
        fill(name, weight)
        progress.advance(task, weight.nbytes)

    try:
        with progress:
            ropes = filter(None, (config.rope, config.local_rope))
            rotates = [rope.prepare(config.context_length, device) for rope in ropes]
            return Decoder(config, Weights(ops, device, dtype, fill_and_count), rotates)
    except (RuntimeError, OSError) as error:
        # The CPU's allocators have no error class of their own.
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise StartupError(
            f"the weights need {total_bytes / 2**30:.1f} GiB, "
            f"more than {device} has free: free some memory, or choose a smaller model"
        ) from error


def _arrange(stored: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Gives tensors the decoder's names, whichever way the model was saved."""
    stored = {name: x for name, x in stored.items() if not name.endswith(_DERIVED)}
    if config.vision:
        stored = config.vision.arrange(stored)
    arranged: dict[str, Tensor] = {}
    for name, x in config.family.arrange(stored).items():
        if name.startswith(_BARE):
            name = f"model.{name}"
        if name in arranged:
            raise StartupError(f"the checkpoint holds {name} under two names")
        arranged |= _by_expert(name, x)
    return arranged


def _by_expert(name: str, x: Tensor) -> dict[str, Tensor]:
    """transformers can save a layer's experts as one tensor."""
    prefix, _, fused = name.rpartition(".experts.")
    parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(fused)
    if parts is None or x.ndim != 3:
        return {name: x}
    return {
        f"{prefix}.experts.{index}.{part}.weight": rows
        for index, expert in enumerate(x)
        for part, rows in zip(parts, expert.tensor_split(len(parts)), strict=True)
    }


def _tie(stored: dict[str, Tensor], files: MappedFiles) -> bool:
    """Leaves one copy of the tied matrix, under the embedding's name, unless two copies differ."""
    if HEAD in stored and EMBEDDING in stored:
        if not torch.equal(stored[HEAD], stored[EMBEDDING]):
            return False
        files.release(stored[HEAD])
    if HEAD in stored:
        stored.setdefault(EMBEDDING, stored.pop(HEAD))
    return True


def _check(stored: dict[str, Tensor], shapes: dict[str, torch.Size]) -> None:
    missing = [name for name in shapes if name not in stored]
    if missing == [HEAD]:
        raise StartupError(
            f"the checkpoint has no {HEAD}, and tie_word_embeddings is false: if the model is "
            "tied, set that with --json-model-override-args"
        )
    check_names(missing, [name for name in stored if name not in shapes])
    for name, shape in shapes.items():
        if stored[name].shape != shape:
            raise StartupError(
                f"{name} is {list(stored[name].shape)} in the checkpoint, "
                f"but its config calls for {list(shape)}"
            )
        if stored[name].dtype not in _PLAIN_DTYPES:
            raise StartupError(
                f"{name} is stored as {stored[name].dtype}: use an unquantised checkpoint"
            )


def _randomize(generator: torch.Generator, name: str, weight: Tensor) -> None:
    """Every matrix keeps the variance of its input, so logits have a deviation near 1.

    Zeros would flatter a benchmark: a GPU draws less power on them, and so runs faster.
    """
    if weight.ndim > 1:
        weight.normal_(0, math.prod(weight.shape[1:]) ** -0.5, generator=generator)
    else:
        weight.normal_(0 if name.endswith("bias") else 1, 0.05, generator=generator)
