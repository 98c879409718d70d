"""Builds a store of format version 1, with none of today's code. Never edit what it writes."""

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

MODEL = "grove/tiny"
FILE_ID = "file-18000000000000000123456789abcdef01234567"
BATCH_ID = "batch_18000000000000010123456789abcdef01234567"
RESPONSE_ID = "resp_18000000000000020123456789abcdef01234567"
UNFINISHED_RESPONSE_ID = "resp_18000000000000030123456789abcdef01234567"
DEAD_SERVER = "server-17000000000000000123456789abcdef01234567"

INPUT = b"""\
{"custom_id": "oak", "body": {"prompt": "Oaks", "max_tokens": 2}}
{"custom_id": "ash", "body": {"prompt": "Ashes", "max_tokens": 2}}
"""
RECORD = (
    b'{"id":"batch_req_1","custom_id":"oak","response":{"status_code":200,'
    b'"request_id":"batch_req_1","body":{"choices":[{"text":" grow slowly"}]}},"error":null}\n'
)
BATCH = {
    "id": BATCH_ID,
    "model": MODEL,
    "endpoint": "/v1/completions",
    "input_file_id": FILE_ID,
    "completion_window": "24h",
    "metadata": {"wood": "old"},
    "output_lifetime_s": None,
    "status": "in_progress",
    "request_counts": {"total": 2, "completed": 1, "failed": 0},
    "errors": [],
    "output_file_id": None,
    "error_file_id": None,
    "created_at": 1729382256,
    "in_progress_at": 1729382257,
    **dict.fromkeys(("cancelling_at", "completed_at", "failed_at", "cancelled_at")),
}
ITEM = {"type": "message", "status": "completed"}
INPUT_ITEMS = [
    ITEM | {"id": "msg_1", "role": "user", "content": [{"type": "input_text", "text": "A tree?"}]}
]
ANSWER = {"type": "output_text", "text": "Oak.", "annotations": [], "logprobs": []}
RESPONSE = {
    "id": RESPONSE_ID,
    "object": "response",
    "created_at": 1729382256,
    "status": "completed",
    "model": MODEL,
    "output": [ITEM | {"id": "msg_2", "role": "assistant", "content": [ANSWER]}],
    "background": False,
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
}


def build(folder):
    """Its server was killed halfway through a batch, and through a background response."""
    (folder / "files").mkdir(parents=True)
    (folder / "files" / FILE_ID).write_bytes(INPUT)
    batch, items = json.dumps(BATCH).encode(), json.dumps(INPUT_ITEMS).encode()
    rows = [
        ("files", FILE_ID, 1729382255, None, "trees.jsonl", "batch", len(INPUT)),
        ("batches", BATCH_ID, MODEL, FILE_ID, 0, DEAD_SERVER, batch, len(batch)),
        ("results", BATCH_ID, 1, 0, len(RECORD), RECORD),
    ]
    unfinished = {"id": UNFINISHED_RESPONSE_ID, "status": "in_progress", "background": True}
    for response, owner in ((RESPONSE, None), (RESPONSE | unfinished, DEAD_SERVER)):
        blob, today = json.dumps(response).encode(), int(time.time())  # or it would have expired
        rows.append(
            ("responses", response["id"], today, owner, len(blob + items), blob, items, None)
        )
    with closing(sqlite3.connect(folder / "store.sqlite3")) as connection, connection:
        connection.executescript(Path(__file__).with_suffix(".sql").read_text())
        for table, *values in rows:
            connection.execute(
                f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", values
            )
    return folder
