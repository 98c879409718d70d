import subprocess
from contextlib import closing

import pytest

from sapwood.protocol.errors import StartupError
from sapwood.protocol.tenants import ANONYMOUS
from sapwood.storage.errors import DiskFullError
from sapwood.storage.store import Store, check_folder
from tests.storage.disks import filled, small_disk
from tests.storage.storing import ME, add_turn, all_bytes, begun_batch, read


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path) as disk:
        yield disk


@pytest.fixture
def store(disk):
    with closing(Store(disk / "store", 1 << 30)) as store:
        yield store


@pytest.mark.parametrize("exists", [False, True])
def test_a_start_goes_on_and_the_store_works_once_there_is_room(disk, store, exists):
    if exists:
        add_turn(store, None, "Old")
        store.close()
    with filled(disk):
        check_folder(disk / "store")
        with pytest.raises(DiskFullError):
            store.responses.check_room(ANONYMOUS)
    assert store.responses.get(ME, add_turn(store, None, "New")[0])


def test_a_read_only_disk_stops_the_start_only_if_it_was_named(disk, monkeypatch):
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    with pytest.raises(StartupError, match="Read-only"):
        check_folder(disk / "store")
    monkeypatch.chdir(disk)
    check_folder("sapwood_storage")


@pytest.mark.parametrize("free_kb", [0, 52, 100])  # the last has room for all but the commit
def test_no_file_is_left_half_written_and_one_can_be_deleted(disk, store, free_kb):
    old = store.files.add(ANONYMOUS, [bytes(100 << 10)], "old", "batch")
    with filled(disk, free_kb << 10):
        with pytest.raises(DiskFullError):
            store.files.add(ANONYMOUS, [bytes(100 << 10)], "new", "batch")
        assert [path.name for path in disk.rglob("file-*")] == [old.id]
        store.files.delete(ME, old.id)
        assert not store.files.page(ME, None, 9, True, None)


def test_a_batch_fails_at_once_and_gets_its_files_later(disk, store):
    batch = begun_batch(store)
    store.batches.add_result(batch.id, 1, b"1\n", None)
    with filled(disk):
        with pytest.raises(DiskFullError):
            store.batches.finish(batch.id)
        (failed,) = store.batches.page(ME, None, 9, True)
        assert failed.status == "failed" and "disk is full" in failed.errors[0].message
    finished = store.batches.finish(batch.id)
    assert (finished.status, finished.errors) == ("failed", failed.errors)
    assert read(store, finished.output_file_id) == b"1\n"


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("num_words", [1, 50_000])
def test_responses_can_be_deleted_on_a_disk_that_is_full(tmp_path, restarts, num_words):
    with small_disk(tmp_path, 16) as disk, closing(Store(disk / "store", 1 << 30)) as store:
        ids = {word: add_turn(store, None, word * num_words)[0] for word in ("<ash>", "<oak>")}
        for _ in range(40):
            kept, _ = add_turn(store, None, "<elm>" * 200)
        for word, response_id in ids.items():
            if restarts:
                store.close()
            with filled(disk):
                store.responses.delete(ME, response_id)
                assert word.encode() not in all_bytes(disk / "store")
        assert store.responses.get(ME, kept)
