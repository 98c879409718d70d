"""Typed messages over a private socket pair. They are data only: nothing is unpickled."""

import select
import socket
import struct
from collections.abc import Iterable
from typing import Any

import msgspec

_LENGTH = struct.Struct("<Q")
_BATCH_BYTES = 2 << 20  # of requests, as much as a worker takes in without a stream noticing


class Channel:
    """One end of the pair. One thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._encoder = msgspec.msgpack.Encoder()
        self._unread = bytearray()
        self._landing = memoryview(bytearray(1 << 20))
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        """Blocks while the other end is behind. Raises OSError once it has gone."""
        self.send_some([message])

    def send_some(self, messages: Iterable[object]) -> None:
        """Takes messages until it has `_BATCH_BYTES`, and sends them in one call.

        The socket holds far less. That call refills it without the GIL, so a reader that looks
        only now and then finds them all.
        """
        batch = bytearray()
        for message in messages:
            start = len(batch)
            self._encoder.encode_into(message, batch, start + _LENGTH.size)
            _LENGTH.pack_into(batch, start, len(batch) - start - _LENGTH.size)
            if len(batch) >= _BATCH_BYTES:
                break
        self.connection.sendall(batch)

    def receive(self, expected: Any) -> Any:
        """Waits for a message of the type `expected`. Raises EOFError once the sender has gone."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return msgspec.msgpack.decode(self._read(length), type=expected)

    def has_message(self) -> bool:
        return bool(self._unread or self._poller.poll(0))

    def _read(self, num_bytes: int) -> bytearray:
        # Takes all that has arrived: beside a busy thread, each call can cost 5 ms of the GIL.
        while len(self._unread) < num_bytes:
            try:
                num_read = self.connection.recv_into(self._landing)
            except ConnectionResetError:
                num_read = 0
            if not num_read:
                raise EOFError("the other end of the channel has closed")
            self._unread += self._landing[:num_read]
        data = self._unread[:num_bytes]
        del self._unread[:num_bytes]
        return data
