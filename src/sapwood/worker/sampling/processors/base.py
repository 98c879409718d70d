"""What a custom logit processor is. Defining one loads no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class CustomLogitProcessor(ABC):
    """One instance, made without arguments, serves all requests."""

    @abstractmethod
    def __call__(self, logits: Tensor, custom_param_list: list[dict[str, Any]]) -> Tensor:
        """Returns the float32 [rows, vocab] logits to sample from. It may change them in place.

        Each row has its request's `custom_params`, in which `__req__` has the lists
        `origin_input_ids` and `output_ids`.
        """

    @classmethod
    def to_str(cls) -> str:
        """What a request sends as `custom_logit_processor`: a name, and no code."""
        return cls.__name__

    @classmethod
    def from_str(cls, name: str) -> CustomLogitProcessor:
        for each in reversed(defined_processors()):
            if each.to_str() == name:
                return each()
        raise ValueError(f"no CustomLogitProcessor named {name!r} has been defined")


def defined_processors() -> list[type[CustomLogitProcessor]]:
    """Every class that this process could make one of."""
    found: list[Any] = [CustomLogitProcessor]
    for each in found:
        found += each.__subclasses__()
    return [each for each in found if not each.__abstractmethods__]
