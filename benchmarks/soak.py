"""Mixed, broken and abandoned requests against a small KV cache. Linux only.

Usage: python benchmarks/soak.py [--model MODEL] [--requests N] [--seed N] [flags of `serve` ...]

Fails unless every reply is as it should be, no page is lost, memory stays within 10%, and a greedy
canary gets the same answer afterwards. The model needs a chat template. Needs httpx.
"""

import argparse
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

POOL_TOKENS = 1024  # a few requests fill it, so that others wait or are preempted
NUM_CLIENTS = 16
WARM_SHARE = 0.1  # memory is first read after this share of the requests
MAX_GROWTH = 0.1
LAST_CHUNK = b"\r\n0\r\n\r\n"

WORDS = ["oak", "ash", "elm", "yew", "grows", "falls", "by", "the", "river", "森", "🌲", "7", "\n"]
PATTERN = "(oak|ash|森)[0-9]{1,3} (yes|no)"
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["oak", "ash"]}, "old": {"type": "boolean"}},
    "required": ["kind", "old"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "plant", "parameters": SCHEMA}}
JUNK = [-1, 2**70, 1e308, "", "oak", [], [[]], [None], {"a": {}}, True]

Body = dict[str, Any]


def prompt(rng: random.Random) -> str:
    """Prompts share their starts, so that the cache holds a tree."""
    start = random.Random(rng.randrange(4)).choices(WORDS, k=rng.choice([2, 30, 90]))
    return " ".join(start + rng.choices(WORDS, k=rng.randint(1, 12)))


def sampling(rng: random.Random) -> Body:
    extras = {
        "top_p": 0.8,
        "top_k": 5,
        "min_p": 0.1,
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.2,
        "logit_bias": {"42": 5},
        "stop": ["e", " t"],
        "n": 3,
    }
    return {"temperature": rng.choice([0, 0.7, 1.5]), **dict(rng.sample([*extras.items()], 2))}


def native(rng: random.Random) -> tuple[str, Body]:
    params = sampling(rng) | {"max_new_tokens": rng.choice([0, 1, 8, 40])}
    text = prompt(rng) if rng.random() < 0.8 else [prompt(rng), prompt(rng)]
    body = {"text": text, "sampling_params": params, "cache_salt": rng.choice([None, None, "a"])}
    if rng.random() < 0.3:
        start = rng.choice([-1, 0])
        body |= {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": start}
    return "/generate", body


def constrained(rng: random.Random) -> tuple[str, Body]:
    constraint = rng.choice([{"regex": PATTERN}, {"json_schema": json.dumps(SCHEMA)}])
    params = constraint | {"max_new_tokens": rng.choice([3, 60])}
    return "/generate", {"text": prompt(rng), "sampling_params": params}


def completion(rng: random.Random) -> tuple[str, Body]:
    body = {"prompt": prompt(rng), "max_tokens": rng.choice([1, 16]), "echo": rng.random() < 0.2}
    return "/v1/completions", body | sampling(rng) | {"logprobs": rng.choice([None, 1])}


def conversation(rng: random.Random) -> Body:
    messages = [{"role": "user", "content": prompt(rng)}]
    return {"model": "any", "messages": messages, "max_tokens": rng.choice([4, 40])}


def chat(rng: random.Random) -> tuple[str, Body]:
    return "/v1/chat/completions", conversation(rng) | sampling(rng)


def tool_call(rng: random.Random) -> tuple[str, Body]:
    choice = rng.choice(["auto", "required", {"type": "function", "function": {"name": "plant"}}])
    return "/v1/chat/completions", conversation(rng) | {"tools": [TOOL], "tool_choice": choice}


def message(rng: random.Random) -> tuple[str, Body]:
    return "/v1/messages", conversation(rng)


def any_request(rng: random.Random) -> tuple[str, Body]:
    kinds = [native, constrained, completion, chat, tool_call, message]
    path, body = rng.choices(kinds, [4, 2, 2, 2, 1, 1])[0](rng)
    return path, body | {"stream": rng.random() < 0.5}


def send_good(http: httpx.Client, rng: random.Random) -> None:
    path, body = any_request(rng)
    response = http.post(path, json=body)
    assert response.status_code == 200, f"{response.status_code} {response.text}"
    last = check_reply(response)
    params = body.get("sampling_params", {})
    if params.keys() & {"regex", "json_schema"}:
        is_whole = last["meta_info"]["finish_reason"]["type"] == "stop"
        if is_whole and "regex" in params:
            assert re.fullmatch(PATTERN, last["text"]), last["text"]
        elif is_whole:
            assert json.loads(last["text"]).keys() == {"kind", "old"}, last["text"]


def check_reply(response: httpx.Response) -> Any:
    """A 200 must hold no failure either. Returns its last value."""
    texts = [response.text]
    if response.headers["content-type"].startswith("text/event-stream"):
        texts = re.findall(r"^data: (.*)$", response.text, re.MULTILINE)
        assert texts[-1] == "[DONE]" or "message_stop" in texts[-1], "the stream was cut"
    values = [json.loads(text) for text in texts if text != "[DONE]"]
    for text, value in zip(texts, values, strict=False):
        assert "error" not in value and '"status_code":5' not in text, text
    return values[-1]


def send_odd(http: httpx.Client, rng: random.Random) -> None:
    """One field holds junk, which may happen to be valid."""
    path, body = any_request(rng)
    holder = rng.choice([body, body.get("sampling_params", body)])
    holder[rng.choice(sorted(holder))] = rng.choice(JUNK)
    response = http.post(path, json=body)
    assert response.status_code in (200, 400), f"{response.status_code} {response.text}"
    if response.status_code == 200:
        check_reply(response)


def send_broken(http: httpx.Client, rng: random.Random) -> None:
    path, body = any_request(rng)
    whole = json.dumps(body).encode()
    too_long = "oak " * 2 * POOL_TOKENS
    path, content = rng.choice(
        [
            (path, whole[: rng.randrange(len(whole))]),
            (path, b"\xff" + rng.randbytes(50)),
            (path, b'{"a":' + b"[" * 5000),
            ("/generate", json.dumps({"text": too_long})),
            ("/generate", json.dumps({"input_ids": [5, 2**31 - 1]})),
            ("/generate", json.dumps({"text": "a", "sampling_params": {"regex": "([a-"}})),
        ]
    )
    response = http.post(path, content=content)
    assert response.status_code == 400, f"{response.status_code} {response.text}"


def send_and_leave(http: httpx.Client, rng: random.Random) -> None:
    """Leaves within the body, in the queue, or while tokens flow."""
    path, body = any_request(rng)
    if path == "/generate":
        body["sampling_params"] |= {"max_new_tokens": 600, "ignore_eos": True}
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
    with socket.create_connection((http.base_url.host, http.base_url.port), 600) as connection:
        is_cut = rng.random() < 0.2
        connection.sendall(head.encode() + content[: len(content) // (1 + is_cut)])
        if body["stream"] and not is_cut and rng.random() < 0.5:
            start = connection.recv(4096)
            assert start.startswith(b"HTTP/1.1 200")
            if not start.endswith(LAST_CHUNK):  # or it would wait until the idle connection closes
                connection.recv(4096)
        else:
            time.sleep(rng.choice([0, 0.01, 0.1]))


SENDERS: dict[Callable[[httpx.Client, random.Random], None], int] = {
    send_good: 12,
    send_odd: 2,
    send_broken: 2,
    send_and_leave: 4,
}


def send_all(http: httpx.Client, numbers: range, seed: int) -> list[str]:
    """Returns the faults. A request depends only on its number and the seed."""

    def send(number: int) -> str | None:
        rng = random.Random(f"{seed} {number}")
        (sender,) = rng.choices([*SENDERS], [*SENDERS.values()])
        try:
            sender(http, rng)
        except (AssertionError, ValueError, LookupError, OSError, httpx.HTTPError) as error:
            return f"request {number}, {sender.__name__}: {error!r:.300}"
        return None

    with ThreadPoolExecutor(NUM_CLIENTS) as pool:
        return list(filter(None, pool.map(send, numbers)))


def canary(http: httpx.Client) -> list[int]:
    http.post("/flush_cache", params={"timeout": 120}).raise_for_status()
    params = {"max_new_tokens": 24, "temperature": 0, "ignore_eos": True}
    reply = http.post("/generate", json={"text": "The oldest oak", "sampling_params": params})
    return list(reply.raise_for_status().json()["output_ids"])


def process_ids(pid: int) -> list[int]:
    """The server's, its workers', and that of the process that vets grammars."""
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if stat.read_text().rpartition(")")[2].split()[1] == str(pid):
                children.append(int(stat.parent.name))
        except OSError:
            continue  # it has just ended
    return [pid, *children]


def resident_mb(pids: list[int]) -> float:
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
    return sum(int(status.partition("VmRSS:")[2].split()[0]) for status in statuses) / 1024


def soak(http: httpx.Client, pid: int, num_requests: int, seed: int) -> list[str]:
    """Returns what went wrong."""
    answer, num_warm = canary(http), int(num_requests * WARM_SHARE)
    # The first grammar starts a process.
    http.post("/generate", json=constrained(random.Random(seed))[1]).raise_for_status()
    pids = process_ids(pid)
    faults = send_all(http, range(num_warm), seed)
    before_mb = resident_mb(pids)
    faults += send_all(http, range(num_warm, num_requests), seed)
    if process_ids(pid) != pids:
        return [*faults, "a process was lost"]
    after_mb = resident_mb(pids)
    print(f"Resident memory went from {before_mb:.0f} MB to {after_mb:.0f} MB")
    if after_mb > before_mb * (1 + MAX_GROWTH):
        faults.append("memory grew")
    if canary(http) != answer:
        faults.append("the canary's answer changed")
    http.post("/flush_cache", params={"timeout": 120}).raise_for_status()
    info = http.get("/server_info").json()
    if {each["free_tokens"] for each in info["internal_states"]} != {info["max_total_num_tokens"]}:
        faults.append("pages were lost")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "sapwood", "serve", args.model, "--port", "0"]
    command += ["--max-total-tokens", str(POOL_TOKENS), "--log-level", "warning"]
    with tempfile.TemporaryDirectory() as folder:
        command += ["--enable-metrics", "--file-storage-path", folder, *flags]
        server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        try:
            ready = (line.split()[2] for line in server.stdout or () if line.startswith("Ready at"))
            url = next(ready, None) or sys.exit("the server did not start")
            start_s = time.monotonic()
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as http:
                faults = soak(http, server.pid, args.requests, args.seed)
        finally:
            server.terminate()
            server.wait()
    print(*faults[:50], sep="\n", end="\n" * bool(faults))
    print(f"{args.requests} requests in {time.monotonic() - start_s:.0f} s, {len(faults)} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
