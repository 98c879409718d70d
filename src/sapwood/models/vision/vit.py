"""The configs of CLIP's, SigLIP's and Qwen's vision transformers, with their defaults."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from sapwood.models.config_files import Count, convert
from sapwood.models.vision.pixels import Positive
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


class _MropeConfig(Struct):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Positive = 10_000.0


class GridVit(Struct, kw_only=True):
    """Qwen's, which take an image of any shape. The defaults are Qwen2.5-VL's."""

    depth: Count = 32
    hidden_size: Count = 3584
    intermediate_size: Count = 3420
    hidden_act: Activation = "silu"
    num_heads: Count = 16
    patch_size: Count = 14
    temporal_patch_size: Count = 2  # the frames in a patch
    spatial_merge_size: Count = 2  # a token joins a square of patches with this side
    rope_parameters: _MropeConfig | None = None

    def __post_init__(self) -> None:
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("the tower's `hidden_size` must be a multiple of 4 x `num_heads`")

    @property
    def token_pixels(self) -> int:
        """The side of the square that one token stands for."""
        return self.patch_size * self.spatial_merge_size

    @property
    def rope_theta(self) -> float:
        return (self.rope_parameters or _MropeConfig()).rope_theta


class WindowedVit(GridVit, kw_only=True):
    window_size: Count = 112  # in pixels
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    tokens_per_second: Positive = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window_size < self.token_pixels:
            raise ValueError("the tower's `window_size` is smaller than one token")


class DeepstackVit(GridVit, kw_only=True):
    depth: Count = 27
    hidden_size: Count = 1152
    intermediate_size: Count = 4304
    hidden_act: Activation = "gelu_pytorch_tanh"
    patch_size: Count = 16
    num_position_embeddings: Count = 2304  # a square
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)  # layers whose outputs are features too

    def __post_init__(self) -> None:
        super().__post_init__()
        layers = self.deepstack_visual_indexes
        if len(set(layers).intersection(range(self.depth))) < len(layers):
            raise ValueError("the tower's `deepstack_visual_indexes` must each name another layer")


class PooledGrid(Struct, kw_only=True):
    """What Gemma 4's have in common."""

    patch_size: Count = 16
    pooling_kernel_size: Count = 3  # a token stands for a square of patches with this side
    rms_norm_eps: float = 1e-6

    @property
    def token_pixels(self) -> int:
        return self.patch_size * self.pooling_kernel_size


class _AxialRopeConfig(Struct, forbid_unknown_fields=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Positive = 100.0


class Gemma4Vit(PooledGrid, kw_only=True):
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: Activation = "gelu_pytorch_tanh"
    rope_parameters: _AxialRopeConfig | None = None
    position_embedding_size: Count = 10240
    use_clipped_linears: bool = False
    standardize: bool = False

    def __post_init__(self) -> None:
        if self.num_key_value_heads != self.num_attention_heads:
            raise ValueError("the tower's `num_key_value_heads` must equal `num_attention_heads`")
        if self.head_dim % 4:
            raise ValueError("the tower's `head_dim` must be a multiple of 4")

    @property
    def max_side(self) -> int:
        """In tokens: as far as its table of positions goes."""
        return self.position_embedding_size // self.pooling_kernel_size

    @property
    def rope_theta(self) -> float:
        return (self.rope_parameters or _AxialRopeConfig()).rope_theta


class PatchEmbedding(PooledGrid, kw_only=True):
    """What Gemma 4's unified models have in place of a transformer."""

    mm_embed_dim: Count = 3840
    mm_posemb_size: Count = 1120

    @property
    def max_side(self) -> int:
        return self.mm_posemb_size


def read_vit(raw: dict[str, Any], default_type: str) -> Vit:
    name = str(raw.get("model_type") or default_type)
    schema = {"clip": ClipVit, "siglip": Vit}.get(name.removesuffix("_vision_model"))
    if schema is None:
        raise StartupError(f"the vision tower {name} is not supported; Sapwood has CLIP and SigLIP")
    return convert(raw, schema)
