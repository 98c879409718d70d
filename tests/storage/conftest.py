import pytest

from sapwood.storage.store import Store


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "deep" / "store"


@pytest.fixture
def open_store(folder):
    stores = []

    def open_(max_bytes=1 << 20, *args, **keywords):
        stores.append(Store(folder, max_bytes, *args, **keywords))
        return stores[-1]

    yield open_
    for store in stores:
        store.close()
