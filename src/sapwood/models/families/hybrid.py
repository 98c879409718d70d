"""What the families with recurrent layers have in common."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from sapwood.models.families.base import Family
from sapwood.models.layer_spec import AttentionSpec, LayerSpec, RecurrentSpec
from sapwood.protocol.errors import StartupError

Taps = Annotated[int, Meta(ge=2, le=16)]  # the most that the CPU's and the GPU's kernels take


def with_mixers(
    layers: list[LayerSpec], kinds: Sequence[str], **mixers: AttentionSpec | RecurrentSpec | None
) -> list[LayerSpec]:
    """Those of the keywords' kinds have that mixer in place of their own."""
    if len(kinds) != len(layers):
        raise StartupError(
            f"the model's config gives the types of {len(kinds)} layers, "
            f"but its num_hidden_layers is {len(layers)}"
        )
    pairs = zip(layers, kinds, strict=True)
    return [layer._replace(mixer=mixers.get(kind, layer.mixer)) for layer, kind in pairs]


def check_multiple(family: Family, key: str, of: str) -> None:
    if (count := getattr(family, key)) % (unit := getattr(family, of)):
        raise StartupError(f"the model's {key} ({count}) is not a multiple of its {of} ({unit})")
