import threading
from unittest import mock

import pytest

pytest.importorskip("triton")

from sapwood.kernels.cuda.launch import load


def test_launchers_are_built_on_threads_but_kept_only_from_this_one():
    steps = []

    def note(step):
        steps.append((step, threading.current_thread() is caller))

    class Kernel:
        src = metadata = None
        run = property(lambda _: note("kept"))

    caller = threading.current_thread()
    with mock.patch("triton.runtime.driver") as driver:
        driver.active.launcher_cls = lambda src, metadata: note("built")
        load([Kernel() for _ in range(3)])
    assert steps == [("built", False)] * 3 + [("kept", True)] * 3
