"""Makes batches and reads their results, through the SDK."""

import json

from openai.types import Batch

from tests.server.running import wait_until

URL = "/v1/completions"


def request(custom_id, url=URL, **body):
    body = {"prompt": f"Tree {custom_id} 森", "max_tokens": 3, "temperature": 0} | body
    body = {name: value for name, value in body.items() if value is not None}
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(line, ensure_ascii=False)


def start(server, content, endpoint=URL, **fields):
    content = content if isinstance(content, bytes) else "\n".join([*content, ""]).encode()
    file = server.openai.files.create(file=("in.jsonl", content), purpose="batch")
    return server.openai.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields
    )


def when(server, batch_id, condition):
    def reached():
        batch = Batch.model_validate(server.http.get(f"/v1/batches/{batch_id}").json())
        return condition(batch) and batch

    return wait_until(reached, timeout_s=180)


def ended(server, batch_id):
    return when(server, batch_id, lambda x: x.status in ("completed", "failed", "cancelled"))


def records(server, file_id):
    return list(map(json.loads, server.openai.files.content(file_id).text.splitlines()))


def texts(records):
    return [(x["custom_id"], x["response"]["body"]["choices"][0]["text"]) for x in records]
