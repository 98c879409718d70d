"""The management calls that change or read a model, and so run on every one of its ranks."""

from collections.abc import Callable

from sapwood.protocol.settings import Settings
from sapwood.worker.runner import Runner

Calls = dict[str, Callable[..., object]]
# What a call may raise to refuse. Anything else ends the worker.
REFUSALS = ValueError, RuntimeError, OSError


def rank_calls(runner: Runner, settings: Settings) -> Calls:
    """Each takes plain data. The reply is rank 0's result, or the first refusal of any rank."""
    calls: Calls = {}
    if adapters := runner.adapters:
        calls |= {"load_adapter": adapters.load, "keep_adapters": adapters.keep}
    return calls
