"""How a model that embeds or classifies makes a vector of a text, as its checkpoint says."""

from typing import Literal

from msgspec import Struct

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
Squash = Literal["Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU"]  # of torch.nn


class Dense(Struct, frozen=True, tag=True):
    folder: str  # that has its weights
    in_features: int
    out_features: int
    bias: bool
    activation: Squash


class LayerNorm(Struct, frozen=True, tag=True):
    folder: str
    dimension: int


class Normalize(Struct, frozen=True, tag=True):
    pass


Stage = Dense | LayerNorm | Normalize


class Pooling(Struct, frozen=True):
    """From a prompt's final states to its vector."""

    modes: tuple[Mode, ...] = ("lasttoken",)  # each gives a vector, and they are joined
    stages: tuple[Stage, ...] = ()
    truncate_dim: int | None = None

    def width(self, hidden_size: int) -> int:
        widths = [each.out_features for each in self.stages if isinstance(each, Dense)]
        width = widths[-1] if widths else len(self.modes) * hidden_size
        return min(width, self.truncate_dim or width)


class Recipe(Struct, frozen=True):
    # Whether a text is put in the chat template. None for a decoder without modules.json.
    uses_template: bool | None = None
    add_generation_prompt: bool = False
    prompt: str = ""  # what goes before a text, unless a request names another
    prompts: dict[str, str] = {}  # those others. Reranking uses any "query" and "document".
    pools_prompt: bool = True  # or else only the tokens after it
    lowers_case: bool = False
    max_tokens: int | None = None  # of a text or a pair, as the model was trained
    cuts_start: bool = False  # rather than the end, where a request asks for truncation

    pooling: Pooling = Pooling()
    similarity: Similarity = "cosine"
    score_activation: Literal["Identity", "Tanh", "Sigmoid"] = "Identity"  # in reranking
    # Of a model that generates, and reranks by its next token: any that means no, then yes.
    answer_ids: tuple[int, ...] = ()

    def longest(self, max_request_tokens: int) -> int:
        """The most tokens of a text or a pair, where a request may have so many."""
        return min(max_request_tokens, self.max_tokens or max_request_tokens)
