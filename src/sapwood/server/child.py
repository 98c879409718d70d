"""The server of a `Runtime`. Its settings come over a socket, which keeps keys out of `ps`.

It answers None once it is ready, or else `Failed`.
"""

import os
import signal
import socket
import sys
import threading
from contextlib import suppress

from sapwood.protocol.channel import Channel
from sapwood.protocol.errors import StartupError
from sapwood.protocol.messages import Failed
from sapwood.protocol.settings import ServerArgs
from sapwood.server.launch import run_server


def main(descriptor: int) -> None:
    channel = Channel(socket.socket(fileno=descriptor))
    settings = channel.receive(ServerArgs)
    threading.Thread(target=_follow_parent, args=[channel], daemon=True).start()
    try:
        run_server([settings], on_ready=lambda: channel.send(None))
    except Exception as error:
        with suppress(OSError):  # the parent may have gone
            channel.send(Failed(str(error)))
        if not isinstance(error, StartupError):  # by now the parent may have stopped listening
            raise


def _follow_parent(channel: Channel) -> None:
    with suppress(EOFError):
        channel.receive(None)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main(int(sys.argv[1]))
