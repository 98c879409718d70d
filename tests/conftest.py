import os

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this as it is imported, and then runs kernels on the CPU.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def smollm():
    """Real weights: the hub's, or a copy in the folder that SAPWOOD_TEST_MODEL names."""
    return os.environ.get("SAPWOOD_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
