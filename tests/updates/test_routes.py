"""A trainer's day with a real server."""

import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save, save_file

from tests.models.driving import stored
from tests.server.running import Server, wait_until, worker_of
from tests.server.stored import batching
from tests.updates.replies import GREEDY, PROMPT, assert_made_by
from tests.updates.trainer import running_trainer

NORM = "model.norm.weight"
FILE = "model.safetensors"


@contextmanager
def serving(checkpoints, *flags):
    flags = *flags, "--enable-weight-updates", "--load-dirs", checkpoints.old.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        with Server(checkpoints.old, "--skip-tokenizer-init", *flags) as server:
            yield server


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((1, 1), id="alone"),
        pytest.param((2, 2), id="ranks and replicas", marks=pytest.mark.long),
    ],
)
def started(request, checkpoints):
    with serving(checkpoints, "--tp", request.param[0], "--dp", request.param[1]) as server:
        server.num_ranks = request.param[0] * request.param[1]
        yield server


@pytest.fixture
def server(started):
    started.post("/update_weights_from_disk", model_path="old", weight_version="old")
    return started


def generate(server, **params):
    body = {"input_ids": PROMPT, "sampling_params": GREEDY | params, "return_logprob": True}
    return server.post("/generate", **body)


def assert_serves(server, folder, version=None):
    """Its prompts have nothing in common, so every replica gets one."""
    prompts = [PROMPT, PROMPT[::-1]]
    replies = server.post(
        "/generate", input_ids=prompts, sampling_params=GREEDY, return_logprob=True
    )
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_made_by(folder, reply, prompt)
        assert reply["meta_info"]["weight_version"] == (version or folder.name)


def refused(server, path, **request):
    response = server.http.post(path, **request)
    assert response.status_code == 400 and response.json()["success"] is False
    return response.json()["message"]


def test_from_disk(server, checkpoints):
    assert_serves(server, checkpoints.old)
    reply = server.post("/update_weights", model_path=str(checkpoints.new), weight_version="new")
    assert (reply["success"], reply["num_paused_requests"]) == (True, 0)
    assert_serves(server, checkpoints.new)
    info = server.http.get("/model_info").json()
    assert info["model_path"] == info["served_model_name"] == str(checkpoints.new)
    for name, x in stored(checkpoints.new).items():
        assert server.post("/get_weights_by_name", name=name) == x[:100].tolist()


def test_a_renamed_model_is_listed_and_runs_batches(server, checkpoints):
    server.post("/update_weights", model_path=str(checkpoints.new))
    assert [model.id for model in server.openai.models.list()] == [str(checkpoints.new)]
    body = {"prompt": None, "max_tokens": None, "temperature": None, "input_ids": PROMPT}
    line = batching.request("oak", "/generate", **body, sampling_params=GREEDY)
    batch = batching.ended(server, batching.start(server, [line], "/generate").id)
    assert batch.request_counts.completed == 1


def test_from_a_body_of_safetensors(server, checkpoints):
    assert_serves(server, checkpoints.old)
    content = (checkpoints.new / FILE).read_bytes()
    path = "/update_weights_from_tensor?weight_version=new&flush_cache=True"
    assert server.http.post(path, content=content).json()["success"]
    assert_serves(server, checkpoints.new)


def test_from_a_trainers_broadcasts(server, checkpoints, tmp_path):
    path = "/update_weights_from_distributed"
    with running_trainer(1 + server.num_ranks) as trainer:
        assert server.post("/init_weights_update_group", **trainer.joining)["success"]
        save_file(stored(checkpoints.new) | {"a stranger": torch.ones(3)}, tmp_path / "bad")
        assert "a stranger" in refused(server, path, json=trainer.broadcast(tmp_path / "bad"))
        assert_serves(server, checkpoints.old)

        server.post(path, **trainer.broadcast(checkpoints.new / FILE), weight_version="new")
        assert_serves(server, checkpoints.new)

        save_file({NORM: torch.full([64], 2, dtype=torch.bfloat16)}, tmp_path / "one")
        trainer.broadcast(tmp_path / "one")
        one = {"name": NORM, "dtype": "bfloat16", "shape": [64]}
        server.post(path, **one)
    assert "a broadcast failed" in refused(server, path, json=one)  # the trainer has gone
    assert "no such group" in refused(server, path, json=one)
    assert server.post("/get_weights_by_name", name=NORM, truncate_size=2) == [2, 2]


def test_refusals_leave_the_old_weights_serving(server, checkpoints, tmp_path):
    (checkpoints.old.parent / "empty").mkdir(exist_ok=True)
    for path, body, message in [
        ("/update_weights", {"model_path": "empty"}, "model_path: "),
        ("/update_weights", {"model_path": str(tmp_path)}, "--load-dirs"),
        ("/update_weights", {"model_path": ".."}, "--load-dirs"),
        ("/update_weights", {"model_path": "new", "load_format": "dummy"}, "load_format"),
        ("/update_weights", {"model_path": "new", "weight_version": 7}, "weight_version"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["gAQ="]}, "safetensors"),
        ("/update_weights_from_distributed", {"names": [NORM], "dtypes": []}, "dtypes"),
        ("/update_weights_from_distributed", {"name": NORM, "dtype": "load"}, "dtypes"),
        ("/update_weights_from_distributed", {"load_format": "flattened_bucket"}, "load_format"),
        ("/init_weights_update_group", {"master_address": "127.0.0.1"}, "master_port"),
        ("/get_weights_by_name", {"name": "oak"}, "no tensor 'oak'"),
        ("/release_memory_occupation", {"tags": ["oak"]}, "tags"),
    ]:
        assert message in refused(server, path, json=body)
    assert server.http.get("/release_memory_occupation").status_code == 400  # a page's <img>
    for content, message in [
        (pickle.dumps({NORM: [0.0] * 64}), "never read"),
        (save({NORM: torch.ones(64, dtype=torch.int8)}), "use bfloat16"),
        (save(stored(checkpoints.new) | {NORM: torch.ones(63)}), "[63]"),
    ]:
        assert message in refused(server, "/update_weights_from_tensor", content=content)
    assert_serves(server, checkpoints.old)


def test_earlier_requests_end_on_the_old_weights_and_later_ones_wait(server, checkpoints):
    endless = {"input_ids": PROMPT, "sampling_params": GREEDY | {"max_new_tokens": 8000}}
    with ThreadPoolExecutor() as pool:
        earlier = pool.submit(server.post, "/generate", **endless, rid="oak", return_logprob=True)
        server.wait_for(num_running=1)
        update = pool.submit(server.post, "/update_weights", model_path="new", weight_version="new")
        later = [pool.submit(generate, server)]

        def one_is_held():
            """Until the barrier closes, each waits for a step at most, and then ends."""
            if later[-1].done():
                later.append(pool.submit(generate, server))
            before = server.load()
            wait_until(lambda: server.load()["num_steps"] > before["num_steps"] + 3)
            return before["num_waiting"] and server.load()["num_waiting"]

        wait_until(one_is_held)
        assert not update.done()
        server.http.post("/abort_request", json={"rid": "oak"})
    assert update.result()["num_paused_requests"] == 1
    for folder, reply in zip(checkpoints, (earlier.result(), later[-1].result()), strict=True):
        assert reply["meta_info"]["weight_version"] == folder.name
        assert_made_by(folder, reply)


def test_a_paused_request_goes_on_with_the_new_weights_and_no_old_kv(server, checkpoints):
    with ThreadPoolExecutor() as pool:
        paused = pool.submit(generate, server, max_new_tokens=8000)
        server.wait_for(num_running=1)
        server.post("/pause_generation", mode="in_place")
        reply = server.post("/update_weights", model_path="new", weight_version="new")
        assert reply["num_paused_requests"] == 1
        steps = server.load()["num_steps"]
        server.post("/continue_generation")
        wait_until(lambda: server.load()["num_steps"] > steps + 20)
        server.post("/update_weights", model_path="old", abort_all_requests=True)
    output, meta = paused.result()["output_ids"], paused.result()["meta_info"]
    assert (meta["weight_version"], meta["finish_reason"]["type"]) == ("new", "abort")
    last = {"output_token_logprobs": meta["output_token_logprobs"][-3:]}
    tail = {"output_ids": output[-3:], "meta_info": last}
    assert_made_by(checkpoints.new, tail, PROMPT + output[:-3])


def test_requests_wait_while_memory_is_released(server, checkpoints):
    server.post("/release_memory_occupation")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(generate, server)
        server.wait_for(num_running=0, num_waiting=1)
        assert "released" in refused(server, "/update_weights", json={"model_path": "new"})
        server.post("/resume_memory_occupation", tags=["weights"])
        server.post("/update_weights", model_path="new", weight_version="new")
        server.post("/continue_generation")
        server.wait_for(num_running=0, num_waiting=1)
        server.post("/resume_memory_occupation", tags=["kv_cache"])
    assert_made_by(checkpoints.new, waiting.result())
    assert waiting.result()["meta_info"]["weight_version"] == "new"


@pytest.mark.long
def test_a_replacement_reads_the_update_again_or_does_not_serve(checkpoints):
    with serving(checkpoints) as server:
        server.post("/update_weights", model_path="new", weight_version="new")
        os.kill(first := worker_of(server), signal.SIGKILL)
        wait_until(lambda: worker_of(server) not in (None, first))
        wait_until(lambda: server.http.get("/health").is_success, 180)
        assert_serves(server, checkpoints.new)

        server.http.post("/update_weights_from_tensor", content=save({NORM: torch.ones(64)}))
        os.kill(worker_of(server), signal.SIGKILL)
        assert server.process.wait(60) == 1 and "updated from tensors" in server.output
