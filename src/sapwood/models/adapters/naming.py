"""Which of the model's matrices a module of an adapter stands for."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.models.adapters.config import CONFIG, AdapterConfig
from sapwood.models.adapters.layout import Layout, is_table
from sapwood.models.config import ModelConfig
from sapwood.models.loader import arrange
from sapwood.protocol.errors import StartupError

_TOWER_HEAD = "tower.vit.head."  # SigLIP pools with it, and no vision family uses the result

_FOREIGN = (
    "on transformers' code that is only a plain linear layer with a row for each token, so merge "
    "this adapter into its model"
)

# The decoder's modules in one of an adapter's matrices, each with the indices of its rows.
Member = dict[str, Tensor]


class Target(NamedTuple):
    name: str  # by which the adapter's config gives its rank and scale
    members: list[Member]  # several for a layer's experts; none if it cannot reach the logits
    outputs: int  # of one member
    inputs: int


def find_target(
    key: str, module: str, shape: tuple[int, int], config: AdapterConfig, layout: Layout
) -> Target:
    """`shape` is the [outputs, inputs] that its tensors claim. Raises StartupError for `key`."""
    model = layout.config
    if model.design.mixture and module.removesuffix(".base_layer").endswith(".experts"):
        if config.peft_version.startswith("0.18."):  # the first that states its version
            raise StartupError(
                f"{key} was saved by PEFT {config.peft_version:.20}, which stacks experts with "
                "inputs and outputs swapped: merge the adapter into its model with that version"
            )
        name, members = _stacked_experts(module, shape, model)
        setting = None if config.has_parameter(name) else "target_parameters"
    else:
        name, members = module, [split(module, shape[0], model)]
        if config.has_parameter(f"{module}.weight"):
            if not module.endswith(".gate"):
                raise StartupError(
                    f"{key} comes from target_parameters, which may name only routers and experts: "
                    "train it through target_modules, or merge the adapter into its model"
                )
            name, setting = f"{module}.weight", None
        else:
            setting = config.leaves_out(module)
    modules = [each for member in members for each in member]
    if model.vision and modules and modules[0].startswith(_TOWER_HEAD):
        return Target(name, [], *shape)
    if not modules or not all(each in layout.shapes for each in modules):
        why = _FOREIGN if model.family.is_foreign else "was it made for another model?"
        raise StartupError(f"{key} is for no matrix that an adapter can change: {why}")
    if not layout.targets.issuperset(modules) and not layout.tower.issuperset(modules):
        raise StartupError(
            f"{key} is for a matrix that has no slots: start with --lora-target-modules all"
        )
    if setting:
        raise StartupError(
            f"{key} is for a matrix that the adapter's {setting} leaves out, so PEFT would drop "
            f"it: remove the tensor, or correct {CONFIG}"
        )
    rows, columns = sum(layout.shapes[x][0] for x in members[0]), layout.shapes[modules[0]][1]
    return Target(name, members, *((columns, rows) if is_table(modules[0]) else (rows, columns)))


def split(module: str, num_rows: int, config: ModelConfig) -> Member:
    """The indices go through the renaming and cutting that the checkpoint's own matrix did."""
    indices = {f"{module}.weight": torch.arange(num_rows)}
    if config.vision:
        from sapwood.models.vision.family import renamed

        indices = renamed(indices, config.vision.renames)
    if not config.family.is_foreign:
        indices = arrange(indices, replace(config, vision=None))
    return {name.removesuffix(".weight"): rows for name, rows in indices.items()}


def _stacked_experts(
    module: str, shape: tuple[int, int], config: ModelConfig
) -> tuple[str, list[Member]]:
    """PEFT wraps the module once for each tensor of it, and its keys name neither.

    `gate_up_proj` is the inner of two. One alone is known by its shape.
    """
    mixture, experts = config.design.mixture, module.removesuffix(".base_layer")
    assert mixture is not None
    is_gate_up = module != experts or shape == (2 * mixture.width, config.hidden_size)
    name = f"{experts}.{'gate_up_proj' if is_gate_up else 'down_proj'}"
    indices = torch.arange(shape[0]).expand(mixture.num_experts, -1)[..., None]
    parts = [
        (x.removesuffix(".weight"), rows[:, 0])
        for x, rows in arrange({name: indices}, config).items()
    ]
    count = len(parts) // mixture.num_experts
    return name, [dict(parts[first : first + count]) for first in range(0, len(parts), count)]
