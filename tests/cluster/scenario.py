"""The manual's command with two replicas, and a user's day with it. `test_ray` isolates it."""

import os
import random
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import openai

from tests.server.running import events_of, status_of, wait_until

URL, KEY = "http://127.0.0.1:8000", "acorn"
# The `serve` command, without the dashboard's dozen processes.
SERVE = "import ray.serve.scripts; ray.init(include_dashboard=False); ray.serve.scripts.cli()"
http = httpx.Client(base_url=URL, timeout=240, headers={"x-api-key": KEY}, trust_env=False)


def workers():
    """This namespace holds no process but those of the test."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [int(path.parent.name)] * ("sapwood.worker" in path.read_text())
    return sorted(found)


def body(prompt, num_tokens, **fields):
    params = {"max_new_tokens": num_tokens, "ignore_eos": True, "temperature": 0}
    return {"input_ids": prompt, "sampling_params": params, **fields}


def generate(prompt, num_tokens):
    return http.post("/generate", json=body(prompt, num_tokens)).raise_for_status().json()


def both_serve():
    """A replica that has never seen a prompt has no step to show, beyond its warm-up."""
    with suppress(httpx.HTTPError):
        generate([5], 1 + random.randrange(9))
        loads = [http.get("/server_info").raise_for_status().json() for _ in range(4)]
        return len({each["internal_states"][0]["num_steps"] for each in loads}) == 2


def check_routes():
    client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0)
    chat = {"model": "m", "messages": [{"role": "user", "content": "Oak?"}], "temperature": 0}
    whole = client.chat.completions.create(**chat, max_tokens=20).choices[0].message.content
    chunks = client.chat.completions.create(**chat, max_tokens=20, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole != ""
    assert http.get("/v1/models", headers={"x-api-key": "wrong"}).status_code == 401
    refused = http.post("/generate", content=b"{", headers={"x-request-id": "oak"})
    assert (refused.status_code, refused.headers["x-request-id"]) == (400, "oak")
    assert http.post("/generate", content=b" " * (2 << 20)).status_code == 413
    for path in "/flush_cache", "/open_session", "/v1/batches":
        assert http.post(path).status_code == 404


def num_running():
    loads = [http.get("/server_info").json()["internal_states"][0] for _ in range(6)]
    return sum(each["num_running"] for each in loads)


def check_leaving():
    """It streams as it runs, and stops when its client leaves."""
    with http.stream("POST", "/generate", json=body([6], 8000, stream=True)) as response:
        lines = response.iter_lines()
        assert '"finish_reason":null' in next(lines)
    wait_until(lambda: not num_running())
    infos = [http.get("/server_info").json() for _ in range(4)]
    assert all(each["internal_states"][0]["num_steps"] < 8000 for each in infos)


def converse(seed):
    """The share of the later turns' history that was cached."""
    rng, history, num_known, num_cached = random.Random(seed), [], 0, 0
    for _ in range(5):
        num_known += len(history)
        history += rng.choices(range(10, 40_000), k=60)
        reply = generate(history, 8)
        num_cached += reply["meta_info"]["cached_tokens"]
        history += reply["output_ids"]
    return num_cached / num_known


def check_kill(victim):
    """Both workers stand still meanwhile, so that the kill finds requests on each."""
    prompts = [[100 + place] * 30 for place in range(8)]
    expected = [generate(prompt, 12)["output_ids"] for prompt in prompts]
    streams = [
        http.send(http.build_request("POST", "/generate", json=request), stream=True)
        for request in (body([place], 1500, stream=True) for place in (7, 8))
    ]
    pids = workers()
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(len(prompts) + 2) as pool:
        texts = [pool.submit(lambda each=each: each.read().decode()) for each in streams]
        replies = [pool.submit(generate, prompt, 12) for prompt in prompts]
        with suppress(TimeoutError):
            replies[0].result(5)
        os.kill(victim(pids[0]), signal.SIGKILL)
        os.kill(pids[1], signal.SIGCONT)
        assert [reply.result()["output_ids"] for reply in replies] == expected
        ends = [events_of(text.result())[-1] for text in texts]
    assert sorted("error" in end for end in ends) == [False, True], ends
    wait_until(lambda: status_of(pids[0]) is None)
    wait_until(both_serve, timeout_s=240)
    assert len(workers()) == 2


def start(model, *settings):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    manual = (Path(__file__).parents[2] / "docs" / "parallel.md").read_text()
    _, *command = re.search(r"^serve run [^#\n]*", manual, re.MULTILINE)[0].split()
    command = [f"model_path={model}" if "model_path=" in each else each for each in command]
    extra = [f"api_key={KEY}", "max_body_mb=1", "dtype=float32", "max_total_tokens=16384"]
    extra += ["device=cpu", "incremental_streaming_output=true"]
    server = subprocess.Popen([sys.executable, "-c", SERVE, *command, *extra, *settings])
    wait_until(lambda: server.poll() is not None or both_serve(), timeout_s=300)
    assert server.poll() is None


def sharing(model, cache_url):
    """Turns go to each replica in turn, and find what the other has computed."""
    start(model, f"cache_url={cache_url}", "load_balance_method=round_robin")
    assert sum(map(converse, range(4))) / 4 > 0.75
    loads = [http.get("/server_info").json()["internal_states"][0] for _ in range(4)]
    assert all(each["remote_hit_tokens"] for each in loads)


def main(model):
    start(model)
    check_routes()
    check_leaving()
    with ThreadPoolExecutor(8) as pool:
        shares = list(pool.map(converse, range(16)))
    print(f"Of conversations' histories, {sum(shares) / len(shares):.1%} was cached")
    assert sum(shares) / len(shares) > 0.9
    check_kill(victim=lambda worker: status_of(worker)[1])  # Ray's actor
    check_kill(victim=lambda worker: worker)


if __name__ == "__main__":
    (sharing if sys.argv[2:] else main)(*sys.argv[1:])
