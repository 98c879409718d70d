"""Who may see what is stored, and what a server does when it cannot store."""

import json
from contextlib import ExitStack

import pytest

from sapwood.storage.store import Store
from tests.server.running import Server, wait_until
from tests.server.stored.batching import URL, ended, records, request, start, when
from tests.storage import version_1
from tests.storage.disks import filled, small_disk
from tests.storage.storing import all_bytes, begun_batch, sql

ASH, OAK, ADMIN = "ash-key", "oak-key", "admin-key"
SHORT = {"input": "Hi", "max_output_tokens": 2}
RESPONSES = "/v1/responses"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return version_1.build(tmp_path_factory.mktemp("kept") / "store")


@pytest.fixture(scope="module")
def grove(model, folder):
    flags = ["--api-key", ASH, OAK, "--admin-api-key", ADMIN, "--file-storage-path", folder]
    with Server(model, *flags, "--served-model-name", version_1.MODEL) as server:
        yield server


@pytest.fixture
def holding(grove):
    def use(key):
        grove.http.headers["x-api-key"] = grove.openai.api_key = key
        return grove

    return use


def test_anothers_id_is_as_unknown_as_one_that_never_was(holding):
    output_id = ended(holding(ASH), version_1.BATCH_ID).output_file_id
    calls = [
        *((m, "/v1/files/ID", version_1.FILE_ID, None) for m in ("GET", "DELETE")),
        ("GET", "/v1/files/ID/content", output_id, None),
        ("POST", "/v1/batches", version_1.FILE_ID, {"input_file_id": "ID", "endpoint": URL}),
        ("GET", "/v1/batches/ID", version_1.BATCH_ID, None),
        ("POST", "/v1/batches/ID/cancel", version_1.BATCH_ID, None),
        *(
            (method, f"{RESPONSES}/ID{end}", version_1.RESPONSE_ID, None)
            for method, end in [
                *(("GET", each) for each in ("", "?stream=true", "/input_items")),
                *(("POST", "/cancel"), ("DELETE", "")),
            ]
        ),
        ("POST", RESPONSES, version_1.RESPONSE_ID, SHORT | {"previous_response_id": "ID"}),
    ]

    def outcome(key, method, path, given_id, body):
        content = json.dumps(body).replace("ID", given_id)
        reply = holding(key).http.request(method, path.replace("ID", given_id), content=content)
        return reply.status_code, reply.text.replace(given_id, "ID")

    for method, path, given_id, body in calls:
        foreign, unknown = (outcome(OAK, method, path, x, body) for x in (given_id, "absent"))
        assert foreign == unknown and foreign[0] == 404
        if method == "GET":
            assert 404 not in {outcome(x, method, path, given_id, body)[0] for x in (ASH, ADMIN)}
    for path in ("/v1/files", "/v1/batches"):
        ash, oak, admin = (holding(x).http.get(path).json()["data"] for x in (ASH, OAK, ADMIN))
        assert ash == admin and ash and not oak


def test_only_its_tenant_can_refer_to_an_item(holding):
    item = holding(ASH).openai.responses.create(input="Hi", max_output_tokens=2).output[0]
    body = SHORT | {"input": [{"type": "item_reference", "id": item.id}]}
    assert [holding(key).http.post(RESPONSES, json=body).status_code for key in (ASH, OAK)] == [
        200,
        404,
    ]


def test_a_batch_runs_as_its_tenant(holding):
    body = {"input_ids": [*range(200, 240)], "sampling_params": {"max_new_tokens": 1}}
    holding(ASH).post("/generate", **body)

    def cached_tokens(server):
        batch = start(server, [json.dumps({"custom_id": "a", "body": body})], "/generate")
        (record,) = records(server, ended(server, batch.id).output_file_id)
        return record["response"]["body"]["meta_info"]["cached_tokens"]

    assert [cached_tokens(holding(key)) for key in (OAK, ASH)] == [0, 39]


def test_a_deleted_response_is_gone_from_the_folder(holding, folder):
    made = holding(OAK).openai.responses.create(input="A whispered word", max_output_tokens=2)
    assert b"whispered" in all_bytes(folder)
    holding(OAK).openai.responses.delete(made.id)
    assert b"whispered" not in all_bytes(folder)


def test_a_key_is_rotated_under_a_running_batch(holding):
    holding(ADMIN).post("/pause_generation")
    batch = start(holding(OAK), [request("a"), request("b")])
    when(holding(OAK), batch.id, lambda batch: batch.status == "in_progress")
    for key, body, status in [
        (ASH, {"from_key": OAK, "to_key": ASH}, 403),
        (ADMIN, {"to_key": ASH}, 400),
        (ADMIN, {"from_key": OAK, "to_key": "mistyped"}, 400),
    ]:
        assert holding(key).http.post("/transfer_storage", json=body).status_code in (status, 403)
    assert holding(ADMIN).post_as_described("/transfer_storage", from_key=OAK, to_key=ASH)["files"]
    holding(ADMIN).post("/continue_generation")
    assert len(records(holding(ASH), ended(holding(ASH), batch.id).output_file_id)) == 2
    assert holding(OAK).http.get(f"/v1/batches/{batch.id}").status_code == 404


def test_a_batch_that_began_without_a_key_and_under_other_settings(holding, folder):
    other = Store(folder, 1 << 30)
    batch = begun_batch(other, version_1.MODEL)
    other.batches.set_provenance(batch.id, {"--dtype": "float16"})
    other.batches.add_result(batch.id, 1, b"{}\n", None)
    other.close()
    holding(ADMIN).post("/transfer_storage", from_key=None, to_key=OAK)
    path = f"/v1/batches/{batch.id}"
    wait_until(lambda: holding(OAK).http.get(path).json()["status"] == "failed")
    failed = holding(OAK).openai.batches.retrieve(batch.id)
    assert "--dtype: float16 then, float32 now" in failed.errors.data[0].message
    assert records(holding(OAK), failed.output_file_id) == [{}]


def test_without_storage_responses_are_answered_and_nothing_is_written(model, tmp_path):
    with Server(model, "--disable-storage", "--file-storage-path", tmp_path / "store") as server:
        for fields in ({}, {"store": True}):
            assert server.post(RESPONSES, **SHORT, **fields)["store"] is False
        refusals = [
            server.http.post(RESPONSES, json=SHORT | {"background": True}),
            server.http.post(RESPONSES, json=SHORT | {"previous_response_id": "resp_1"}),
            server.http.post("/v1/files", files={"file": ("a", b"{}")}),
            server.http.post("/v1/batches", json={"input_file_id": "a", "endpoint": URL}),
            server.http.get("/v1/files"),
        ]
        assert {(x.status_code, "--disable-storage" in x.text) for x in refusals} == {(400, True)}
    assert not list(tmp_path.iterdir())


def test_a_full_disk_stops_only_storing_and_leaves_nothing_unfinished(model, tmp_path):
    def assert_only_storing_is_refused():
        assert server.post(RESPONSES, **SHORT, store=False)["output"]
        for reply in (
            server.http.post(RESPONSES, json=SHORT | {"stream": True}),
            server.http.post("/v1/files", files={"file": ("a", bytes(10_000))}),
        ):
            assert reply.status_code == 503 and "disk is full" in reply.text

    with small_disk(tmp_path) as disk, ExitStack() as stack:
        folder = version_1.build(disk / "store")
        with filled(disk):
            server = stack.enter_context(Server(model, "--file-storage-path", folder))
            assert_only_storing_is_refused()
        api = server.openai.responses
        assert api.retrieve(version_1.RESPONSE_ID).output_text == "Oak."

        server.post("/pause_generation")
        with api.create(**SHORT, background=True, stream=True) as stream:
            made = next(stream).response
        batch = start(server, [request("a")])
        server.wait_for(num_running=0, num_waiting=2)
        with filled(disk):
            server.post("/continue_generation")
            wait_until(lambda: api.retrieve(made.id).status != "in_progress")
            failed = api.retrieve(made.id)
            assert "disk is full" in failed.error.message and failed.output_text
            assert list(api.retrieve(made.id, stream=True))[-1].type == "response.failed"
            assert "disk is full" in ended(server, batch.id).errors.data[0].message
            assert_only_storing_is_refused()
        query = "SELECT 1 FROM responses WHERE id = '{}' AND owner IS NULL UNION ALL "
        query += "SELECT 1 FROM batches WHERE id = '{}' AND is_finished"
        wait_until(lambda: len(sql(folder, query.format(made.id, batch.id))) == 2)
        assert api.retrieve(made.id) == failed
