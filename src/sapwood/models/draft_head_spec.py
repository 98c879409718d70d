"""What a draft head is, before any of its tensors is read."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import ModelConfig
from sapwood.models.layer_spec import AttentionSpec, LayerSpec

_LEAST_ROUNDED_WIDTH = 512  # a narrower head stays in a processor's cache


class Eagle3Options(NamedTuple):
    """The ways in which published heads differ. Each default is the paper's."""

    fuses_taps: bool = True  # if not, it reads the model's final states, as MTP does
    tap_norm: Literal["joint", "each"] | None = None  # before the taps are fused
    fusion_bias: bool = False
    norms_residual: bool = False  # whether the layer adds to its normed features
    norms_output: bool = False  # whether the next draft reads the state after the final norm


_OF_THE_PAPER = Eagle3Options()


@dataclass(frozen=True)
class DraftHeadSpec:
    kind: Literal["MTP", "EAGLE-3"]
    checkpoint: Checkpoint
    # Its layer follows the model's, which are empty here. So its tensors' names and its place in
    # the cache are those of one more layer.
    config: ModelConfig
    taps: tuple[int, ...]  # it reads the model's residual after so many layers; ascending
    tap_width: int  # the model's hidden size
    num_logits: int
    has_embedding: bool = False  # if not, it borrows the model's
    has_projection: bool = False  # to its logits, likewise
    eagle3: Eagle3Options = _OF_THE_PAPER

    @property
    def index(self) -> int:
        return self.config.num_layers - 1

    @property
    def attention(self) -> AttentionSpec:
        return self.config.attention_layers[self.index]

    @property
    def is_rounded(self) -> bool:
        """Whether its plain matrices are held in 8 bits.

        A draft is bound by reading them, and its errors never reach an answer.
        """
        return self.config.hidden_size >= _LEAST_ROUNDED_WIDTH


def with_one_more(target: ModelConfig, layer: LayerSpec) -> ModelConfig:
    """`DraftHeadSpec.config`, for a head whose settings are otherwise the model's."""
    layers = [*[LayerSpec(None)] * target.num_layers, layer]
    return replace(target, layers=layers, vision=None, tied_embeddings=False, cache_scales={})
