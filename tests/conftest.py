import os

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this as it is imported, and then runs kernels on the CPU.
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    # Under -n every core has a test already, so more threads would only spin while they wait.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the tests marked `long` too")


def pytest_collection_modifyitems(config, items):
    has_gpu = torch.cuda.is_available()
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("long") and not config.getoption("long"):
            item.add_marker(pytest.mark.skip(reason="runs under --long"))


@pytest.fixture(scope="session")
def smollm():
    """Real weights: the hub's, or a copy in the folder that SAPWOOD_TEST_MODEL names."""
    return os.environ.get("SAPWOOD_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
