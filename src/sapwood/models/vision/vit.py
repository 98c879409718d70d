"""The configs of CLIP's and SigLIP's vision transformers, with their defaults."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from sapwood.models.config_files import convert
from sapwood.models.vision.family import Count
from sapwood.protocol.errors import StartupError

Activation = Literal["gelu", "gelu_pytorch_tanh", "gelu_new", "quick_gelu", "silu"]


class Vit(Struct, kw_only=True):
    """As SigLIP has it."""

    # CLIP also has a norm before its first layer, and no bias on its patches.
    has_class_token: ClassVar[bool] = False

    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Count = 16
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("the tower's `hidden_size` is not a multiple of its heads")
        if self.patch_size > self.image_size:
            raise ValueError("the tower's `patch_size` is over its `image_size`")

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size

    def depth(self, state: int) -> int:
        """How many layers make that hidden state. State 0 is their input, and -1 the last."""
        if not -self.num_hidden_layers - 1 <= state <= self.num_hidden_layers:
            raise StartupError(
                f"the model takes features from layer {state} of a vision tower that has "
                f"{self.num_hidden_layers}"
            )
        return state % (self.num_hidden_layers + 1)


class ClipVit(Vit, kw_only=True):
    has_class_token: ClassVar[bool] = True

    patch_size: Count = 32
    hidden_act: Activation = "quick_gelu"
    layer_norm_eps: float = 1e-5


def read_vit(raw: dict[str, Any], default_type: str) -> Vit:
    name = str(raw.get("model_type") or default_type)
    schema = {"clip": ClipVit, "siglip": Vit}.get(name.removesuffix("_vision_model"))
    if schema is None:
        raise StartupError(f"the vision tower {name} is not supported; Sapwood has CLIP and SigLIP")
    return convert(raw, schema)
