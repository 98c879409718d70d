"""What the families have in common. Fields and their defaults are those of config.json."""

import re
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from msgspec import Meta, Struct
from torch import Tensor

from sapwood.kernels.interface import Activation, Heads
from sapwood.models.config_files import Count, one_spelling
from sapwood.models.layer_spec import AttentionSpec, LayerSpec
from sapwood.models.roles import Role
from sapwood.models.rope import Rope, read_rope
from sapwood.models.spec import ArchitectureSpec, Latent, Mixture
from sapwood.protocol.errors import StartupError

Amount = Annotated[int, Meta(ge=0)]
Epsilon = Annotated[float, Meta(ge=0)]
LayerType = Literal["full_attention", "sliding_attention"]
Stored: TypeAlias = dict[str, Tensor]
Implemented: TypeAlias = dict[str, tuple[object, ...]]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}


class Family(Struct, kw_only=True):
    # The family's own names for some of the keys below.
    aliases: ClassVar[dict[str, str]] = {}
    aliases_win: ClassVar[bool] = False  # in a config that has both names
    nests: ClassVar[bool] = False  # whether its keys may be in `text_config`, beside a tower's
    # Keys that would change the logits, and the values of each that the decoder implements.
    implemented: ClassVar[Implemented] = {}
    # Patterns in the checkpoint's tensor names, and what the decoder calls them.
    renames: ClassVar[dict[str, str]] = {}
    unused: ClassVar[tuple[str, ...]] = ()  # how the names of tensors that are passed over start
    interleaves_gates: ClassVar[bool] = False  # row by row, in its experts' gate_up_proj
    rotates_part: ClassVar[bool] = False  # whether it takes a `partial_rotary_factor`
    # The dtype that it was trained in, where a float32 checkpoint would overflow in float16.
    trained_dtype: ClassVar[str | None] = None
    is_foreign: ClassVar[bool] = False  # whether transformers' code runs it, not the decoder
    is_encoder: ClassVar[bool] = False  # whether it is of BERT's kind, and never generates

    model_type: str
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None  # None: as many as query heads
    head_dim: Count | None = None  # None: the query heads divide the hidden size between them
    hidden_act: str = "silu"
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = 2
    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Count | None = None
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] = {}
    partial_rotary_factor: float | None = None
    is_causal: bool = True
    use_bidirectional_attention: bool | None = None

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """config.json, with this class's names for its keys."""
        if cls.nests and isinstance(text := raw.get("text_config"), dict):
            raw = one_spelling(text) | raw
        respelt = {ours: raw[own] for own, ours in cls.aliases.items() if own in raw}
        return raw | respelt if cls.aliases_win else respelt | raw

    def role(self, named: Role) -> Role:
        """What the model is for, given what the ending of its architecture's name says."""
        return named

    def unstack(self, stored: Stored) -> Stored:
        """Cuts stacks of matrices apart, before quantised ones are matched with their scales."""
        return stored

    def arrange(self, stored: Stored) -> Stored:
        """A checkpoint's tensors under Llama's names and in its shapes, as views."""
        used = {name: x for name, x in stored.items() if not name.startswith(self.unused)}
        return rename(used, self.renames)

    def num_mtp_layers(self) -> int:
        """Those that its config announces for drafting. A checkpoint may lack them."""
        return 0

    def idle_layers(self) -> frozenset[str]:
        """Those of a checkpoint that never run, so that an adapter's updates change nothing."""
        return frozenset()

    def spec(self) -> ArchitectureSpec:
        if self.hidden_act not in _ACTIVATIONS:
            raise StartupError(
                f"the model's hidden_act {self.hidden_act!r} is not supported: "
                "try --model-impl transformers"
            )
        return ArchitectureSpec(activation=_ACTIVATIONS[self.hidden_act])

    def layers(self) -> list[LayerSpec]:
        """By default each is attention and an MLP, as the methods below describe them."""
        heads, latent, (rope, local_rope) = self.heads(), self.latent(), self.ropes()
        mixers = (
            AttentionSpec(heads, scale, self.reach(window), local_rope or rope, latent)
            if window
            else AttentionSpec(heads, scale, None, rope, latent)
            for scale, window in zip(self.score_scales(), self.windows(), strict=True)
        )
        width, mixture = self.mlp_width(), self.mixture()
        return [
            LayerSpec(mixer, 0, mixture)
            if mixture and index in mixture.layers
            else LayerSpec(mixer, width)
            for index, mixer in enumerate(mixers)
        ]

    def mlp_width(self) -> int:
        return self.intermediate_size

    def mixture(self) -> Mixture | None:
        return None

    def latent(self) -> Latent | None:
        return None

    def heads(self) -> Heads:
        num_query = self.num_attention_heads
        num_kv = self.num_key_value_heads or num_query
        size = self.head_dim or self.hidden_size // num_query
        if num_query % num_kv:
            raise StartupError(
                f"the model's num_attention_heads ({num_query}) is not a multiple of "
                f"its num_key_value_heads ({num_kv})"
            )
        if size % 2 or size < 4:
            raise StartupError(f"the model's head_dim ({size}) must be even, and at least 4")
        return Heads(num_query, num_kv, size)

    def score_scales(self) -> list[float]:
        """For each layer, the factor on the products of queries and keys."""
        return [self.heads().size ** -0.5] * self.num_hidden_layers

    def ropes(self) -> tuple[Rope, Rope | None]:
        """The model's, and another if its layers with a window have their own."""
        return self.read_rope(self.rope_scaling, self.rope_theta), None

    def read_rope(
        self, scaling: dict[str, Any], theta: float | None, heads: Heads | None = None
    ) -> Rope:
        given = {"rope_theta": theta, "partial_rotary_factor": self.partial_rotary_factor} | scaling
        # Phi-3's convention, which transformers follows for every family.
        if self.original_max_position_embeddings:
            given["original_max_position_embeddings"] = self.original_max_position_embeddings
        size, _ = (heads or self.heads()).stored_sizes
        return read_rope(given, size, self.max_position_embeddings, partial=self.rotates_part)

    def windows(self) -> list[int | None]:
        """For each layer, the positions that a token sees, its own included. None is all."""
        return [None] * self.num_hidden_layers

    @property
    def causal(self) -> bool:
        return self.is_causal and not self.use_bidirectional_attention

    def reach(self, window: int) -> int:
        """What the config's window means to `Attend`. Both ways, it leaves out the token's own."""
        return window if self.causal else window + 1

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

    def count_parameters(self) -> tuple[int, int]:
        """Of the layers' matrices: those that every token uses, and the routed experts'."""
        hidden, gated = self.hidden_size, self.spec().gated
        always = routed = 0
        for layer in self.layers():
            common, own = layer.mixture.num_parameters(hidden, gated) if layer.mixture else (0, 0)
            always += layer.mixer.num_parameters(hidden) if layer.mixer else 0
            always += common + (2 + gated) * hidden * layer.mlp_width
            routed += own
        return always, routed


def rename(stored: Stored, renames: dict[str, str]) -> Stored:
    for pattern, name in renames.items():
        renamed = {re.sub(pattern, name, key): x for key, x in stored.items()}
        if len(renamed) < len(stored):
            raise StartupError(f"the checkpoint holds a tensor twice, once as {pattern}")
        stored = renamed
    return stored


def without_drafts(stored: Stored, num_layers: int, num_drafts: int) -> Stored:
    """The layers after the last one draft further tokens, and are no part of the model."""
    drafts = tuple(f"model.layers.{num_layers + index}." for index in range(num_drafts))
    return {name: x for name, x in stored.items() if not name.startswith(drafts)}


def split_rows(stored: Stored, fused: str, **rows: int) -> Stored:
    """Cuts each projection called `fused` into the keywords'. The last takes what is left."""
    starts = [sum(list(rows.values())[:index]) for index in range(1, len(rows))]
    result = {}
    for name, x in stored.items():
        if f".{fused}." in name and x.ndim:
            for part, view in zip(rows, x.tensor_split(starts), strict=True):
                result[name.replace(f".{fused}.", f".{part}.")] = view
        else:
            result[name] = x
    return result
