"""What a model is for, as its config says: generating, embedding or classifying."""

from typing import Any, NamedTuple

from msgspec import Struct

from sapwood.models.config_files import Count, convert
from sapwood.protocol.messages import Task
from sapwood.protocol.recipe import Mode, Squash


class HiddenLayer(NamedTuple):
    """Of a classifier. With one, its last layer has a bias."""

    activation: Squash
    has_bias: bool = True
    is_normed: bool = False  # after the activation


class Role(NamedTuple):
    """What the ending of an architecture's name says about the model's head."""

    task: Task
    head: str | None = None  # a classifier's name in the checkpoint
    hidden_layer: HiddenLayer | None = None
    mode: Mode = "lasttoken"  # how a classifier pools


_REWARD = Role("classify", "score", HiddenLayer("ReLU"))
# An ending comes before any that it ends with.
ROLES = {
    "ForCausalLM": Role("generate"),
    "LMHeadModel": Role("generate"),
    "ForConditionalGeneration": Role("generate"),
    "ForSequenceClassification": Role("classify", "score"),
    "ForClassification": Role("classify", "classification_head"),
    "ForRewardModel": _REWARD,
    "ForMaskedLM": Role("embed"),
    "ForPreTraining": Role("embed"),
    "EmbeddingModel": Role("embed"),
    "Model": Role("embed"),
}


class _Labels(Struct):
    id2label: dict[int, str] | None = None
    num_labels: Count | None = None
    classification_out_size: Count | None = None
    pad_token_id: int | None = None


def read_labels(raw: dict[str, Any], role: Role) -> list[str]:
    if role.task != "classify":
        return []
    stated = convert(raw, _Labels)
    names = stated.id2label or {}
    count = stated.classification_out_size or stated.num_labels or len(names) or 2
    count = 1 if role == _REWARD else count
    return [names.get(index, f"LABEL_{index}") for index in range(count)]


def read_unscored_id(raw: dict[str, Any], role: Role) -> int | None:
    """transformers' classifiers read the last token that is not this one."""
    reads_last = role.head == "score" and role.mode == "lasttoken"
    return convert(raw, _Labels).pad_token_id if reads_last else None
