"""Gemma 3: Gemma 2 with norms on queries and keys, and a rope of their own for windowed layers.

Of a checkpoint that can also see, only the language model is loaded.
"""

import logging
from typing import Any, ClassVar

from sapwood.models.config_files import Count, one_spelling
from sapwood.models.families.base import Implemented, Stored
from sapwood.models.families.gemma2 import Gemma2
from sapwood.models.rope import Positive, Rope
from sapwood.models.spec import ArchitectureSpec
from sapwood.protocol.errors import StartupError

logger = logging.getLogger(__name__)


class Gemma3(Gemma2, kw_only=True):
    implemented: ClassVar[Implemented] = {"attn_logit_softcapping": (None,)}
    renames: ClassVar[dict[str, str]] = {r"^(model\.)?language_model\.": ""}

    model_type: str = "gemma3_text"
    vocab_size: Count = 262208
    max_position_embeddings: Count = 131072
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Count = 6
    rope_theta: float | None = 1_000_000.0
    rope_local_base_freq: float = 10_000.0

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        text = raw.get("text_config")
        return super().respell(one_spelling(text) | raw if isinstance(text, dict) else raw)

    def arrange(self, stored: Stored) -> Stored:
        unused = "vision_tower.", "multi_modal_projector."
        kept = {k: x for k, x in stored.items() if not k.removeprefix("model.").startswith(unused)}
        if len(kept) < len(stored):
            logger.warning("Gemma 3's vision tower is not loaded: this model will read only text")
        return super().arrange(kept)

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
        return self.read_rope(stated | (full or {}) | flat, self.rope_theta), local
