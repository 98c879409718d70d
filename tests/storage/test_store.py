import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from sapwood.protocol.errors import StartupError
from sapwood.protocol.tenants import ANONYMOUS, Caller
from sapwood.storage import batches, files, responses
from sapwood.storage.batches import BatchError
from sapwood.storage.errors import DisabledError, FullError, NotFoundError, StorageError
from sapwood.storage.folder import new_id, now
from sapwood.storage.schema import FORMAT_VERSION
from sapwood.storage.store import check_folder
from tests.storage import version_1
from tests.storage.storing import ME, US, add_turn, all_bytes, begun_batch, read, response, sql

ASH, OAK = Caller("ash"), Caller("oak")


def test_nothing_is_made_until_something_is_stored(open_store, folder):
    store = open_store()
    assert store.files.page(ME, None, 5, False, None) == store.batches.claim("oak", US, 4) == []
    for method in (store.files.delete, store.batches.cancel, store.responses.get):
        with pytest.raises(NotFoundError):
            method(ME, "../store.sqlite3")
    assert not folder.parent.exists()

    file = open_store().files.add(ANONYMOUS, [b"a"], "a", "batch")
    assert store.files.get(ME, file.id) == file
    assert not folder.stat().st_mode & 0o077


def test_the_folder_may_be_removed_under_a_server(open_store, folder):
    store = open_store()
    store.files.add(ANONYMOUS, [b"old"], "a", "batch")
    shutil.rmtree(folder)
    new = store.files.add(ANONYMOUS, [b"new"], "b", "batch")
    assert open_store().files.page(ME, None, 5, False, None) == [new]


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
        open_store().files.add(ANONYMOUS, [b"a"], "a", "batch")
    assert (sorted(folder.rglob("*")), (folder / "store.sqlite3").read_bytes()) == before


def test_an_upgrade_by_another_server_is_noticed(open_store, folder):
    store = open_store()
    file = store.files.add(ANONYMOUS, [b"a"], "a", "batch")
    sql(folder, f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(StorageError, match="upgrade"):
        store.files.delete(ME, file.id)


@pytest.mark.parametrize("obstacle", ["deep", "deep/store/store.sqlite3"])
def test_an_unusable_folder_is_named_by_its_flag(open_store, tmp_path, obstacle):
    (tmp_path / obstacle).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / obstacle).write_text("neither a folder nor a database" * 10)
    with pytest.raises(StorageError, match="--file-storage-path") as caught:
        open_store().files.add(ANONYMOUS, [b"a"], "a", "batch")
    assert str(tmp_path) not in str(caught.value)


def test_servers_may_make_one_store_at_once(open_store):
    stores = [open_store() for _ in range(6)]
    with ThreadPoolExecutor(len(stores)) as pool:
        added = list(
            pool.map(lambda store: store.files.add(ANONYMOUS, [b"a"], "a", "batch"), stores)
        )
    assert stores[0].files.page(ME, None, 10, True, None) == sorted(added, key=lambda file: file.id)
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
    assert read(store, store.files.add(ANONYMOUS, upload(), "a", "batch").id) == b"half and half"
    assert not any(path.exists() for path in leftovers)
    assert (folder / "files" / "notes.txt").exists()


def test_a_batch_has_one_server_at_a_time_and_only_of_its_model(open_store):
    first, second = open_store(), open_store()
    batch = begun_batch(first)
    assert second.batches.claim("ash", US, 4) == []
    assert [each.id for each in first.batches.claim("oak", US, 4)] == [batch.id]
    assert second.batches.claim("oak", US, 4) == []
    first.close()
    assert [each.id for each in second.batches.claim("oak", US, 4)] == [batch.id]


def test_any_server_finishes_a_cancelled_batch_that_nobody_runs(open_store):
    store = open_store()
    batch = begun_batch(store)
    store.batches.add_result(batch.id, 1, b"1\n", None)
    store.batches.cancel(ME, batch.id)
    store.batches.add_result(batch.id, 2, b"late\n", None)
    (claimed,) = store.batches.claim("ash", US, 0)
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

    def publish_one(connection, tenant, file):
        if "error" in file.filename:
            raise OSError(5, "Input/output error")
        publish(connection, tenant, file)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="output error"):
        patch.setattr(store.files, "publish", publish_one)
        store.batches.finish(batch.id)
    assert read(store, store.batches.finish(batch.id).output_file_id) == b"1\n"
    assert len(store.files.page(ME, None, 10, True, "batch_output")) == 2


def test_a_deleted_input_stays_until_its_batch_ends(open_store, folder):
    store = open_store()
    batch = begun_batch(store)
    store.files.delete(ME, batch.input_file_id)
    with pytest.raises(NotFoundError):
        store.files.get(ME, batch.input_file_id)
    store.batches.open_input(batch).close()
    store.batches.finish(batch.id)
    assert not list((folder / "files").iterdir())


def test_files_stop_at_their_limit_until_some_go(open_store, folder):
    store = open_store(max_bytes=40_000)
    batch = begun_batch(store)
    file = store.files.add(ANONYMOUS, [b"x" * 20_000], "a", "batch")
    with pytest.raises(FullError, match="--max-storage-gb"):
        store.files.add(ANONYMOUS, [b"x" * 10_000], "b", "batch")
    with pytest.raises(FullError):
        store.batches.add_result(batch.id, 1, b"x" * 10_000, None)
    assert len(list(folder.rglob("file-*"))) == 2
    store.files.delete(ME, file.id)
    assert store.files.add(ANONYMOUS, [b"x" * 20_000], "b", "batch").num_bytes == 20_000


def test_a_batch_is_kept_from_its_end_however_old_it_is(open_store, folder, monkeypatch):
    version_1.build(folder)
    store = open_store()
    store.batches.finish(version_1.BATCH_ID)
    store.purge()
    output_id = store.batches.get(ME, version_1.BATCH_ID).output_file_id
    monkeypatch.setattr(batches, "now", lambda: now() + batches.RETENTION_S + 1)
    store.purge()
    assert not store.batches.page(ME, None, 1, True) and store.files.get(ME, output_id)


def test_a_response_cancelled_on_another_server_stays_cancelled(open_store):
    first, second, running = open_store(), open_store(), response("in_progress")
    first.responses.add(ANONYMOUS, running, [])
    assert second.responses.get(ME, running["id"]) == running
    second.responses.cancel(ME, running["id"])
    assert not first.responses.unfinished([running["id"]])
    first.responses.finish(running | {"status": "completed"}, None)
    assert first.responses.get(ME, running["id"])["status"] == "cancelled"


def test_a_tenant_fills_its_own_share_and_nothing_is_dropped(open_store):
    store = open_store(80_000, ["ash", "oak"])
    kept = []
    with pytest.raises(FullError, match="set store to false"):
        for _ in range(10):
            kept.append(add_turn(store, None, "x" * 1000, ASH)[0])
    with pytest.raises(FullError):
        store.files.add("ash", [bytes(40_000)], "a", "batch")
    assert add_turn(store, None, "x" * 1000, OAK) and begun_batch(store, caller=OAK)
    assert len([store.responses.get(ASH, each) for each in kept]) == 3


def test_things_expire(open_store, folder, monkeypatch):
    store = open_store(response_lifetime_s=3600)
    file = store.files.add(ANONYMOUS, [b"a secret"], "secret.jsonl", "batch", lifetime_s=3600)
    old_id, _ = add_turn(store, add_turn(store, None, "secret")[0], "secret too")
    store.purge()
    assert store.responses.get(ME, old_id) and store.files.get(ME, file.id)
    for module in (files, responses):
        monkeypatch.setattr(module, "now", lambda: now() + 3601)
    assert open_store().responses.get(ME, old_id)  # without a lifetime
    for method, given_id in ((store.files.get, file.id), (store.responses.get, old_id)):
        with pytest.raises(NotFoundError):
            method(ME, given_id)
    store.purge()
    assert b"secret" not in all_bytes(folder)
    assert sql(folder, "SELECT num_bytes FROM usage") == [(0,), (0,)]


def test_a_server_runs_only_its_tenants_batches_and_each_gets_a_place(open_store):
    store = open_store()
    made = [begun_batch(store, caller=caller).id for caller in (ASH, ASH, ASH, OAK)]
    assert store.batches.claim("oak", US, 2) == []
    assert [each.id for each in store.batches.claim("oak", ["ash", "oak"], 2)] == made[::3]


def test_a_tenants_first_batch_does_not_wait_for_anothers_to_end(open_store):
    store = open_store()
    made = [begun_batch(store, caller=ASH).id for _ in range(3)]
    assert [each.id for each in store.batches.claim("oak", ["ash", "oak"], 2)] == made[:2]
    late = [begun_batch(store, caller=OAK).id for _ in range(2)]
    claimed = store.batches.claim("oak", ["ash", "oak"], 2)
    assert [each.id for each in claimed] == [*made[:2], late[0]]


def test_a_transfer_takes_a_batch_from_a_server_that_lacks_the_new_key(open_store, folder):
    old, new = open_store(), open_store()
    batch = begun_batch(old, caller=ASH)
    old.batches.claim("oak", ["ash"], 4)
    old.batches.add_result(batch.id, 1, b"1\n", None)
    assert new.transfer("ash", "oak") == {"files": 1, "batches": 1, "responses": 0}
    assert old.batches.claim("oak", ["ash"], 4) == []
    assert [each.tenant for each in new.batches.claim("oak", ["oak"], 4)] == ["oak"]
    assert read(new, new.batches.finish(batch.id).output_file_id, OAK) == b"1\n"
    assert sql(folder, "SELECT tenant FROM usage WHERE num_bytes") == [("oak",)]


def test_a_disabled_store_touches_nothing(open_store, folder):
    before = all_bytes(version_1.build(folder))
    store = open_store(is_disabled=True)
    with pytest.raises(DisabledError, match="--disable-storage"):
        store.files.add(ANONYMOUS, [b"a"], "a", "batch")
    with pytest.raises(DisabledError):
        store.responses.get(ME, version_1.RESPONSE_ID)
    assert all_bytes(folder) == before


@pytest.mark.parametrize("name", ["file", "file/store", "absent/store", "link", "theirs", "text"])
def test_a_folder_that_was_named_wrongly_stops_the_start(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "absent")
    for each in ("theirs", "text"):
        (tmp_path / each).mkdir()
    sql(tmp_path / "theirs", "CREATE TABLE trees (kind)")
    (tmp_path / "text" / "store.sqlite3").write_text("not a database" * 10)
    with pytest.raises(StartupError, match="--file-storage-path"):
        check_folder(tmp_path / name)


def test_a_good_folder_is_checked_without_a_trace(tmp_path):
    before = all_bytes(version_1.build(tmp_path / "old")), sorted(tmp_path.rglob("*"))
    for name in ("new", "old"):
        check_folder(tmp_path / name)
    assert (all_bytes(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_a_tenant_is_judged_by_its_own_share_and_by_what_it_stored(open_store, folder):
    add_turn(open_store(), None, "x" * 50_000, ASH)
    store = open_store(80_000, ["ash", "oak"])
    assert add_turn(store, None, "x", OAK)
    assert sql(folder, "SELECT num_bytes FROM usage WHERE tenant = 'oak'")[0][0] < 1024
