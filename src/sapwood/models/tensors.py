"""Opens a checkpoint's weight files. Tensors are mapped from disk, and read only when used."""

import glob
import pickle
import zipfile
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from sapwood.models.checkpoint import fetch_pinned, first_line, read_json
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings


def open_tensors(settings: Settings) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in _find_files(settings):
        shard = _open_file(path)
        if repeated := shard.keys() & tensors.keys():
            raise StartupError(f"{min(repeated)} is in {path} and in another shard too")
        tensors |= shard
    return tensors


def open_module(settings: Settings, module: str) -> dict[str, Tensor]:
    """Those in a subfolder of sentence-transformers', each named after it."""
    names = ["model.safetensors", *["pytorch_model.bin"] * (settings.load_format == "pt")]
    for name in (f"{module}/{each}" for each in names):
        if (file := _fetch_files(settings, name) / name).is_file():
            return {f"{module}.{key}": x for key, x in _open_file(file).items()}
    raise StartupError(
        f"{settings.model_path} lacks {module}/{names[0]}, which its modules.json calls for: "
        "--load-format pt also reads pytorch_model.bin"
    )


def check_names(missing: list[str], unused: list[str]) -> None:
    def some(names: list[str]) -> str:
        return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more tensors"

    if packed := [name for name in unused if name.endswith(".qweight")]:
        raise StartupError(
            f"the checkpoint holds {some(packed)}, of GPTQ or AWQ, but its config.json has no "
            "quantization_config that says so: copy quantize_config.json or quant_config.json "
            "into it under that key, and add the quant_method"
        )
    if missing:
        raise StartupError(f"the checkpoint lacks {some(missing)}, which its config calls for")
    if unused:
        raise StartupError(f"the checkpoint holds {some(unused)}, which its config has no use for")


def _find_files(settings: Settings) -> list[Path]:
    """Downloads one set of weights, and none of the other formats that a repository may hold."""
    whole = "pytorch_model.bin" if settings.load_format == "pt" else "model.safetensors"
    index = f"{whole}.index.json"

    folder = _fetch_files(settings, whole, index)
    if (folder / whole).is_file():
        return [folder / whole]
    if not (folder / index).is_file():
        raise StartupError(
            f"{settings.model_path} has neither {whole} nor {index}: load_format can be "
            "safetensors, or pt for pytorch_model.bin. At the start that is --load-format, which "
            "can also be dummy, for random weights"
        )
    shards = _shard_names(folder / index)
    folder = _fetch_files(settings, *shards)
    for shard in shards:
        if not (folder / shard).is_file():
            raise StartupError(f"{settings.model_path} lacks {shard}, which {index} lists")
    return [folder / shard for shard in shards]


def _fetch_files(settings: Settings, *names: str) -> Path:
    return fetch_pinned(settings, [glob.escape(name) for name in names])


def _open_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        # Only the zip container, PyTorch's default since 1.6, can be mapped.
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise StartupError(
            f"{path} is damaged, or holds objects that could run code: use safetensors"
        ) from error
    except Exception as error:  # a damaged file can fail anywhere in either reader
        raise StartupError(f"cannot read {path} ({first_line(error)}): fetch it again") from error
    if not isinstance(tensors, dict) or not all(isinstance(x, Tensor) for x in tensors.values()):
        raise StartupError(f"{path} must hold tensors by name, and nothing else")
    return tensors


def _shard_names(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in files.values()
    ):
        raise StartupError(f"the weight_map in {index} must map tensors to files in its folder")
    return sorted(set(files.values()))
