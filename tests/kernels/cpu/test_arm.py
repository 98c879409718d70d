"""Arm's levels, cross-compiled and run in qemu by the other tests. arm/calls.h says how."""

import platform
import sysconfig
from pathlib import Path

import nanobind
import pytest

from tests.kernels.cpu.building import (
    BARELY_OPTIMISED,
    CSRC,
    HERE,
    KERNEL_TESTS,
    build,
    needs,
    run,
    run_tests,
)

pytestmark = [
    needs("cmake", "g++", "aarch64-linux-gnu-g++", "qemu-aarch64"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm the other tests suffice"),
]

# Each must choose that level, and stops at any instruction of a later one.
PROCESSORS = {"neon": "cortex-a53", "dotprod": "neoverse-n1", "i8mm": "max,sve=off"}
CROSS = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
# qemu takes seconds over each of these, and smaller cases run the same code.
LARGE = [
    *("530-41", "150-3", "both_ways", "2-512-64", "deterministic_tokens"),
    "(test_packed and test_attention and not partly_turned)",
    "(trees and not heads2 and not heads3)",
]
# The later levels differ from the first only in bytes, so a sample of the rest will do for them.
LATER = (
    "test_blocks",
    "int8dq",
    "int4",
    "fp4",
    "17-99",
    "words",
    "ragged",
    "partly_turned",
    "faulty",
)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    extension, bindings = (
        tmp_path_factory.mktemp("host") / "_native.so",
        Path(nanobind.source_dir()),
    )
    headers = CSRC, sysconfig.get_path("include"), nanobind.include_dir()
    run(
        *("g++", "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-o", extension),
        *(f"-I{folder}" for folder in (*headers, bindings.parent / "ext/robin_map/include")),
        *(bindings / "nb_combined.cpp", CSRC / "module.cpp", CSRC / "pool.cpp"),
        HERE / "arm/host.cpp",
    )
    return extension


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("aarch64-linux-gnu-g++", BARELY_OPTIMISED), id="quick"),
        pytest.param(("aarch64-linux-gnu-g++", "-O3"), id="gcc", marks=pytest.mark.long),
        pytest.param(
            ("clang++-16", "-O3 --target=aarch64-linux-gnu"),
            id="clang",
            marks=[pytest.mark.long, needs("clang++-16")],
        ),
    ],
)
def guest(request, tmp_path_factory):
    """The program, and whether it is for a quick run."""
    (compiler, flags), folder = request.param, tmp_path_factory.mktemp("guest")
    build(HERE / "arm", folder, compiler, f"{flags} -Wall -Werror", *CROSS)
    return folder / "guest", flags == BARELY_OPTIMISED


@pytest.mark.parametrize("level", PROCESSORS)
def test_a_processor_chooses_its_level_which_equals_the_reference(host, guest, level):
    program, is_quick = guest
    chosen = f"not ({' or '.join(LARGE)})" + f" and ({' or '.join(LATER)})" * (level != "neon")
    command = f"qemu-aarch64 -cpu {PROCESSORS[level]} {program}"
    assert f"[{level}-" in run_tests(
        host, KERNEL_TESTS, chosen * is_quick, SAPWOOD_TEST_GUEST=command
    )
