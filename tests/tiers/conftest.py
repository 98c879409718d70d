import shutil
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.worker.test_resuming import FAMILIES


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @cache
    def folder(name="llama"):
        return tiny_checkpoint(tmp_path_factory.mktemp(name), name, **FAMILIES.get(name, {}))

    return folder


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


@pytest.fixture
def remote():
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        pytest.skip("needs valkey-server or redis-server")
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for a socket's name
        server = KeyValueServer(program, folder)
        yield server
        server.kill()
