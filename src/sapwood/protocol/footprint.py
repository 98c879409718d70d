"""What can be known of a model before it loads, and the memory that it gets among others."""

from typing import Literal

from msgspec import Struct

from sapwood.protocol.recipe import Recipe

Purpose = Literal["generate", "embed", "rerank", "classify"]


def purpose_of(task: Purpose, labels: list[str], recipe: Recipe) -> Purpose:
    """A reranker is computed as a classifier of one label, or as a model that says yes or no."""
    return "rerank" if len(labels) == 1 or recipe.answer_ids else task


class Outline(Struct):
    purpose: Purpose
    model_type: str
    num_parameters: int
    hidden_size: int
    max_request_tokens: int
    reads_images: bool
    quantization: str = ""


class Footprint(Struct):
    """Each rank's bytes: its process, its weights, its working memory and its pool."""

    devices: list[str]  # of every rank of every replica
    least_bytes: int  # that it should run in
    most_bytes: int  # that it has a use for


class Room(Struct):
    """What a server's models may take."""

    capacity: dict[str, int]  # in bytes, of the devices that were measured while no model had any
    max_bytes: int | None  # of any other


class ModelSurvey(Struct):
    """Of one model."""

    outline: Outline
    footprint: Footprint
    capacity: dict[str, int]  # of its devices, in bytes
    context_length: int | None  # the setting, but no more than the model has
    commits: tuple[tuple[str, str], ...]


class Share(Struct, frozen=True):
    """What one of several models may take."""

    own_bytes: int  # for each rank
    # What it would have alone. Its steps are sized by this, so that company changes no limit.
    whole_bytes: int
    num_host_tiers: int = 1  # of the models that may be loaded at once
