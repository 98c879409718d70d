import pytest

from tests.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))
