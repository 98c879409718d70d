"""`python -m sapwood.worker.errand survey|pull`: work for a server, which loads no torch and must
be able to stop at any moment.

It reads the arguments of some calls, and writes for each a result or `Failed`, in msgpack.
"""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from sapwood.protocol.errors import StartupError
from sapwood.protocol.footprint import Room
from sapwood.protocol.logs import log_to_stderr
from sapwood.protocol.messages import Failed
from sapwood.protocol.settings import ModelSettings


def _task(name: str) -> tuple[Callable[..., Any], Any]:
    """With the type of its arguments."""
    if name == "pull":
        return _pull, tuple[ModelSettings]
    from sapwood.worker.startup.survey import survey

    return survey, tuple[ModelSettings, Room]


def _pull(settings: ModelSettings) -> None:
    from sapwood.models.pulling import pull

    log_to_stderr(settings.log_format, "%(message)s")
    logging.getLogger("sapwood.models.hub").setLevel(settings.log_level.upper())
    pull(settings)


def _outcome(task: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return task(*arguments)
    except StartupError as error:
        return Failed(str(error))
    except Exception as error:  # which must not cost the other models theirs
        return Failed(f"{type(error).__name__}: {error}".splitlines()[0])


def main(name: str) -> None:
    logging.getLogger().setLevel(logging.ERROR)  # a worker will say the same
    with os.fdopen(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # for whatever a library prints
        task, kind = _task(name)
        calls = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[kind])  # type: ignore[valid-type]
        results.write(msgspec.msgpack.encode([_outcome(task, each) for each in calls]))
    os._exit(0)  # unloading torch takes a while


if __name__ == "__main__":
    main(sys.argv[1])
