"""MiniCPM: Llama with its embeddings, its layers' results and its logits each scaled."""

from typing import ClassVar

from sapwood.models.families.base import Family, Implemented
from sapwood.models.families.llama import Llama
from sapwood.models.rope import Positive
from sapwood.models.spec import ArchitectureSpec


class MiniCpm(Llama, kw_only=True):
    implemented: ClassVar[Implemented] = {"num_experts": (None, 0), "sparse_config": (None,)}

    model_type: str = "minicpm"
    tie_word_embeddings: bool = True
    scale_emb: Positive = 1.0
    scale_depth: Positive | None = 1.0
    dim_model_base: Positive | None = 1.0

    def spec(self) -> ArchitectureSpec:
        scalings = self.scale_emb, self.scale_depth, self.dim_model_base
        return with_scalings(super().spec(), self, *scalings)


def with_scalings(
    spec: ArchitectureSpec,
    family: Family,
    embedding: float,
    depth: float | None,
    width: float | None,
) -> ArchitectureSpec:
    return spec._replace(
        embedding_scale=embedding,
        residual_scale=depth / family.num_hidden_layers**0.5 if depth else 1.0,
        logit_scale=width / family.hidden_size if width else 1.0,
    )
