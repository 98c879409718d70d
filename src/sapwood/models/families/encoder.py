"""What BERT and its kin have in common. They attend both ways, and embed or classify."""

from typing import Any, ClassVar

from sapwood.models.config_files import Count
from sapwood.models.families.base import Family, Implemented
from sapwood.models.roles import HiddenLayer, Role


class Encoder(Family, kw_only=True):
    """A classifier's tensors are renamed to `score.0`, any `score.norm`, and `score.2`."""

    aliases: ClassVar[dict[str, str]] = {"layer_norm_eps": "rms_norm_eps"}
    implemented: ClassVar[Implemented] = {"is_decoder": (False,), "is_causal": (False,)}
    is_encoder: ClassVar[bool] = True

    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    hidden_act: str = "gelu"
    is_causal: bool = False
    eos_token_id: int | list[int] | None = None

    @classmethod
    def respell(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """The head that shares its embeddings is never loaded."""
        return super().respell(raw) | {"tie_word_embeddings": False}

    def role(self, named: Role) -> Role:
        return self.classifier() if named.task == "classify" else Role("embed")

    def classifier(self) -> Role:
        return Role("classify", "score", HiddenLayer("Tanh"), "cls")
