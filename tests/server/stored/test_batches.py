import openai
import pytest
from openai.types import FileObject

from sapwood.server.stored.batch_work import MAX_REQUESTS
from sapwood.server.stored.runner import MAX_ATTEMPTS
from tests.server.running import wait_until
from tests.server.stored.batching import URL, ended, records, request, start, texts, when

ENDLESS = {"max_tokens": 2000, "ignore_eos": True}


def test_a_file_is_kept_as_it_came(server):
    files, content = server.openai.files, bytes(range(256)) * 5000
    lifetime = {"anchor": "created_at", "seconds": 3600}
    file = files.create(file=("../森.jsonl", content), purpose="batch", expires_after=lifetime)
    FileObject.model_validate(file.to_dict())
    assert (file.bytes, file.filename) == (len(content), "../森.jsonl")
    assert file.expires_at == file.created_at + 3600
    assert (files.retrieve(file.id), files.content(file.id).content) == (file, content)
    assert files.delete(file.id).deleted
    for method in (files.retrieve, files.content, files.delete):
        with pytest.raises(openai.NotFoundError):
            method(file.id)


def test_files_can_be_deleted_as_they_are_listed(server):
    files = server.openai.files
    ids = [files.create(file=("a", b""), purpose="batch").id for _ in range(3)]
    assert [file.id for file in files.list(order="asc", purpose="batch", limit=2)][-3:] == ids
    assert [files.delete(file.id).id for file in files.list(limit=2)][:3] == ids[::-1]
    assert files.list().data == []


@pytest.mark.parametrize(
    ("sent", "param"),
    [
        ({"json": {}}, "body"),
        ({"content": b"junk", "headers": {"content-type": "multipart/form-data"}}, "body"),
        (
            {"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=a"}},
            "body",
        ),
        ({"files": [("file", b"a"), ("file", b"b")]}, "body"),
        ({"files": {"other": b"a"}}, "file"),
        ({"files": {"file": b"a"}, "data": {"purpose": "fine-tune"}}, "purpose"),
        ({"files": {"file": b"a"}, "data": {"expires_after[seconds]": "x"}}, "expires_after"),
    ],
)
def test_a_bad_upload_is_refused(shared_server, sent, param):
    response = shared_server.http.post("/v1/files", **sent)
    assert (response.status_code, response.json()["param"]) == (400, param)


def test_a_saved_file_with_bad_lines_gives_the_results_of_a_clean_one(server):
    good = [request(name) for name in "abc"]
    clean = ended(server, start(server, good, metadata={"a": "b"}).id)
    assert (clean.status, clean.error_file_id, clean.metadata) == ("completed", None, {"a": "b"})
    expected = texts(records(server, clean.output_file_id))
    alone = server.post(URL, prompt="Tree a 森", max_tokens=3, temperature=0)
    assert expected[0] == ("a", alone["choices"][0]["text"])

    lines = [good[0], "", "{oops", good[1], request("hot", temperature=-1), good[2]]
    batch = ended(server, start(server, "\r\n".join(lines).encode("utf-16")).id)
    assert batch.request_counts.to_dict() == {"total": 5, "completed": 3, "failed": 2}
    assert texts(records(server, batch.output_file_id)) == expected
    broken, hot = records(server, batch.error_file_id)
    assert broken["error"]["message"].startswith("line 3: ")
    assert (hot["custom_id"], hot["response"]["status_code"]) == ("hot", 400)
    assert [(x.line, x.param) for x in batch.errors.data] == [(3, "request"), (5, "temperature")]
    assert [each.id for each in server.openai.batches.list(limit=1)][:2] == [batch.id, clean.id]
    with pytest.raises(openai.BadRequestError, match="already completed"):
        server.openai.batches.cancel(batch.id)


@pytest.mark.parametrize(
    ("url", "body", "key"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "choices"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 2, "max_tokens": None}, "output"),
        ("/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 3}}, "output_ids"),
    ],
)
def test_other_endpoints(server, url, body, key):
    batch = ended(server, start(server, [request("a", url, prompt=None, **body)], url).id)
    (record,) = records(server, batch.output_file_id)
    assert isinstance(record["response"]["body"][key], list)


@pytest.mark.parametrize(
    ("content", "code"),
    [(b"\xef\xbb\xbf\r\n", "empty_file"), (b"{}\n" * (MAX_REQUESTS + 1), "too_many_requests")],
    ids=["empty", "long"],
)
def test_a_batch_may_fail_as_a_whole(server, content, code):
    batch = ended(server, start(server, content).id)
    assert (batch.status, [error.code for error in batch.errors.data]) == ("failed", [code])


def test_a_bad_batch_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="endpoint"):
        start(server, [], "/v1/moderations")
    with pytest.raises(openai.NotFoundError):
        server.openai.batches.create(input_file_id="../x", endpoint=URL, completion_window="24h")


def test_a_batch_leaves_room_for_clients_and_keeps_its_results_when_cancelled(server):
    lines = [request("quick"), *(request(str(place), **ENDLESS) for place in range(20))]
    batch = start(server, lines)
    when(server, batch.id, lambda batch: batch.request_counts.completed)
    server.openai.files.delete(batch.input_file_id)
    server.wait_for(num_running=3)  # of 4, and none waiting
    server.post(URL, prompt="Me first", max_tokens=2)

    assert server.openai.batches.cancel(batch.id).status == "cancelling"
    batch = ended(server, batch.id)
    kept = records(server, batch.output_file_id)
    assert (batch.status, kept[0]["custom_id"]) == ("cancelled", "quick")
    assert batch.request_counts.completed == len(kept) < len(lines)


def test_a_client_overtakes_a_line_that_fills_the_engine(server):
    batch = start(server, [request("crowd", n=12, **ENDLESS)])
    server.wait_for(num_running=4, num_waiting=8)
    server.post(URL, prompt="Me first", max_tokens=2)
    assert server.load()["num_waiting"] >= 4  # in its turn, it would have left none waiting
    server.openai.batches.cancel(batch.id)
    assert ended(server, batch.id).output_file_id is None


def test_an_aborted_line_is_tried_again_and_never_passes_for_an_answer(server):
    batch = start(
        server, [request("doomed", rid="doomed", max_tokens=7000, ignore_eos=True), request("fine")]
    )
    for _ in range(MAX_ATTEMPTS - 1):
        wait_until(lambda: server.load()["num_running"])
        server.http.post("/abort_request", json={"rid": "doomed"})
    assert not server.openai.batches.retrieve(batch.id).request_counts.failed

    def has_ended(batch):
        server.http.post("/abort_request", json={"rid": "doomed"})
        return batch.status == "completed"

    batch = when(server, batch.id, has_ended)
    assert [(error.line, error.code) for error in batch.errors.data] == [(1, "server_error")]
    assert [each["custom_id"] for each in records(server, batch.output_file_id)] == ["fine"]


def test_a_native_line_is_read_as_its_route_reads_it(server):
    bodies = [{"max_tokens": 2, "ignore_eos": True}, {"typical_p": 0.5}]
    idle = {"prompt": None, "max_tokens": None, "text": "Oak"}
    lines = [request(str(n), "/generate", **idle | each) for n, each in enumerate(bodies)]
    batch = ended(server, start(server, lines, "/generate").id)
    assert [(each.line, each.param) for each in batch.errors.data] == [(2, "typical_p")]
    record = server.http.get(f"/v1/files/{batch.output_file_id}/content").json()
    assert len(record["response"]["body"]["output_ids"]) == 2
