"""Things to store, and ways to look at what a folder really holds."""

import sqlite3
import subprocess
from contextlib import closing

from sapwood.protocol.tenants import ANONYMOUS, Caller
from sapwood.storage.batches import StoredBatch
from sapwood.storage.folder import new_id

ME = Caller()
US = [ANONYMOUS]


def sql(folder, statement):
    with closing(sqlite3.connect(folder / "store.sqlite3")) as connection, connection:
        return connection.execute(statement).fetchall()


def all_bytes(folder):
    """By another process, since closing a file here would drop SQLite's locks on it."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != "reserve"]
    return subprocess.run(["cat", *paths], check=True, capture_output=True).stdout


def begun_batch(store, model="oak", caller=ME):
    file = store.files.add(caller.tenant, [b"{}\n" * 3], "in.jsonl", "batch")
    batch = StoredBatch(
        id=new_id("batch_"), model=model, endpoint="", input_file_id=file.id, completion_window=""
    )
    store.batches.add(caller, batch)
    store.batches.begin(batch.id, 3)
    return batch


def read(store, file_id, caller=ME):
    with store.files.open(caller, file_id) as file:
        return file.read()


def response(status="completed", text="", **fields):
    return {"id": new_id("resp_"), "status": status, "output": [{"text": text}], **fields}


def add_turn(store, previous_id, text, caller=ME, **fields):
    """As the route does it. Returns the id, and the whole input."""
    items = []
    if previous_id:
        previous, items = store.responses.with_input_items(caller, previous_id)
        items += previous["output"]
    items.append({"text": text})
    made = response(text=text, previous_response_id=previous_id, **fields)
    store.responses.add(caller.tenant, made, items)
    return made["id"], items
