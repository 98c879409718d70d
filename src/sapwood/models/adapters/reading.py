"""Reads a PEFT folder's tensors. Each of them is either used, or refused by its name."""

import hashlib
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sapwood.kernels.interface import Quantized
from sapwood.kernels.reference.rounding import dequantize
from sapwood.models.adapters.config import CONFIG, WEIGHTS, AdapterConfig
from sapwood.models.adapters.layout import Layout
from sapwood.models.checkpoint import first_line
from sapwood.models.config import ModelConfig
from sapwood.models.linear import Linear
from sapwood.models.loader import arrange
from sapwood.models.quantized.encoded import by_rows
from sapwood.models.quantized.scheme import FP8
from sapwood.models.weights import Weights
from sapwood.protocol.errors import StartupError

_PREFIX = "base_model.model."
_KEY = re.compile(
    r"(?P<module>.+)\.(lora_(embedding_)?(?P<half>[AB])(\.weight)?|base_layer\.weight)"
)
_VOCABULARY_MODULES = ("model.embed_tokens", "lm_head")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ROUNDING, _FP8_ROUNDING = 2**-8, 2**-4  # relative: bfloat16's, and E4M3's
_LEAST_STEP = 1e-7  # more than lies between float16's smallest numbers
_ROWS_AT_ONCE = 1024


class Update(NamedTuple):
    """Adds up @ down to a module's whole matrix."""

    down: Tensor  # [rank, inputs]; for an embedding [rank, vocab]
    up: Tensor  # [outputs, rank], with the scale multiplied in


class Contents(NamedTuple):
    updates: dict[str, Update]  # by module, as the decoder names it
    # By module: (its key, the tensor). PEFT saves an embedding or a head beside its update.
    base_copies: dict[str, tuple[str, Tensor]]


def digest_of(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in CONFIG, WEIGHTS:
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def read_adapter(folder: Path, layout: Layout, dtype: torch.dtype) -> Contents:
    """The updates are copies. Raises StartupError."""
    config, contents = AdapterConfig.read(folder), Contents({}, {})
    halves: dict[str, dict[str, tuple[str, Tensor]]] = defaultdict(dict)
    for key, x in _open(folder).items():
        match = _KEY.fullmatch(key.removeprefix(_PREFIX))
        if match is None or x.ndim != 2 or x.dtype not in _DTYPES or not x.numel():
            raise StartupError(f"{key} is not one of a LoRA's two matrices, and cannot be used")
        if match["half"] in halves.get(match["module"], ()):
            raise StartupError(f"{key} is a second update of {match['module']}")
        if match["half"]:
            halves[match["module"]][match["half"]] = key, x
        elif (module := _first_module(match["module"], layout.config)) in _VOCABULARY_MODULES:
            contents.base_copies[module] = key, x
        else:
            raise StartupError(f"{key} would replace one of the model's own matrices")
    if not halves:
        raise StartupError(f"{folder / WEIGHTS} holds no LoRA matrices")
    for name, pair in halves.items():
        if len(pair) < 2:
            raise StartupError(f"{pair.popitem()[1][0]} comes without the other matrix of its pair")
        (down_key, down), (up_key, up) = pair["A"], pair["B"]
        rank, rows = config.rank_of(name), _split(name, len(up), layout.config)
        outputs, inputs = _whole_shape(down_key, list(rows), layout)
        if setting := config.leaves_out(name):
            raise StartupError(
                f"{down_key} is for a matrix that the adapter's {setting} leaves out, so PEFT "
                f"would drop it: remove the tensor, or correct {CONFIG}"
            )
        _check_shape(down_key, down, rank, inputs)
        _check_shape(up_key, up, outputs, rank)
        if rank > layout.max_rank:
            raise StartupError(
                f"{down_key} has rank {rank}, but the slots hold at most {layout.max_rank}: "
                "raise --max-lora-rank"
            )
        if twice := rows.keys() & contents.updates.keys():
            raise StartupError(f"{down_key} is a second update of {min(twice)}")
        down = _narrowed(down_key, down, 1, dtype)
        up = _narrowed(up_key, up, config.scale_of(name), dtype)
        contents.updates.update({module: Update(down, up[own]) for module, own in rows.items()})
    return contents


def check_base_copies(copies: dict[str, tuple[str, Tensor]], weights: Weights) -> None:
    """PEFT would load them over the model's own, so they must equal the rows that are held."""
    for module, (key, copy) in copies.items():
        if weights.are_released:
            raise StartupError(f"{key} must be compared with the model's own: resume its weights")
        name = f"{module}.weight"
        for holder, part in weights.holders.get(weights.aliases.get(name, name), ()):
            assert isinstance(holder, Linear)
            _check_shape(key, copy, *part.shape)
            held, rows = holder.ops.unpack(holder.matrix), part.take(copy)
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                if not _agree(rows, held, slice(start, start + _ROWS_AT_ONCE)):
                    raise StartupError(
                        f"{key} differs from the model's own, which no adapter can replace"
                    )


def _agree(copy: Tensor, held: Tensor | Quantized, rows: slice) -> bool:
    """Whether only rounding parts them. It goes by whole rows, since GPTQ moves errors in one."""
    step: Tensor | float = _LEAST_STEP
    rounding = _ROUNDING
    if isinstance(held, Tensor):
        own = held[rows].float()
    else:
        own = dequantize(by_rows(lambda x: x[rows], held), torch.float32)
        step += held.scales[rows].float().abs().amax(1)
        rounding += _FP8_ROUNDING if held.values.dtype is FP8 else 0
    distances = (copy[rows].to(own) - own).norm(dim=1)
    return bool((distances <= rounding * own.norm(dim=1) + step * own.shape[1] ** 0.5).all())


def _open(folder: Path) -> dict[str, Tensor]:
    if not (folder / WEIGHTS).is_file():
        raise StartupError(f"{folder} has no {WEIGHTS}: save the adapter as safetensors")
    try:
        with safe_open(folder / WEIGHTS, framework="pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {folder / WEIGHTS}: {first_line(error)}") from error


def _split(name: str, num_rows: int, config: ModelConfig) -> dict[str, Tensor]:
    """A checkpoint's module -> the decoder's modules in it, each with its rows' indices.

    The indices go through the renaming and cutting that the checkpoint's own matrix did.
    """
    indices = {f"{name}.weight": torch.arange(num_rows)}
    if config.vision:
        from sapwood.models.vision.family import renamed

        indices = renamed(indices, config.vision.renames)
    arranged = arrange(indices, replace(config, vision=None))
    return {module.removesuffix(".weight"): rows for module, rows in arranged.items()}


def _first_module(name: str, config: ModelConfig) -> str | None:
    return next(iter(_split(name, 1, config)), None)


def _whole_shape(key: str, modules: list[str], layout: Layout) -> tuple[int, int]:
    """The [outputs, inputs] of those modules, fused."""
    if not modules or not all(module in layout.shapes for module in modules):
        raise StartupError(
            f"{key} is for no matrix of this model that an adapter can change: that is any of the "
            "language model's but routers, routed experts and kv_b_proj"
        )
    if not layout.targets.issuperset(modules):
        raise StartupError(f"{key} is for a matrix that --lora-target-modules leaves out")
    outputs, inputs = sum(layout.shapes[each][0] for each in modules), layout.shapes[modules[0]][1]
    # An embedding is stored as [vocab, hidden], and its input is the token.
    return (inputs, outputs) if modules == ["model.embed_tokens"] else (outputs, inputs)


def _check_shape(key: str, x: Tensor, *shape: int) -> None:
    if x.shape != shape:
        raise StartupError(
            f"{key} is {list(x.shape)}, but this model and the adapter's config call for "
            f"{list(shape)}: was it made for another model?"
        )


def _narrowed(key: str, x: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """One value that is not finite could spoil every request of a step."""
    x = (x.float() * scale).to(dtype)
    if not x.isfinite().all():
        raise StartupError(f"{key} holds values that are not finite in {dtype}")
    return x
