"""The errors that users are meant to read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Number


class RequestError(ValueError):
    """A request that cannot be served as written. The message names the field and the fix."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """So that it can come back from a user's process pool."""
        return type(self), (self.field, self.problem)

    def reworded(self, field: str, problem: str) -> "RequestError":
        return RequestError(field, problem)


class ContextOverflowError(RequestError):
    """A prompt that does not fit. Clients shorten their conversation when they are told so."""

    def __init__(self, field: str, problem: str, num_tokens: int, max_tokens: int) -> None:
        """`num_tokens` is the least that the prompt has, if not all of it was read."""
        super().__init__(field, problem)
        self.num_tokens = num_tokens
        self.max_tokens = max_tokens  # of a request, with its output

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.field, self.problem, self.num_tokens, self.max_tokens)

    def reworded(self, field: str, problem: str) -> RequestError:
        return ContextOverflowError(field, problem, self.num_tokens, self.max_tokens)


class StartupError(RuntimeError):
    """Sapwood cannot start. The message is one line that says why, and what to change."""


class WorkerError(RuntimeError):
    """The worker has stopped, or failed while it computed a request."""


def unsupported(field: str) -> RequestError:
    return RequestError(field, "is not supported by this version of Sapwood: leave it out")


@contextmanager
def renamed(names: Mapping[str, str]) -> Iterator[None]:
    """Gives an error's field, or the one that it lies within, the name that the client knows."""
    try:
        yield
    except RequestError as error:
        root = error.field.partition("[")[0].partition(".")[0]
        raise error.reworded(names.get(root, error.field), error.problem) from None


def shown(value: object) -> str:
    """The value as an error message gives it: never at length."""
    if isinstance(value, str):
        return ascii(value[:40]) + ("..." if len(value) > 40 else "")
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    if value is None or isinstance(value, Number):
        return str(value)
    return f"a list of {len(value)}" if isinstance(value, list) else f"a {type(value).__name__}"
