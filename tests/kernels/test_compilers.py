"""Kernels are compiled in forked processes, and only where the cache lacks them."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

PROGRAM = """
import os, pytest, triton, triton.language as tl
from unittest.mock import Mock
from sapwood.kernels.cuda.launch import Card, Launcher

class AbsentCard:
    get_current_target = lambda _: triton.backends.compiler.GPUTarget("cuda", 80, 32)
    get_current_device = get_current_stream = lambda *_: 0

@triton.jit
def kernel(SIZE: tl.constexpr):
    tl.arange(0, SIZE)

def compile_all(*sizes):
    forks.clear(), hits.clear(), kernel.device_caches.clear()
    with launch.compiling() as kernels:
        for size in sizes:
            launch.alone(kernel, (1,), size)
    return kernels

triton.runtime.driver.set_active(AbsentCard())
launch, forks, hits = Launcher(Card(80, 1, 1 << 16)), [], []
os.register_at_fork(before=lambda: forks.append(1))
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
assert len(compile_all(2, 4, 2)) == 2 and forks and hits == [True, True]
assert len(compile_all(2, 4)) == 2 and not forks
with pytest.raises(triton.CompilationError, match="power of 2"):
    compile_all(3, 2)
os.fork = Mock(side_effect=BlockingIOError)
assert len(compile_all(8)) == 1 and hits == [False]
"""


def test_children_compile_what_is_missing_and_their_errors_reach_the_parent(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    subprocess.check_call(
        [sys.executable, program],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")},
    )
