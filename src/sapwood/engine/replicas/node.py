"""Runs the ranks of a machine other than the first. It takes no requests of its own."""

import logging
import select

from sapwood.engine.replicas.process import WorkerProcess
from sapwood.protocol.errors import StartupError
from sapwood.protocol.messages import Failed, Joined
from sapwood.protocol.settings import ModelSettings

logger = logging.getLogger(__name__)


def run_node(settings: ModelSettings) -> None:
    """Returns when the first machine shuts down. Raises StartupError if it cannot be joined.

    The first machine's server replaces a group that it loses, so this one then joins again.
    """
    while True:
        process = WorkerProcess(settings)
        try:
            if (loss := _attend(process, settings)) is None:
                return
        finally:
            process.stop()
        logger.error("The group is lost, since %s. Joining it again.", loss)


def _attend(process: WorkerProcess, settings: ModelSettings) -> str | None:
    """Waits for any rank's end. Gives the reason, unless it was told to stop."""
    children = {child.channel.connection: child for child in process.children}
    num_joined = 0
    while True:
        unread = [each for each, child in children.items() if child.channel.has_message()]
        child = children[(unread or select.select(list(children), [], [])[0])[0]]
        try:
            report = child.channel.receive(Joined | Failed)
        except EOFError:
            if child.reap() == 0:
                return None
            report = Failed(process.describe_exit())
        if isinstance(report, Failed):
            if num_joined < len(children):
                raise StartupError(report.message)
            return report.message
        if (num_joined := num_joined + 1) == len(children):
            ranks = ", ".join(str(child.rank) for child in process.children)
            print(f"Joined {settings.dist_init_addr} with ranks: {ranks}", flush=True)
