"""Fills a decoder's weights, from a checkpoint that matches it exactly or with random values."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn
from torch import Tensor

from sapwood.kernels.interface import Ops
from sapwood.models.config import ModelConfig
from sapwood.models.decoder import EMBEDDING, HEAD, Decoder
from sapwood.models.tensors import open_tensors
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings

logger = logging.getLogger(__name__)

# Older checkpoints store these, though they follow from the config.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def load_model(
    config: ModelConfig, settings: Settings, ops: Ops, device: torch.device, dtype: torch.dtype
) -> Decoder:
    if settings.load_format == "dummy":
        model = _allocate(config, ops, device, dtype)
        _randomize(model.weights, device)
        return model

    stored = {name: x for name, x in open_tensors(settings).items() if not name.endswith(_DERIVED)}
    if config.tied_embeddings and not _tie(stored):
        logger.warning(
            "tie_word_embeddings is set, but %s differs from the embeddings: using both", HEAD
        )
        config = replace(config, tied_embeddings=False)
    model = _allocate(config, ops, device, dtype)
    _check(stored, model.weights)
    for name, weight in _with_progress(model.weights, "Loading weights"):
        weight.copy_(stored.pop(name))  # a file is unmapped once its last tensor is dropped
    return model


def _allocate(config: ModelConfig, ops: Ops, device: torch.device, dtype: torch.dtype) -> Decoder:
    try:
        return Decoder(config, ops, device, dtype)
    except RuntimeError as error:
        # The CPU's allocator has no error class of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise StartupError(
            f"the weights need {config.num_parameters * dtype.itemsize / 2**30:.1f} GiB, "
            f"more than {device} has free: free some memory, or choose a smaller model"
        ) from error


def _tie(stored: dict[str, Tensor]) -> bool:
    """Leaves one copy of the tied matrix, under the embedding's name, unless two copies differ."""
    if HEAD in stored:
        if EMBEDDING in stored and not torch.equal(stored[HEAD], stored[EMBEDDING]):
            return False
        stored.setdefault(EMBEDDING, stored.pop(HEAD))
    return True


def _check(stored: dict[str, Tensor], weights: dict[str, Tensor]) -> None:
    missing = [name for name in weights if name not in stored]
    if missing == [HEAD]:
        raise StartupError(
            f"the checkpoint has no {HEAD}, and tie_word_embeddings is false: if the model is "
            "tied, set that with --json-model-override-args"
        )
    if missing:
        raise StartupError(f"the checkpoint lacks {_some(missing)}, which its config calls for")
    if unused := [name for name in stored if name not in weights]:
        raise StartupError(f"the checkpoint holds {_some(unused)}, which its config has no use for")
    for name, weight in weights.items():
        if stored[name].shape != weight.shape:
            raise StartupError(
                f"{name} is {list(stored[name].shape)} in the checkpoint, "
                f"but its config calls for {list(weight.shape)}"
            )
        if stored[name].dtype not in _PLAIN_DTYPES:
            raise StartupError(
                f"{name} is stored as {stored[name].dtype}: use an unquantised checkpoint"
            )


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more tensors"


def _randomize(weights: dict[str, Tensor], device: torch.device) -> None:
    """Every matrix keeps the variance of its input, so logits have a deviation near 1.

    Zeros would flatter a benchmark: a GPU draws less power on them, and so runs faster.
    """
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in _with_progress(weights, "Making random weights"):
        if weight.ndim == 2:
            weight.normal_(0, weight.shape[1] ** -0.5, generator=generator)
        else:
            weight.normal_(0 if name.endswith(".bias") else 1, 0.05, generator=generator)


def _with_progress(weights: dict[str, Tensor], label: str) -> Iterator[tuple[str, Tensor]]:
    console = Console(stderr=True)
    columns = label, BarColumn(), DownloadColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(label, total=sum(x.nbytes for x in weights.values()))
        for name, weight in weights.items():
            yield name, weight
            progress.advance(task, weight.nbytes)
