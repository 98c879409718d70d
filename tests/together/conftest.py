import pytest

from tests.together.models import Shelf


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    return Shelf(lambda: tmp_path_factory.mktemp("together"))
