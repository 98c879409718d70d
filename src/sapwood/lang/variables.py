"""The values that a state keeps by name."""

from dataclasses import dataclass
from typing import Any

from sapwood.lang.serial_executor import describe


@dataclass(slots=True)
class Variable:
    """Made when its expression is appended, and filled when that runs.

    One that is not final once its queue is idle never will be: the queue has failed.
    """

    value: Any = ""
    meta_info: dict[str, Any] | None = None
    is_final: bool = False
    error: BaseException | None = None  # on a final one: why a join could not gather it

    def finish(self, value: Any, meta_info: dict[str, Any] | None = None) -> None:
        self.value, self.meta_info = value, meta_info
        self.is_final = True

    @property
    def is_produced(self) -> bool:
        return self.is_final and self.error is None


def missing(name: str, cause: BaseException | None) -> KeyError:
    if cause is None:
        return KeyError(name)
    error = KeyError(f"{name} was not produced, because of {describe(cause)}")
    error.__cause__ = cause
    return error
