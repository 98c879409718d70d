"""Chains of responses, and what is left in the folder after a deletion."""

import random
import re
import sqlite3
from contextlib import closing

import pytest

from sapwood.protocol.tenants import ANONYMOUS, Caller
from sapwood.storage.errors import NotFoundError
from sapwood.storage.rows import insert, padded
from tests.storage import version_1
from tests.storage.storing import ME, add_turn, all_bytes, begun_batch, response


def marks_in(data):
    return set(re.findall(rb"<\d+>", data))


@pytest.mark.parametrize("page_bytes", [1024, 4096])
def test_sqlite_leaves_no_copy_of_a_padded_row(tmp_path, page_bytes):
    rng, live = random.Random(0), []
    with closing(sqlite3.connect(tmp_path / "rows", isolation_level=None)) as connection:
        connection.executescript(
            f"PRAGMA page_size = {page_bytes}; PRAGMA secure_delete = ON; PRAGMA synchronous = OFF;"
            "CREATE TABLE trees (id INTEGER PRIMARY KEY, num_bytes, lead, text, tail)"
        )
        for _ in range(40):
            connection.execute("BEGIN")
            for row_id in rng.sample(range(10**12), 200):
                text = b"<%d>" % row_id * rng.randrange(1, page_bytes // 40)
                insert(connection, "trees", {"id": row_id} | padded(connection, text=text * 2))
                live.append(row_id)
            for _ in range(190):
                gone = live.pop(rng.randrange(len(live)))
                connection.execute("DELETE FROM trees WHERE id = ?", [gone])
            connection.execute("COMMIT")
            assert marks_in(all_bytes(tmp_path)) == {b"<%d>" % each for each in live}


@pytest.mark.parametrize("is_upgraded", [False, True])  # whose pages are larger
def test_the_folder_holds_just_the_text_that_responses_still_need(open_store, folder, is_upgraded):
    if is_upgraded:
        version_1.build(folder)
    store, rng, inputs = open_store(1 << 30), random.Random(0), {}
    for step in range(400):
        if inputs and rng.random() < 0.45:
            del inputs[gone := rng.choice(list(inputs))]
            store.responses.delete(ME, gone)
            if step % 8 == 0:
                assert marks_in(all_bytes(folder)) == marks_in(repr(inputs).encode())
        else:
            previous_id = rng.choice(list(inputs)) if inputs and rng.random() < 0.3 else None
            made_id, items = add_turn(store, previous_id, f"<{step}>" * rng.randrange(4, 120))
            inputs[made_id] = items
    assert {each: store.responses.with_input_items(ME, each)[1] for each in inputs} == inputs


def test_a_deleted_link_leaves_its_items_for_later_turns_and_nothing_else(open_store, folder):
    store = open_store()
    first, _ = add_turn(store, None, "<1>", instructions="<0>")
    second, items = add_turn(store, first, "<2>")
    store.responses.delete(ME, first)
    with pytest.raises(NotFoundError):
        store.responses.get(ME, first)
    assert store.responses.with_input_items(ME, second)[1] == items
    assert marks_in(all_bytes(folder)) == {b"<1>", b"<2>"}
    store.responses.delete(ME, second)
    assert not marks_in(all_bytes(folder))

    # This one was being generated meanwhile.
    store.responses.add(ANONYMOUS, late := response(previous_response_id=second), items)
    assert store.responses.with_input_items(ME, late["id"]) == (late, items)


def test_no_chain_crosses_tenants(open_store, folder):
    store, admin = open_store(), Caller("admin", sees_all=True)
    first, _ = add_turn(store, None, "<1>")
    second, items = add_turn(store, first, "<2>", admin)
    store.responses.delete(ME, first)
    assert store.responses.with_input_items(admin, second)[1] == items
    store.responses.delete(admin, second)
    assert not marks_in(all_bytes(folder))


def test_a_deleted_output_leaves_no_result_behind(open_store, folder):
    store = open_store(1 << 30)
    ours, other = begun_batch(store), begun_batch(store)
    for line in range(1, 200):
        store.batches.add_result(ours.id, line, b"<%d>" % line * line, None)
        store.batches.add_result(other.id, line, b"-" * line, None)
    store.files.delete(ME, store.batches.finish(ours.id).output_file_id)
    assert not marks_in(all_bytes(folder))


def test_a_store_grows_with_the_text_of_a_chain(open_store, folder):
    store, last, sizes = open_store(1 << 30), None, []
    for _ in range(2):
        for _ in range(200):
            last, _ = add_turn(store, last, "A few words. " * 4)
        store.close()
        sizes.append(len(all_bytes(folder)))
    assert sizes[1] < 2 * sizes[0] < 1 << 20
