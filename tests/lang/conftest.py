import threading

import pytest

import sapwood as sgl
from tests.server.running import wait_until


@pytest.fixture(autouse=True)
def no_thread_outlives_its_program():
    yield
    sgl.set_default_backend(None)
    prefixes = ("sapwood-state", "sapwood-program", "sapwood-batch")
    wait_until(lambda: not any(each.name.startswith(prefixes) for each in threading.enumerate()))
