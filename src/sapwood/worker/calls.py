"""The management calls that change or read a model, and so run on every one of its ranks."""

from collections.abc import Callable, Iterable

from sapwood.protocol.messages import Reply
from sapwood.protocol.settings import Settings
from sapwood.worker.execution.runner import ModelRunner
from sapwood.worker.updates.memory import MemorySaver
from sapwood.worker.updates.weights import WeightUpdater

Calls = dict[str, Callable[..., object]]


def rank_calls(runner: ModelRunner, settings: Settings) -> Calls:
    """Each takes plain data. The reply is rank 0's result, or the first refusal of any rank."""
    calls = WeightUpdater(runner.model, settings, runner.pool).calls() | MemorySaver(runner).calls()
    if adapters := runner.adapters:
        calls |= {"load_adapter": adapters.load, "keep_adapters": adapters.keep}
    return calls


def attempt(method: Callable[..., object], arguments: Iterable[object]) -> Reply:
    """A call refuses by raising one of these. Anything else ends the worker."""
    try:
        return Reply(method(*arguments))
    except (ValueError, RuntimeError, OSError) as error:
        return Reply(error=str(error))
