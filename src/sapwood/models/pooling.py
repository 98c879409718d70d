"""What a model that does not generate makes of a prompt's last state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from sapwood.models.checkpoint import fetch, read_json
from sapwood.models.config_files import convert
from sapwood.models.families.base import Count
from sapwood.models.weights import Weights
from sapwood.protocol.errors import StartupError
from sapwood.protocol.messages import Task
from sapwood.protocol.settings import Settings

# float32 [rows, hidden] -> float32 [rows, hidden or labels]
Pool = Callable[[Tensor], Tensor]

_POOLING_FILE = "1_Pooling/config.json"  # sentence-transformers' record of how a model was trained


class Role(NamedTuple):
    """What the ending of an architecture's name says about the model's head."""

    task: Task
    head: str | None = None  # a classifier's name in the checkpoint
    has_hidden_layer: bool = False


# An ending comes before any that it ends with.
ROLES = {
    "ForCausalLM": Role("generate"),
    "LMHeadModel": Role("generate"),
    "ForConditionalGeneration": Role("generate"),
    "ForSequenceClassification": Role("classify", "score"),
    "ForClassification": Role("classify", "classification_head"),
    "ForRewardModel": Role("classify", "score", has_hidden_layer=True),
    "EmbeddingModel": Role("embed"),
    "Model": Role("embed"),
}


class _Labels(Struct):
    id2label: dict[int, str] | None = None
    num_labels: Count | None = None
    classification_out_size: Count | None = None


def read_labels(raw: dict[str, Any], role: Role) -> list[str]:
    if role.task != "classify":
        return []
    stated = convert(raw, _Labels)
    names = stated.id2label or {}
    count = stated.classification_out_size or stated.num_labels or len(names) or 2
    count = 1 if role.has_hidden_layer else count
    return [names.get(index, f"LABEL_{index}") for index in range(count)]


def refuse_other_pooling(settings: Settings) -> None:
    folder = fetch(
        settings.model_path,
        [_POOLING_FILE],
        revision=settings.revision,
        download_dir=settings.download_dir,
    )
    if (folder / _POOLING_FILE).is_file():
        stated = read_json(folder / _POOLING_FILE)
        if not (stated.get("pooling_mode_lasttoken") or stated.get("pooling_mode") == "lasttoken"):
            raise StartupError(
                f"the model's {_POOLING_FILE} asks for pooling that is not supported: "
                "use a model whose embedding is its last token's state"
            )


def build_pool(role: Role, hidden: int, num_labels: int, weights: Weights) -> Pool:
    def load(name: str, *shape: int) -> Tensor:
        return weights.stack({f"{role.head}.{name}": shape[0]}, *shape[1:], dtype=torch.float32)

    if role.head is None:
        return F.normalize
    if not role.has_hidden_layer:
        weight = load("weight", num_labels, hidden)
        return lambda states: F.linear(states, weight)
    first = load("0.weight", hidden, hidden), load("0.bias", hidden)
    second = load("2.weight", num_labels, hidden), load("2.bias", num_labels)
    return lambda states: F.linear(F.linear(states, *first).relu_(), *second)
