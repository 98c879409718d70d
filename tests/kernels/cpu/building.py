"""For tests that build the kernels in another way, and run the other tests on that build."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CSRC = ROOT / "src/sapwood/kernels/cpu/csrc"
KERNEL_TESTS = "ops", "blocks", "attention", "packed", "recurrence", "sampling"
# With no forced inlining either: unrolling the tiles is most of a build.
BARELY_OPTIMISED = "-Og -U__OPTIMIZE__"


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


def build(source, folder, compiler, flags, *options):
    run(
        *("cmake", "-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=None", *options),
        *(f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_CXX_FLAGS={flags}"),
    )
    run("cmake", "--build", folder, "--parallel", min(8, os.cpu_count()))


def run_tests(extension, names, chosen="", **environment):
    """Returns a report with a line for each test."""
    return run(
        *(sys.executable, "-m", "pytest", "-vs", "-k", chosen),
        *(HERE / f"test_{name}.py" for name in names),
        SAPWOOD_TEST_EXTENSION=str(extension),
        PYTEST_ADDOPTS="",  # those of this run could hide the tests' names
        **environment,
    )
