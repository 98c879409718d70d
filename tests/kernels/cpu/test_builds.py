"""Builds other than the installed one: sanitised and emulated, for Arm, and with no compiler."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.kernels.cpu.conftest import levels

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CSRC = ROOT / "src/sapwood/kernels/cpu/csrc"


def run(*command, **environment):
    done = subprocess.run(
        list(map(str, command)),
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@needs("cmake", "g++")
@pytest.mark.skipif(platform.system() != "Linux" or "avx2" not in levels(), reason="needs AVX2")
def test_every_level_under_address_sanitizer(tmp_path):
    # Barely optimised, and with no forced inlining: unrolling the emulated tiles takes minutes.
    flags = "-std=c++20 -Og -U__OPTIMIZE__ -fsanitize=address -Wno-psabi -mf16c"
    flags += f" -include {HERE / 'emulated.h'}"
    run(
        *("cmake", "-S", ROOT, "-B", tmp_path, f"-DPython_EXECUTABLE={sys.executable}"),
        *("-DCMAKE_CXX_COMPILER=g++", f"-DCMAKE_CXX_FLAGS={flags}", "-DCMAKE_BUILD_TYPE=None"),
        *("-DSAPWOOD_AVX512_FLAGS=", "-DSAPWOOD_AMX_FLAGS="),
    )
    run("cmake", "--build", tmp_path, "--parallel", min(8, os.cpu_count()))
    (extension,) = tmp_path.glob("_native*.so")
    # Python does not link C++'s library, which the sanitizer must find as it starts.
    runtimes = [run("g++", f"-print-file-name={name}.so") for name in ("libasan", "libstdc++")]
    report = run(
        *(sys.executable, "-m", "pytest", "-vs"),
        *(
            HERE / f"test_{name}.py"
            for name in ("ops", "blocks", "attention", "recurrence", "sampling")
        ),
        SAPWOOD_TEST_EXTENSION=str(extension),
        PYTEST_ADDOPTS="",  # those of this run could hide the names that are looked for below
        LD_PRELOAD=" ".join(path.strip() for path in runtimes),
        ASAN_OPTIONS="detect_leaks=0",  # Python's own
    )
    assert all(f"[{level}-" in report for level in ("portable", "avx2", "avx512", "amx"))


@needs("aarch64-linux-gnu-g++")
def test_the_portable_level_compiles_for_arm(tmp_path):
    library = tmp_path / "portable.so"
    run(
        *("aarch64-linux-gnu-g++", "-std=c++20", "-O1", "-Wall", "-Werror", "-shared", "-fPIC"),
        *("-DSAPWOOD_LEVEL=portable", "-DSAPWOOD_VECTOR_BITS=128", "-Wl,--no-undefined"),
        *(CSRC / "level.cpp", CSRC / "pool.cpp", "-o", library),
    )
    assert library.read_bytes()[18:20] == (183).to_bytes(2, "little")  # ELF's number for AArch64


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
