"""Stores of format 1."""

import fcntl
import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from sapwood.protocol.tenants import ANONYMOUS, Caller
from sapwood.storage.errors import DiskFullError, NotFoundError, StorageError
from sapwood.storage.store import Store
from tests.server.running import environment
from tests.storage import version_1
from tests.storage.disks import filled, small_disk
from tests.storage.storing import ME, all_bytes, read, sql

KILLED = """
import os, sys
from sapwood.storage import store, upgrade

def upgrade_and_die(connection, heir, real=upgrade.upgrade):
    connection.execute("PRAGMA cache_size = 1")  # so that its pages reach the disk
    real(connection, heir)
    os.kill(os.getpid(), 9)

upgrade.upgrade = upgrade_and_die
store.Store(sys.argv[1], 1 << 20, ["lost"]).purge()
"""


def assert_whole(store, caller=ME):
    assert read(store, version_1.FILE_ID, caller) == version_1.INPUT
    file = store.files.get(caller, version_1.FILE_ID)
    assert (file.filename, file.num_bytes) == ("trees.jsonl", len(version_1.INPUT))
    (batch,) = store.batches.claim(version_1.MODEL, [caller.tenant], 4)
    assert (batch.metadata, store.batches.answered_lines(batch.id)) == ({"wood": "old"}, {1})
    assert read(store, store.batches.finish(batch.id).output_file_id, caller) == version_1.RECORD
    stored = store.responses.with_input_items(caller, version_1.RESPONSE_ID)
    assert stored == (version_1.RESPONSE, version_1.INPUT_ITEMS)
    assert store.responses.get(caller, version_1.UNFINISHED_RESPONSE_ID)["status"] == "failed"


def test_it_opens_whole_for_the_first_tenant_alone(open_store, folder):
    version_1.build(folder)
    store = open_store(1 << 20, ["ash", "oak"])
    assert_whole(store, Caller("ash"))
    for each, caller in ((store, Caller("oak")), (open_store(), ME)):
        with pytest.raises(NotFoundError):
            each.responses.get(caller, version_1.RESPONSE_ID)


def test_it_gets_the_tables_of_a_new_one(open_store, folder, tmp_path):
    """So the schema cannot change without an upgrade."""
    old = version_1.build(tmp_path / "old")
    with closing(Store(old, 1 << 20)) as store:
        store.files.purge()
    open_store().files.add(ANONYMOUS, [], "empty", "batch")
    query = "SELECT name, sql FROM sqlite_master ORDER BY name"
    assert sql(old, query) == sql(folder, query)


def test_a_chain_keeps_each_turn_once_even_with_a_link_gone(open_store, folder):
    expected, items = {}, []
    with closing(sqlite3.connect(version_1.build(folder) / "store.sqlite3")) as old, old:
        for turn in range(100):
            items = [*items, {"text": f"<{turn}>" + "x" * 500}]
            made = {"id": f"resp_{turn}", "status": "completed", "output": [{"text": str(turn)}]}
            made["previous_response_id"] = f"resp_{turn - 1}"
            if turn != 50:
                expected[made["id"]] = made, items
                values = [made["id"], json.dumps(made).encode(), json.dumps(items).encode()]
                old.execute("INSERT INTO responses VALUES (?, 1, NULL, 0, ?, ?, x'41')", values)
            items = items + made["output"]
    size, store = len(all_bytes(folder)), open_store()
    assert {each: store.responses.with_input_items(ME, each) for each in expected} == expected
    assert store.responses.events(ME, "resp_7") == b"A"
    store.purge()
    assert len(all_bytes(folder)) < size / 3
    for each in expected:
        store.responses.delete(ME, each)
    assert b"x" * 20 not in all_bytes(folder)


def test_a_kill_leaves_it_as_it_was(open_store, folder):
    version_1.build(folder)
    assert (
        subprocess.run([sys.executable, "-c", KILLED, folder], env=environment()).returncode == -9
    )
    assert sql(folder, "PRAGMA user_version") == [(1,)]
    assert_whole(open_store())


def test_it_waits_for_an_older_server_to_stop(open_store, folder):
    (version_1.build(folder) / "servers").mkdir()
    store = open_store()
    with (folder / "servers" / version_1.DEAD_SERVER).open("wb") as life:
        fcntl.flock(life, fcntl.LOCK_EX)
        with pytest.raises(StorageError, match="older Sapwood"):
            store.purge()
        assert sql(folder, "PRAGMA user_version") == [(1,)]
    assert_whole(store)


@pytest.mark.parametrize("free_kb", [0, 40, 80])
@pytest.mark.parametrize("is_foreseen", [True, False])
def test_it_waits_for_room_on_the_disk(tmp_path, monkeypatch, free_kb, is_foreseen):
    with small_disk(tmp_path) as disk, closing(Store(disk / "store", 1 << 20)) as store:
        version_1.build(disk / "store")
        if not is_foreseen:
            monkeypatch.setattr("sapwood.storage.disk.check_space", lambda *_: None)
        with filled(disk, free_kb << 10), pytest.raises(DiskFullError):
            store.purge()
        assert_whole(store)
