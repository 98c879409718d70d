"""Which of the model's matrices a module of an adapter stands for."""

from dataclasses import replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.models.adapters.config import CONFIG, AdapterConfig
from sapwood.models.adapters.layout import AdapterLayout
from sapwood.models.config import ModelConfig
from sapwood.models.linear import is_router
from sapwood.models.loader import arrange
from sapwood.protocol.errors import StartupError

_TOWER_HEAD = "tower.vit.head."  # SigLIP pools with it, and no vision family uses the result

# The decoder's modules in one of an adapter's matrices, each with the indices of its rows.
Member = dict[str, Tensor]


class AdapterTarget(NamedTuple):
    name: str  # by which the adapter's config gives its rank and scale
    members: list[Member]  # several for a layer's experts; none if it cannot reach the logits
    outputs: int  # of one member
    inputs: int


def find_target(
    key: str, module: str, shape: tuple[int, int], config: AdapterConfig, layout: AdapterLayout
) -> AdapterTarget:
    """`shape` is the [outputs, inputs] that its tensors claim. Raises StartupError for `key`."""
    model = layout.config
    if module.removesuffix(".base_layer").endswith(".experts"):
        if config.peft_version.startswith("0.18."):  # the first that states its version
            raise StartupError(
                f"{key} was saved by PEFT {config.peft_version:.20}, which stacks experts with "
                "inputs and outputs swapped: merge the adapter into its model with that version"
            )
        name, members = _stacked_experts(module, shape, config, layout)
        setting = None if config.has_parameter(name) else "target_parameters"
    else:
        name, members = module, [split(module, shape[0], model)]
        if config.has_parameter(f"{module}.weight"):
            if not is_router(module):
                raise StartupError(
                    f"{key} comes from target_parameters, which may name only routers and experts: "
                    "train it through target_modules, or merge the adapter into its model"
                )
            name, setting = f"{module}.weight", None
        else:
            setting = config.leaves_out(module)
    modules = [each for member in members for each in member]
    if members == [{}]:  # the family leaves out its matrix too, as one that never runs
        return AdapterTarget(name, [], *shape)
    if modules and (modules[0].startswith(_TOWER_HEAD) or modules[0] in model.family.idle_layers()):
        return AdapterTarget(name, [], *shape)
    if not modules or not all(each in layout.shapes for each in modules):
        raise StartupError(
            f"{key} is for no matrix that an adapter can change: was it made for another model?"
        )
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
    is_table = modules[0] in layout.tables
    return AdapterTarget(name, members, *((columns, rows) if is_table else (rows, columns)))


def split(module: str, num_rows: int, config: ModelConfig) -> Member:
    """The indices go through the renaming and cutting that the checkpoint's own matrix did."""
    indices = {f"{module}.weight": torch.arange(num_rows)}
    if config.vision:
        from sapwood.models.vision.family import renamed

        indices = renamed(indices, config.vision.renames)
    if config.family.is_foreign:
        indices = config.family.arrange(indices)
    else:
        indices = arrange(indices, replace(config, vision=None))
    return {name.removesuffix(".weight"): rows for name, rows in indices.items()}


def _stacked_experts(
    module: str, shape: tuple[int, int], config: AdapterConfig, layout: AdapterLayout
) -> tuple[str, list[Member]]:
    """PEFT wraps the module once for each tensor of it, and its keys name neither.

    That which comes before the activation is the inner of two. One alone is known by its shape.
    """
    experts, shapes = module.removesuffix(".base_layer"), layout.shapes
    own = next(iter(split(f"{experts}.0.down_proj", 1, layout.config))).removesuffix(".0.down_proj")
    num_experts = next(i for i in count() if f"{own}.{i}.down_proj" not in shapes)
    if not num_experts:
        return module, []
    hidden, width = shapes[f"{own}.0.down_proj"]
    parts = ["gate_proj", "up_proj"] if f"{own}.0.gate_proj" in shapes else ["up_proj"]
    name = "gate_up_proj" if len(parts) == 2 else "up_proj"
    # Without a gate, both may be square.
    is_down = shape == (hidden, width) and config.has_parameter(f"{experts}.down_proj")
    if module == experts and (is_down or shape != (len(parts) * width, hidden)):
        name, parts = "down_proj", ["down_proj"]
    every = torch.arange(shape[0])
    rows = dict(zip(parts, every.tensor_split(len(parts)), strict=True))
    if layout.config.family.interleaves_gates:
        rows = {part: every[index :: len(parts)] for index, part in enumerate(parts)}
    members = [{f"{own}.{i}.{part}": rows[part] for part in parts} for i in range(num_experts)]
    return f"{experts}.{name}", members
