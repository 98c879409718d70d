import shutil
from typing import NamedTuple

import pytest
import torch

from tests.checkpoints import tiny_checkpoint
from tests.models.driving import store, stored


class Checkpoints(NamedTuple):
    old: object
    new: object


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("weights")
    old = tiny_checkpoint(root / "old", "qwen2")
    new, generator = shutil.copytree(old, root / "new"), torch.Generator().manual_seed(1)
    noise = {name: torch.randn(x.shape, generator=generator) for name, x in stored(old).items()}
    store(new, {name: x + noise[name] / 10 for name, x in stored(old).items()})
    return Checkpoints(old, new)
