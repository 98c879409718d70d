"""Builds other than the installed one: sanitised and emulated, by Clang, and with no compiler."""

import os
import platform
import sys

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.kernels.cpu.building import (
    BARELY_OPTIMISED,
    HERE,
    KERNEL_TESTS,
    ROOT,
    build,
    needs,
    run,
    run_tests,
)
from tests.kernels.cpu.conftest import levels

PYTHON = f"-DPython_EXECUTABLE={sys.executable}"


@needs("cmake", "g++")
@pytest.mark.skipif(platform.system() != "Linux" or "avx2" not in levels(), reason="needs AVX2")
def test_every_level_under_address_sanitizer(tmp_path):
    flags = f"-std=c++20 {BARELY_OPTIMISED} -fsanitize=address -Wno-psabi -mf16c"
    flags += f" -include {HERE / 'emulated.h'}"
    build(ROOT, tmp_path, "g++", flags, PYTHON, "-DSAPWOOD_EMULATED=ON")
    (extension,) = tmp_path.glob("_native*.so")
    # Python does not link C++'s library, which the sanitizer must find as it starts.
    runtimes = [run("g++", f"-print-file-name={name}.so") for name in ("libasan", "libstdc++")]
    # Elsewhere amx and avx512bw have the code of avx512. The third type of cache is bfloat16.
    own = "test_blocks or words or (trees and dtype2)"
    report = run_tests(
        extension,
        [name for name in KERNEL_TESTS if name != "packed"],
        f"not (amx or avx512bw) or test_ops or (avx512bw and ({own}))",
        LD_PRELOAD=" ".join(path.strip() for path in runtimes),
        ASAN_OPTIONS="detect_leaks=0",  # Python's own
    )
    assert all(
        f"[{level}-" in report for level in ("portable", "avx2", "avx512bw", "avx512", "amx")
    )


@pytest.mark.long
@needs("cmake", "clang++-16")
def test_clang_and_its_library_build_it_as_they_would_on_macos(tmp_path):
    """Debian has that library as libc++-16-dev and libc++abi-16-dev."""
    build(ROOT, tmp_path, "clang++-16", "-O3 -stdlib=libc++", PYTHON)
    (extension,) = tmp_path.glob("_native*.so")
    assert f"[{levels()[-1]}-" in run_tests(extension, [*KERNEL_TESTS, "threads"])


def test_without_a_compiler_it_installs_and_says_how_to_get_the_kernels(tmp_path):
    target, model = tmp_path / "installed", tiny_checkpoint(tmp_path / "model")
    options = "--no-build-isolation", "--no-deps", "--no-index", "--target", target
    run(sys.executable, "-m", "pip", "install", *options, ROOT, CXX=str(tmp_path / "no-compiler"))
    assert not list(target.rglob("*.so"))
    program = f"""
import sapwood
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.startup.build import start_worker
print(sapwood.__file__, start_worker(ModelSettings({str(model)!r}, device="cpu"))[1])
"""
    # -S, since an editable install would otherwise take over the import.
    paths = os.pathsep.join([str(target), *sys.path])
    output = run(sys.executable, "-S", "-c", program, PYTHONPATH=paths)
    assert str(target) in output and "attention_backend='torch_native'" in output
    assert "slower PyTorch backend is in use: install a C++20 compiler" in output
