"""`python -m sapwood.worker FD`: serves the engine at the other end of that socket."""

import logging
import os
import select
import socket
import sys
import threading

from sapwood.protocol.channel import Channel
from sapwood.protocol.errors import StartupError
from sapwood.protocol.messages import Failed, Ready
from sapwood.protocol.settings import Settings

logger = logging.getLogger("sapwood.worker")


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    threading.Thread(target=_exit_on_hangup, args=(channel.connection,), daemon=True).start()
    try:
        settings: Settings = channel.receive(Settings)
        logging.basicConfig(format="%(message)s")
        # A warning at start-up says that something asked for is not in effect, so it always shows.
        level = logging.getLevelNamesMapping()[settings.log_level.upper()]
        logging.getLogger("sapwood").setLevel(min(level, logging.WARNING))
        # OpenMP's threads spin for milliseconds by default, which stalls a CPU that others share.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler's chatter
        # Imported late, so that the seconds that torch takes are watched too.
        from sapwood.worker.serve import serve
        from sapwood.worker.startup import start_worker

        worker, info = start_worker(settings)
        logging.getLogger("sapwood").setLevel(level)
        channel.send(Ready(info))
        serve(worker, channel)
    except (EOFError, BrokenPipeError):
        os._exit(0)
    except StartupError as error:
        channel.send(Failed(str(error)))
    except Exception as error:
        logger.exception("The worker failed.")
        channel.send(Failed(f"{type(error).__name__}: {error}".splitlines()[0]))
    os._exit(1)


def _exit_on_hangup(connection: socket.socket) -> None:
    """The worker dies with its engine, even in the middle of a download or a step."""
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    os._exit(0)


if __name__ == "__main__":
    main()
