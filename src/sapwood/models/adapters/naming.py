"""Which of the model's matrices a module of an adapter stands for."""

import re
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.models.adapters.config import CONFIG, AdapterConfig
from sapwood.models.adapters.layout import Layout, is_table
from sapwood.models.config import ModelConfig
from sapwood.models.loader import arrange
from sapwood.protocol.errors import StartupError

_LAYER = re.compile(r".*\.layers\.\d+\.")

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
    if modules and _is_never_run(modules[0], layout):
        return Target(name, [], *shape)
    if not modules or not all(each in layout.shapes for each in modules):
        raise StartupError(f"{key} is for no matrix of this model that an adapter can change")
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


def _is_never_run(module: str, layout: Layout) -> bool:
    """A tower's layers beyond the one whose features are taken, and its head."""
    vision, layer = layout.config.vision, _LAYER.match(module)
    if vision is None or not vision.is_spare(module):
        return False
    return layer is None or not any(each.startswith(layer[0]) for each in layout.tower)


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
