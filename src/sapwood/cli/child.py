"""The server of a `Runtime`. Its settings come over a socket, which keeps keys out of `ps`."""

import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

from sapwood.protocol.channel import Channel
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings
from sapwood.server.launch import launch_server


def main(descriptor: int) -> None:
    channel: Any = Channel(socket.socket(fileno=descriptor))
    settings = channel.receive(Settings)
    threading.Thread(target=_follow_parent, args=[channel], daemon=True).start()
    with suppress(StartupError):  # the parent has been sent it
        launch_server(settings, channel)


def _follow_parent(channel: Channel) -> None:
    with suppress(EOFError):
        channel.receive(None)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main(int(sys.argv[1]))
