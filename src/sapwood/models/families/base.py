"""What the families have in common. Fields and their defaults are those of config.json."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from sapwood.protocol.errors import StartupError

Count = Annotated[int, Meta(gt=0)]
LayerType = Literal["full_attention", "sliding_attention"]


class Extras(NamedTuple):
    """The optional weights that a family's layers have."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # on each query and key, before it is rotated


class Family(Struct, kw_only=True):
    model_type: str
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None  # None: as many as query heads
    head_dim: Count | None = None  # None: the query heads divide the hidden size between them
    max_position_embeddings: Count = 2048
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = 2

    def extras(self) -> Extras:
        return Extras()

    def windows(self) -> list[int | None]:
        """For each layer, the positions that a token sees, its own included. None is all."""
        return [None] * self.num_hidden_layers

    def windows_by_type(self, layer_types: list[LayerType], window: int | None) -> list[int | None]:
        if len(layer_types) != self.num_hidden_layers:
            raise StartupError(
                f"the model's layer_types has {len(layer_types)} entries, "
                f"but its num_hidden_layers is {self.num_hidden_layers}"
            )
        if window is None and "sliding_attention" in layer_types:
            raise StartupError(
                "the model's layer_types has sliding_attention, but its sliding_window is off"
            )
        return [window if kind == "sliding_attention" else None for kind in layer_types]
