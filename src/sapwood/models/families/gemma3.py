"""Gemma 3: Gemma 2 with norms on queries and keys, and a rope of their own for windowed layers."""

import logging
from typing import ClassVar

from sapwood.kernels.interface import Heads
from sapwood.models.config_files import Count
from sapwood.models.families.base import Implemented, Stored
from sapwood.models.families.gemma2 import Gemma2
from sapwood.models.layer_spec import AttentionSpec, LayerSpec
from sapwood.models.rope import Positive, Rope
from sapwood.models.spec import ArchitectureSpec
from sapwood.protocol.errors import StartupError

logger = logging.getLogger(__name__)

# How the names of other senses' tensors start. A vision family has renamed those that it uses.
_SIGHT = "vision_tower.", "multi_modal_projector.", "embed_vision.", "vision_embedder."
_HEARING = "audio_tower.", "embed_audio."


class Gemma3(Gemma2, kw_only=True):
    nests: ClassVar[bool] = True
    implemented: ClassVar[Implemented] = {"attn_logit_softcapping": (None,)}
    renames: ClassVar[dict[str, str]] = {
        r"^model\.language_model\.": "model.",
        r"^language_model\.": "",
    }

    model_type: str = "gemma3_text"
    vocab_size: Count = 262208
    max_position_embeddings: Count = 131072
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Count = 6
    rope_theta: float | None = 1_000_000.0
    rope_local_base_freq: float = 10_000.0
    bidirectional_spans: bool = False  # whether an image's tokens see each other both ways

    def arrange(self, stored: Stored) -> Stored:
        def without(stored: Stored, starts: tuple[str, ...]) -> Stored:
            return {
                k: x for k, x in stored.items() if not k.removeprefix("model.").startswith(starts)
            }

        if len(kept := without(stored, _SIGHT)) < len(stored):
            logger.warning("The vision tower is not loaded: this model will read only text")
        return super().arrange(without(kept, _HEARING))

    def layers(self) -> list[LayerSpec]:
        return [
            each._replace(mixer=each.mixer._replace(bidirectional_spans=self.bidirectional_spans))
            for each in super().layers()
            if isinstance(each.mixer, AttentionSpec)
        ]

    def spec(self) -> ArchitectureSpec:
        return super().spec()._replace(head_norms=True)

    def reach(self, window: int) -> int:
        return super().reach(window // 2 if self.use_bidirectional_attention else window)

    def ropes(self) -> tuple[Rope, Rope | None]:
        flat = dict(self.rope_scaling)
        full, sliding = flat.pop("full_attention", None), flat.pop("sliding_attention", None)
        if not all(isinstance(part or {}, dict) for part in (full, sliding)):
            raise StartupError("the model's rope_parameters must hold JSON objects")
        local = self.read_rope(sliding or {}, self.rope_local_base_freq)
        if type(local) is not Rope:
            raise StartupError("the model's rope scaling for sliding_attention is not supported")
        # Its stated length includes a linear factor already, which must not stretch it again.
        stated = {"original_max_position_embeddings": self.max_position_embeddings}
        return self.read_rope(
            stated | (full or {}) | flat, self.rope_theta, self.full_heads()
        ), local

    def full_heads(self) -> Heads:
        """Of the layers without a window."""
        return self.heads()
