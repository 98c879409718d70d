"""Reads an adapter's tensors. Each of them is either used, or refused by its name."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sapwood.models.adapters.config import CONFIG, WEIGHTS, AdapterConfig
from sapwood.models.adapters.layout import AdapterLayout
from sapwood.models.adapters.naming import find_target, split
from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import first_line
from sapwood.models.gguf.adapters import adapter_tensors
from sapwood.models.gguf.header import read_header
from sapwood.models.linear import Update
from sapwood.models.quantized.config import HEAD_MODULE
from sapwood.protocol.errors import StartupError

_PREFIX = "base_model.model."
_KEY = re.compile(
    r"(?P<module>.+)\.(lora_(embedding_)?(?P<half>[AB])(\.weight)?|base_layer\.(?P<own>weight|bias))"
)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Keyed = tuple[str, Tensor]


class Contents(NamedTuple):
    """Both go by the decoder's names."""

    updates: dict[str, Update]  # by module
    base_copies: dict[str, Keyed]  # by tensor: PEFT saves an embedding or a head beside its update


def digest_of(source: Path) -> str:
    digest = hashlib.sha256()
    for path in [source] if source.is_file() else [source / CONFIG, source / WEIGHTS]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def read_adapter(
    source: Path, model: Checkpoint, layout: AdapterLayout, dtype: torch.dtype
) -> Contents:
    """The updates are copies. Raises StartupError."""
    config, contents = AdapterConfig.read(source), Contents({}, {})
    is_gguf = source.is_file()
    halves: dict[str, dict[str, Keyed]] = defaultdict(dict)
    copied = layout.vocabulary | {HEAD_MODULE}  # which an embedder's adapter may have too
    for key, x in (_open_gguf(source, model) if is_gguf else _open(source)).items():
        if ".patch_embed" in key and x.ndim > 2:  # a convolution, which is held as a matrix
            x = x.flatten(1)
        match = _KEY.fullmatch(key.removeprefix(_PREFIX))
        ndim = 1 if match and match["own"] == "bias" else 2
        if match is None or x.ndim != ndim or x.dtype not in _DTYPES or not x.numel():
            raise StartupError(f"{key} is not one of a LoRA's two matrices, and cannot be used")
        if match["half"] in halves.get(match["module"], ()):
            raise StartupError(f"{key} is a second update of {match['module']}")
        if match["half"]:
            halves[match["module"]][match["half"]] = key, x
        elif (module := next(iter(split(match["module"], 1, layout.config)), "")) in copied:
            contents.base_copies[f"{module}.{match['own']}"] = key, x
        else:
            raise StartupError(f"{key} would replace one of the model's own matrices")
    if not halves:
        raise StartupError(f"{source if is_gguf else source / WEIGHTS} holds no LoRA matrices")
    for name, pair in halves.items():
        if len(pair) < 2:
            raise StartupError(f"{pair.popitem()[1][0]} comes without the other matrix of its pair")
        if is_gguf:  # which states each rank only by its shapes, and is unscaled without an alpha
            rank = len(pair["A"][1])
            config = replace(config, r=rank, lora_alpha=config.lora_alpha or rank)
        for module, update in _updates(name, pair, config, layout, dtype):
            if contents.updates.setdefault(module, update) is not update:
                raise StartupError(f"{pair['A'][0]} is a second update of {module}")
    return contents


def _updates(
    name: str,
    pair: dict[str, Keyed],
    config: AdapterConfig,
    layout: AdapterLayout,
    dtype: torch.dtype,
) -> Iterator[tuple[str, Update]]:
    (down_key, down), (up_key, up) = pair["A"], pair["B"]
    target = find_target(down_key, name, (len(up), down.shape[1]), config, layout)
    rank, count = config.rank_of(target.name), len(target.members)
    if not count:
        return
    check_shape(down_key, down, count * rank, target.inputs)
    check_shape(up_key, up, target.outputs, rank * count)
    if rank > layout.max_rank:
        raise StartupError(
            f"{down_key} has rank {rank}, but the slots hold at most {layout.max_rank}: "
            "raise --max-lora-rank"
        )
    downs = _narrowed(down_key, down, 1, dtype).unflatten(0, (count, rank))
    ups = _narrowed(up_key, up, config.scale_of(target.name), dtype).unflatten(1, (rank, count))
    ups = ups.movedim(2, 0).contiguous()
    for member, own_down, own_up in zip(target.members, downs, ups, strict=True):
        for module, rows in member.items():
            yield module, Update(own_down, own_up[rows])


def _open(folder: Path) -> dict[str, Tensor]:
    if not (folder / WEIGHTS).is_file():
        raise StartupError(f"{folder} has no {WEIGHTS}: save the adapter as safetensors")
    try:
        with safe_open(folder / WEIGHTS, framework="pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {folder / WEIGHTS}: {first_line(error)}") from error


def _open_gguf(file: Path, model: Checkpoint) -> dict[str, Tensor]:
    if not model.is_gguf:
        raise StartupError(
            "a GGUF adapter needs its model as a GGUF file: give the PEFT folder that it came from"
        )
    return adapter_tensors(read_header(file), model.gguf_header())


def check_shape(key: str, x: Tensor, *shape: int) -> None:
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
