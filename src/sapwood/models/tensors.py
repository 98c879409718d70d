"""Opens a checkpoint's weight files. Tensors are mapped from disk, and read only when used."""

import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from sapwood.models.config_files import first_line
from sapwood.protocol.errors import StartupError


def open_tensors(paths: list[Path], wanted: Callable[[str], object] = bool) -> dict[str, Tensor]:
    """Those whose names are `wanted`."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        shard = _open_file(path, wanted)
        if repeated := shard.keys() & tensors.keys():
            raise StartupError(f"{min(repeated)} is in {path} and in another shard too")
        tensors |= shard
    return tensors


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


def _open_file(path: Path, wanted: Callable[[str], object]) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as file:
                return {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
        # Only the zip container, PyTorch's default since 1.6, can be mapped.
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        fault = "holds objects that could run code"
        if not zipfile.is_zipfile(path):
            fault += ", or has the format from before PyTorch 1.6, which 2.16 no longer reads"
        raise StartupError(f"{path} is damaged, or {fault}: use safetensors") from error
    except Exception as error:  # a damaged file can fail anywhere in either reader
        raise StartupError(f"cannot read {path} ({first_line(error)}): fetch it again") from error
    if not isinstance(tensors, dict) or not all(isinstance(x, Tensor) for x in tensors.values()):
        raise StartupError(f"{path} must hold tensors by name, and nothing else")
    return {name: x for name, x in tensors.items() if wanted(name)}
