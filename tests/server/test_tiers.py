"""A real server with a folder: what outlives a worker and a restart, and what it reports."""

import os
import random
import signal
import time

import pytest

from tests.server.running import Server, wait_until, worker_of
from tests.tiers.driving import entries_in

EXACT = ["--enable-deterministic-inference", "--enable-metrics"]


def generate(server, seed):
    prompt = random.Random(seed).choices(range(10, 40_000), k=300)
    params = {"max_new_tokens": 3, "temperature": 0, "ignore_eos": True}
    reply = server.post("/generate", input_ids=prompt, sampling_params=params, return_logprob=True)
    return reply["meta_info"]["output_token_logprobs"], reply["meta_info"]["cached_tokens"]


def settled(server, folder):
    assert server.http.post("/flush_cache?timeout=60").is_success
    return entries_in(folder)


@pytest.fixture(scope="module")
def restarted(model, tmp_path_factory):
    """The second on its folder, and what the first answered just before it stopped."""
    folder = tmp_path_factory.mktemp("cache")
    with Server(model, *EXACT, "--cache-dir", folder) as first:
        expected, num_cached = generate(first, 0)
        assert num_cached == 0
    with Server(model, *EXACT, "--cache-dir", folder) as second:
        yield second, folder, expected


def test_a_prefix_outlives_a_restart_and_shows_in_the_metrics(restarted):
    server, folder, expected = restarted
    assert f"Tiers     32 GiB in {folder}" in server.output
    assert generate(server, 0) == (expected, 288)
    hits = 'sglang:tier_cached_tokens_total{model_name="%s",tier="disk"} 288.0'
    assert (
        hits % server.http.get("/model_info").json()["model_path"]
        in server.http.get("/metrics").text
    )
    assert server.metrics()["num_store_failures_total"] == 0
    assert server.post("/page/state")["load"]["disk_hit_tokens"] == 288


@pytest.mark.parametrize(
    "path, fields, duration_s",
    [
        ("/v1/chat/completions", {}, 0),
        ("/v1/chat/completions", {"prompt_cache_retention": "24h"}, 86_400),
        ("/v1/chat/completions", {"prompt_cache_options": {"ttl": "30m"}}, 1800),
        ("/v1/chat/completions", {"prompt_cache_retention": "in_memory"}, None),
        ("/v1/messages", {"cache_control": {"type": "ephemeral"}}, 300),
        (
            "/v1/messages",
            {"system": [{"type": "text", "text": "Oak", "cache_control": {"ttl": "1h"}}]},
            3600,
        ),
    ],
)
def test_the_apis_ask_for_a_prompt_to_be_kept(restarted, path, fields, duration_s):
    server, folder, _ = restarted
    assert server.http.post("/clear_hicache_storage_backend").is_success
    assert not settled(server, folder)
    began_s, messages = time.time(), [{"role": "user", "content": "oak " * 100}]
    server.post(path, messages=messages, max_tokens=1, **fields)
    times_s = [each.stat().st_mtime for each in settled(server, folder)]
    assert bool(times_s) == (duration_s is not None)
    assert all(began_s - 1 < each - duration_s < time.time() + 2 for each in times_s)


def test_a_time_that_is_too_long_is_refused(restarted):
    body = {"messages": [{"role": "user", "content": "Oak"}], "max_tokens": 1}
    reply = restarted[0].http.post("/v1/messages", json=body | {"cache_control": {"ttl": "25h"}})
    assert reply.status_code == 400 and "cache_control.ttl" in reply.text


@pytest.mark.long
def test_a_prefix_outlives_a_lost_worker(restarted):
    server, folder, _ = restarted
    num_before = len(settled(server, folder))
    expected, _ = generate(server, 1)
    wait_until(lambda: len(entries_in(folder)) == num_before + 9)
    os.kill(worker_of(server), signal.SIGKILL)
    wait_until(lambda: "serving again" in server.output)
    assert generate(server, 1) == (expected, 288)


@pytest.mark.long
def test_replicas_share_a_folder(model, tmp_path):
    replicas = ["--dp-size", "2", "--load-balance-method", "round_robin"]
    with Server(model, *EXACT, *replicas, "--cache-dir", tmp_path) as server:
        expected, _ = generate(server, 0)
        wait_until(lambda: len(entries_in(tmp_path)) == 9)
        assert generate(server, 0) == (expected, 288)
        assert server.metrics()["num_store_failures_total"] == 0


@pytest.mark.long
def test_a_page_that_one_rank_lacks_is_recomputed_by_all(model, tmp_path):
    with Server(model, *EXACT, "--tp-size", "2", "--cache-dir", tmp_path) as server:
        expected, _ = generate(server, 0)
    with Server(model, *EXACT, "--tp-size", "2", "--cache-dir", tmp_path) as server:
        assert generate(server, 0) == (expected, 288)
        for index in range(18):  # nine pages of each rank
            wait_until(lambda: len(settled(server, tmp_path)) == 18)
            sorted(entries_in(tmp_path))[index].unlink()
            found, num_cached = generate(server, 0)
            assert found == expected and num_cached < 288
