"""A LoRA adapter in a GGUF file, as PEFT would name and shape its tensors."""

from torch import Tensor

from sapwood.models.config_files import first_line
from sapwood.models.gguf.header import GgufHeader
from sapwood.models.gguf.metadata import GgufMetadata
from sapwood.models.gguf.tensors import TensorRestorer
from sapwood.protocol.errors import StartupError

_DOWN, _UP = ".lora_a", ".lora_b"  # after the name of the model's tensor


def adapter_tensors(adapter: GgufHeader, model: GgufHeader) -> dict[str, Tensor]:
    """The converter has moved an update's rows as it did those of the model's own matrix."""
    own, needed = (each.metadata.get("general.architecture") for each in (adapter, model))
    if own != needed:
        raise StartupError(f"the adapter is for the architecture {own!s:.40}, and not for {needed}")
    names = [name.removesuffix(_DOWN) for name in adapter.tensors if name.endswith(_DOWN)]
    if odd := adapter.tensors.keys() ^ {name + half for name in names for half in (_DOWN, _UP)}:
        raise StartupError(f"{min(odd)} is not one of a whole pair of a LoRA's matrices")
    restorer = TensorRestorer(GgufHeader(model.metadata, model.tensors | adapter.tensors))
    tensors = {}
    for name in names:
        try:
            halves = restorer.read_whole(name + _DOWN), restorer.read_whole(name + _UP)
            downs, ups = (x if "_exps." in name else x[None] for x in halves)
            if "_exps." in name and len(downs) != GgufMetadata(model).get("expert_count", 0):
                raise ValueError("the number of experts differs")
            for expert, (down, up) in enumerate(zip(downs, ups, strict=True)):
                for placed, rows in restorer.place(name, up, expert).items():
                    assert isinstance(rows, Tensor)
                    module = placed.removesuffix(".weight")
                    tensors[f"{module}.lora_A"] = down.mT if name == "token_embd.weight" else down
                    tensors[f"{module}.lora_B"] = rows
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise StartupError(
                f"the adapter's {name} does not fit the model ({first_line(error):.80}): was it "
                "made for another?"
            ) from error
    return tensors
