"""Management calls, which run between two steps. Each takes plain data."""

from collections.abc import Callable, Iterable

from sapwood.protocol.messages import Reply

Calls = dict[str, Callable[..., object]]


def attempt(method: Callable[..., object], arguments: Iterable[object]) -> Reply:
    """A call refuses by raising one of these. Anything else ends the worker."""
    try:
        return Reply(method(*arguments))
    except (ValueError, RuntimeError, OSError) as error:
        return Reply(error=str(error))
