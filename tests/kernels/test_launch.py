import threading
from unittest import mock

import pytest

pytest.importorskip("triton")

from sapwood.kernels.cuda.launch import Card, Launcher, load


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


def test_fusion_is_never_left_to_tritons_default():
    launch, kernel = Launcher(Card(90, 132, 227 * 1024)), mock.MagicMock()
    launch(kernel, (1,))
    launch(kernel, (1,), enable_fp_fusion=False)
    assert [call.kwargs["enable_fp_fusion"] for call in kernel[1].call_args_list] == [True, False]
