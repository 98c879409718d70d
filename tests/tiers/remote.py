"""A real server for the remote tier."""

import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


class KeyValueServer:
    """Valkey or Redis, on a socket of its own and no port."""

    def __init__(self, program, folder):
        self._socket = Path(folder, "socket")
        self._command = [program, "--port", "0", "--unixsocket", self._socket, "--save", ""]
        self._command += ["--dir", folder]
        self.url = f"unix://{self._socket}"
        self.client = pytest.importorskip("valkey").Valkey.from_url(self.url)
        self.start()

    def start(self):
        self._socket.unlink(missing_ok=True)
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        while not self._socket.exists():
            assert self.process.poll() is None
            time.sleep(0.01)

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def key_value_server():
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        pytest.skip("needs valkey-server or redis-server")
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for a socket's name
        server = KeyValueServer(program, folder)
        try:
            yield server
        finally:
            server.kill()
