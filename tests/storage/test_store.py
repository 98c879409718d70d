import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sapwood.storage import batches, files, responses
from sapwood.storage.batches import Batch, BatchError
from sapwood.storage.errors import FullError, NotFoundError, StorageError
from sapwood.storage.folder import new_id, now
from sapwood.storage.schema import FORMAT_VERSION
from sapwood.storage.store import Store
from tests.storage import version_1


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "deep" / "store"


@pytest.fixture
def open_store(folder):
    stores = []

    def open_(max_bytes=1 << 20):
        stores.append(Store(folder, max_bytes))
        return stores[-1]

    yield open_
    for store in stores:
        store.close()


def sql(folder, statement):
    with closing(sqlite3.connect(folder / "store.sqlite3")) as connection, connection:
        return connection.execute(statement).fetchall()


def begun_batch(store, model="oak"):
    file = store.files.add([b"{}\n" * 3], "in.jsonl", "batch")
    batch = Batch(
        id=new_id("batch_"), model=model, endpoint="", input_file_id=file.id, completion_window=""
    )
    store.batches.add(batch)
    store.batches.begin(batch.id, 3)
    return batch


def read(store, file_id):
    with store.files.open(file_id) as file:
        return file.read()


def response(status="completed", size=0):
    return {"id": new_id("resp_"), "status": status, "output": ["x" * size]}


def test_nothing_is_made_until_something_is_stored(open_store, folder):
    store = open_store()
    assert store.files.page(None, 5, False, None) == store.batches.claim("oak", 4) == []
    for method in (store.files.delete, store.batches.cancel, store.responses.get):
        with pytest.raises(NotFoundError):
            method("../store.sqlite3")
    assert not folder.parent.exists()

    file = open_store().files.add([b"a"], "a", "batch")
    assert store.files.get(file.id) == file
    assert not folder.stat().st_mode & 0o077


def test_the_folder_may_be_removed_under_a_server(open_store, folder):
    store = open_store()
    store.files.add([b"old"], "a", "batch")
    shutil.rmtree(folder)
    new = store.files.add([b"new"], "b", "batch")
    assert open_store().files.page(None, 5, False, None) == [new]


def test_a_store_of_version_1_opens(open_store, folder):
    version_1.build(folder)
    store = open_store()
    assert read(store, version_1.FILE_ID) == version_1.INPUT
    (batch,) = store.batches.claim(version_1.MODEL, 4)
    assert (batch.metadata, store.batches.answered_lines(batch.id)) == ({"wood": "old"}, {1})
    assert read(store, store.batches.finish(batch.id).output_file_id) == version_1.RECORD
    assert store.responses.get(version_1.RESPONSE_ID) == version_1.RESPONSE
    assert store.responses.input_items(version_1.RESPONSE_ID) == version_1.INPUT_ITEMS
    assert store.responses.get(version_1.UNFINISHED_RESPONSE_ID)["status"] == "failed"


def test_an_opened_store_of_version_1_has_the_tables_of_a_new_one(open_store, folder, tmp_path):
    """So the schema cannot change without an upgrade."""
    old = version_1.build(tmp_path / "old")
    with closing(Store(old, 1 << 20)) as store:
        store.files.purge()
    open_store().files.add([], "empty", "batch")
    query = "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL ORDER BY name"
    old_words, new_words = (
        [text.split() for (text,) in sql(each, query)] for each in (old, folder)
    )
    assert old_words == new_words


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (f"PRAGMA user_version = {FORMAT_VERSION + 1}", f"version {FORMAT_VERSION + 1}.*upgrade"),
        ("PRAGMA application_id = 0", "another program"),
    ],
)
def test_a_newer_or_foreign_store_is_refused_and_untouched(open_store, folder, change, message):
    sql(version_1.build(folder), change)
    before = sorted(folder.rglob("*")), (folder / "store.sqlite3").read_bytes()
    with pytest.raises(StorageError, match=message):
        open_store().files.add([b"a"], "a", "batch")
    assert (sorted(folder.rglob("*")), (folder / "store.sqlite3").read_bytes()) == before


def test_an_upgrade_by_another_server_is_noticed(open_store, folder):
    store = open_store()
    file = store.files.add([b"a"], "a", "batch")
    sql(folder, f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(StorageError, match="upgrade"):
        store.files.delete(file.id)


@pytest.mark.parametrize("obstacle", ["deep", "deep/store/store.sqlite3"])
def test_an_unusable_folder_is_named_by_its_flag(open_store, tmp_path, obstacle):
    (tmp_path / obstacle).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / obstacle).write_text("neither a folder nor a database" * 10)
    with pytest.raises(StorageError, match="--file-storage-path") as caught:
        open_store().files.add([b"a"], "a", "batch")
    assert str(tmp_path) not in str(caught.value)


def test_servers_may_make_one_store_at_once(open_store):
    stores = [open_store() for _ in range(6)]
    with ThreadPoolExecutor(len(stores)) as pool:
        added = list(pool.map(lambda store: store.files.add([b"a"], "a", "batch"), stores))
    assert stores[0].files.page(None, 10, True, None) == sorted(added, key=lambda file: file.id)
    assert [read(stores[0], file.id) for file in added] == [b"a"] * len(stores)


def test_leftovers_are_swept_but_not_the_users_files_nor_a_live_upload(open_store, folder):
    version_1.build(folder)
    leftovers = [
        folder / "files" / new_id("file-"),
        folder / "incoming" / version_1.DEAD_SERVER / "x",
    ]
    for path in (*leftovers, folder / "files" / "notes.txt"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def upload():
        yield b"half"
        open_store().files.purge()  # another server starts
        yield b" and half"

    store = open_store()
    assert read(store, store.files.add(upload(), "a", "batch").id) == b"half and half"
    assert not any(path.exists() for path in leftovers)
    assert (folder / "files" / "notes.txt").exists()


def test_a_batch_has_one_server_at_a_time_and_only_of_its_model(open_store):
    first, second = open_store(), open_store()
    batch = begun_batch(first)
    assert second.batches.claim("ash", 4) == []
    assert [each.id for each in first.batches.claim("oak", 4)] == [batch.id]
    assert second.batches.claim("oak", 4) == []
    first.close()
    assert [each.id for each in second.batches.claim("oak", 4)] == [batch.id]


def test_any_server_finishes_a_cancelled_batch_that_nobody_runs(open_store):
    store = open_store()
    batch = begun_batch(store)
    store.batches.add_result(batch.id, 1, b"1\n", None)
    store.batches.cancel(batch.id)
    store.batches.add_result(batch.id, 2, b"late\n", None)
    (claimed,) = store.batches.claim("ash", 0)
    finished = store.batches.finish(claimed.id)
    assert (finished.status, read(store, finished.output_file_id)) == ("cancelled", b"1\n")


def test_results_count_once_and_come_out_in_order(open_store):
    store = open_store()
    batch = begun_batch(store)
    for line in (3, 1, 3):
        store.batches.add_result(batch.id, line, b"%d\n" % line, None)
    store.batches.add_result(batch.id, 2, b"bad\n", BatchError("code", "message", 2))
    finished = store.batches.finish(batch.id)
    assert (finished.request_counts.completed, finished.request_counts.failed) == (2, 1)
    assert read(store, finished.output_file_id) == b"1\n3\n"
    assert read(store, finished.error_file_id) == b"bad\n"
    assert store.batches.finish(batch.id) == finished


def test_an_end_that_fails_halfway_loses_nothing(open_store, monkeypatch):
    store = open_store()
    batch = begun_batch(store)
    store.batches.add_result(batch.id, 1, b"1\n", None)
    store.batches.add_result(batch.id, 2, b"bad\n", BatchError("code", "message", 2))
    publish = store.files.publish

    def publish_one(connection, file):
        if "error" in file.filename:
            raise OSError(28, "No space left on device")
        publish(connection, file)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space"):
        patch.setattr(store.files, "publish", publish_one)
        store.batches.finish(batch.id)
    assert read(store, store.batches.finish(batch.id).output_file_id) == b"1\n"
    assert len(store.files.page(None, 10, True, "batch_output")) == 2


def test_a_deleted_input_stays_until_its_batch_ends(open_store, folder):
    store = open_store()
    batch = begun_batch(store)
    store.files.delete(batch.input_file_id)
    with pytest.raises(NotFoundError):
        store.files.get(batch.input_file_id)
    store.batches.open_input(batch).close()
    store.batches.finish(batch.id)
    assert not list((folder / "files").iterdir())


def test_files_stop_at_their_limit_until_some_go(open_store, folder):
    store = open_store(max_bytes=40_000)
    batch = begun_batch(store)
    file = store.files.add([b"x" * 20_000], "a", "batch")
    with pytest.raises(FullError, match="--max-storage-gb"):
        store.files.add([b"x" * 10_000], "b", "batch")
    with pytest.raises(FullError):
        store.batches.add_result(batch.id, 1, b"x" * 10_000, None)
    assert len(list(folder.rglob("file-*"))) == 2
    store.files.delete(file.id)
    assert store.files.add([b"x" * 20_000], "b", "batch").num_bytes == 20_000


def test_the_oldest_responses_make_room(open_store):
    store = open_store(max_bytes=40_000)
    added = [response(size=3000) for _ in range(3)]
    for each in added:
        store.responses.add(each, [])
    with pytest.raises(FullError, match="store"):
        store.responses.add(response(size=10_000), [])
    assert [store.responses.get(each["id"]) for each in added[1:]] == added[1:]
    with pytest.raises(NotFoundError):
        store.responses.get(added[0]["id"])


def test_things_expire(open_store, folder, monkeypatch):
    store, old = open_store(), response()
    file = store.files.add([b"a"], "a", "batch", lifetime_s=3600)
    store.responses.add(old, [])
    for module in (files, responses):
        monkeypatch.setattr(module, "now", lambda: now() + responses.RETENTION_S + 1)
    for method, given_id in ((store.files.get, file.id), (store.responses.get, old["id"])):
        with pytest.raises(NotFoundError):
            method(given_id)
    store.files.purge()
    store.responses.purge()
    assert not list((folder / "files").iterdir())
    assert sql(folder, "SELECT num_bytes FROM usage") == [(0,), (0,)]


def test_a_batch_is_kept_from_its_end_however_old_it_is(open_store, folder, monkeypatch):
    version_1.build(folder)
    store = open_store()
    store.batches.finish(version_1.BATCH_ID)
    store.purge()
    output_id = store.batches.get(version_1.BATCH_ID).output_file_id
    monkeypatch.setattr(batches, "now", lambda: now() + batches.RETENTION_S + 1)
    store.purge()
    assert not store.batches.page(None, 1, True) and store.files.get(output_id)


def test_a_response_cancelled_on_another_server_stays_cancelled(open_store):
    first, second, running = open_store(), open_store(), response("in_progress")
    first.responses.add(running, [])
    assert second.responses.get(running["id"]) == running
    second.responses.cancel(running["id"])
    assert not first.responses.unfinished([running["id"]])
    first.responses.finish(running | {"status": "completed"}, None)
    assert first.responses.get(running["id"])["status"] == "cancelled"
