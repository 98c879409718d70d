"""What the holders of different keys can learn of each other, and do to each other."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from sapwood.protocol.tenants import tenant_of
from tests.engine.jobs import job_of
from tests.server.replies import CHAT, COMPLETIONS, PROMPTS
from tests.server.running import Server

ASH, OAK, ADMIN = "ash-key", "oak-key", "admin-key"
GREEDY = {"max_new_tokens": 24, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def grove(model):
    flags = ["--api-key", ASH, OAK, "--admin-api-key", ADMIN, "--shutdown-timeout", 0]
    with Server(model, *flags) as server:
        server.http.headers["x-api-key"] = ADMIN
        yield server
    assert not any(key in server.output for key in (ASH, OAK, ADMIN))


@pytest.fixture
def post(grove):
    def send(key, path, **body):
        return grove.http.post(path, json=body, headers={"x-api-key": key})

    return send


def test_no_prefix_and_no_draft_is_shared(post):
    def meta_info(key):
        body = {"input_ids": [*range(100, 160)], "sampling_params": GREEDY}
        return post(key, "/generate", **body).json()["meta_info"]

    first, other, again = map(meta_info, (ASH, OAK, ASH))
    assert [each["cached_tokens"] for each in (first, other, again)] == [0, 0, 59]
    assert other["spec_verify_ct"] == first["spec_verify_ct"] > again["spec_verify_ct"]


def test_a_tenant_that_fills_the_queue_leaves_the_other_its_share(grove, post):
    def limit(count):
        grove.post("/set_internal_state", server_args={"max_queued_requests": count})

    one = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
    limit(2)
    grove.post("/pause_generation", mode="in_place")
    with ThreadPoolExecutor() as pool:
        try:
            flood = pool.submit(post, ASH, "/generate", **one | {"input_ids": [[5]] * 300})
            grove.wait_for(num_running=0, num_waiting=300)
            assert post(ASH, "/generate", **one).status_code == 429
            other = pool.submit(post, OAK, "/generate", **one)
            grove.wait_for(num_running=0, num_waiting=301)
            assert post(OAK, "/generate", **one).status_code == 429
        finally:
            grove.post("/continue_generation")
            limit(16384)
    assert flood.result().status_code == other.result().status_code == 200


def test_without_keys_one_program_does_not_wait_for_anothers_line(server):
    """Of the last two, which have one prompt, the one that gets in first finds nothing cached."""

    def send(program, token_id):
        body = {"input_ids": [token_id] * 40, "sampling_params": {"max_new_tokens": 1}}
        reply = server.http.post("/generate", json=body, headers={"user-agent": program})
        return reply.json()["meta_info"]["cached_tokens"]

    replies = []
    server.post("/pause_generation", mode="in_place")
    with ThreadPoolExecutor(4) as pool:
        try:
            for call in ("batch", 701), ("batch", 702), ("batch", 703), ("chat", 703):
                replies.append(pool.submit(send, *call))
                server.wait_for(num_running=0, num_waiting=len(replies))
        finally:
            server.post("/continue_generation")
    assert [each.result() > 16 for each in replies] == [False, False, True, False]


def test_no_salt_leads_to_anothers_cache_unless_the_operator_shares_it():
    def salt(tenant, given=None, **settings):
        body = {"input_ids": [5], "cache_salt": given}
        return job_of(body, tenant=tenant, **settings).prompts[0].request.cache_salt

    ash, oak = tenant_of(ASH), tenant_of(OAK)
    assert len({salt(ash), salt(oak), salt(""), salt("", ash), salt("", salt(ash))}) == 5
    assert salt(ash, share_cache=True) == salt(oak, share_cache=True) == salt("")
    assert salt(ash, "own", share_cache=True) != salt(oak, share_cache=True)


def test_a_session_is_its_tenants_alone(post):
    def go_on(key, **session):
        body = {"text": "Oak", "rid": "turn", "sampling_params": {"max_new_tokens": 0}}
        reply = post(key, "/generate", **body, session_params={"id": "talk", **session})
        return reply.json()["meta_info"]["finish_reason"]["type"]

    assert post(ASH, "/open_session", session_id="talk").is_success
    assert (go_on(ASH), go_on(OAK)) == ("length", "abort")
    assert post(OAK, "/open_session", session_id="talk").is_success  # so the name tells nothing
    assert go_on(OAK, rid="turn") == "abort"
    post(OAK, "/close_session", session_id="talk")
    assert go_on(ASH, rid="turn") == "length"


def test_a_tenant_aborts_only_its_own(grove, post):
    grove.post("/pause_generation")
    with ThreadPoolExecutor() as pool:
        try:
            replies = [
                pool.submit(post, key, "/generate", text="Oak", rid="r") for key in (ASH, OAK)
            ]
            grove.wait_for(num_running=0, num_waiting=2)
            for body in {"rid": "r"}, {"rid": "r", "prefix": True}, {"abort_all": True}:
                assert post(ASH, "/abort_request", **body).is_success
            assert replies[0].result().json()["meta_info"]["finish_reason"]["type"] == "abort"
            assert grove.load()["num_waiting"] == 1
            post(ADMIN, "/abort_request", rid="r")
            assert replies[1].result().json()["meta_info"]["finish_reason"]["type"] == "abort"
        finally:
            grove.post("/continue_generation")


def test_the_page_shows_a_tenant_only_its_own(grove, post):
    assert grove.http.post("/flush_cache?timeout=60").is_success
    post(ASH, "/generate", input_ids=[7] * 77, sampling_params={"max_new_tokens": 1})
    ash, everyone = (post(key, "/page/state").json() for key in (ASH, ADMIN))
    for state in ash, everyone:
        assert state["visits"][-1]["num_tokens"] == 77 and state["cache"]["branches"]
    number = ash["visits"][-1]["number"]
    post(ASH, "/page/state", chosen=number)
    oak = post(OAK, "/page/state", chosen=number).json()
    assert number not in [each["number"] for each in [*oak["visits"], oak["departure"]] if each]
    assert (oak["cache"]["branches"], oak["cache"]["num_left_out"]) == ([], 0)


def test_at_shutdown_what_has_not_begun_gets_a_503(grove, post):
    """It stops the server, so it comes last."""
    bodies = {
        **{path: PROMPTS[path] for path in (CHAT, COMPLETIONS)},
        "/generate": {"text": "Oak"},
        "/v1/responses": {"input": "Oak"},
        "/v1/messages": PROMPTS[CHAT] | {"max_tokens": 4},
    }
    grove.post("/pause_generation")
    with ThreadPoolExecutor(2 * len(bodies)) as pool:
        replies = [
            pool.submit(post, ASH, path, **body, stream=stream)
            for path, body in bodies.items()
            for stream in (False, True)
        ]
        grove.wait_for(num_running=0, num_waiting=len(replies))
        grove.process.send_signal(signal.SIGTERM)
        outcomes = [
            (each.result().status_code, "retry-after" in each.result().headers) for each in replies
        ]
    assert outcomes == [(503, True)] * len(replies)
    assert grove.process.wait(30) == 0
