from functools import cache

import pytest

from sapwood.worker.tiers import mover
from tests.checkpoints import tiny_checkpoint
from tests.tiers.remote import key_value_server
from tests.worker.test_resuming import FAMILIES


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @cache
    def folder(name="llama"):
        return tiny_checkpoint(tmp_path_factory.mktemp(name), name, **FAMILIES.get(name, {}))

    return folder


@pytest.fixture(autouse=True)
def steps_wait_for_every_copy(monkeypatch):
    """Or on a busy machine with a GPU, some would be dropped."""
    monkeypatch.setattr(mover, "MAX_IDLE_S", 1000.0)


@pytest.fixture
def remote():
    with key_value_server() as server:
        yield server
