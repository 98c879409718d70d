"""A server's start-up, memory, idle load, and time per token at two lengths of context. Linux only.

Usage: python benchmarks/cpu/server.py [--model MODEL] [flags of `sapwood serve` ...]

The model should be on disk already.
"""

import argparse
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import Request, urlopen

import torch

from sapwood.models.config import read_config
from sapwood.models.sizes import weight_bytes
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.execution.cache_layout import CacheLayout

CONTEXTS = [800, 8000]
OUTPUT_TOKENS = 64
IDLE_S = 10
MB = 1e6


class Server:
    def __init__(self, model: str, flags: list[str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        options = ["--device", "cpu", "--port", str(port), "--log-level", "warning"]
        options += ["--speculative-algorithm", "none", *flags]
        self.process = subprocess.Popen([sys.executable, "-m", "sapwood", "serve", model, *options])

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with urlopen(
            Request(self._url + path, data, {"Content-Type": "application/json"})
        ) as reply:
            return json.load(reply)

    def seconds_for(self, prompt: list[int], num_tokens: int) -> float:
        params = {"max_new_tokens": num_tokens, "temperature": 0, "ignore_eos": True}
        start_s = time.perf_counter()
        self.call("/generate", {"input_ids": prompt, "sampling_params": params})
        return time.perf_counter() - start_s

    def await_first_token(self) -> None:
        while self.process.poll() is None:
            try:
                self.seconds_for(list(range(100, 116)), 1)
                return
            except URLError:
                time.sleep(0.02)
        sys.exit("the server did not start")

    def read(self, name: str) -> list[str]:
        """A file of /proc, for the server and for its worker."""
        pid = self.process.pid
        children = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        return [Path(f"/proc/{p}/{name}").read_text() for p in (pid, *" ".join(children).split())]

    def memory_mb(self, field: str) -> float:
        kib = sum(int(text.partition(f"{field}:")[2].split()[0]) for text in self.read("status"))
        return kib * 1024 / MB

    def cpu_s(self) -> float:
        times = [text.rpartition(")")[2].split()[11:13] for text in self.read("stat")]
        return sum(int(ticks) for pair in times for ticks in pair) / os.sysconf("SC_CLK_TCK")


def report_memory(server: Server, model: str) -> None:
    info, config = server.call("/get_server_info"), read_config(ModelSettings(model))
    load = info["internal_states"][0]
    dtype = getattr(torch, info["dtype"])
    settings = ModelSettings(
        model, **{key: info[key] for key in ("quantization", "torchao_config")}
    )
    weights_mb = weight_bytes(config, settings, dtype) / MB
    token_bytes = CacheLayout.of(config, 32, dtype, torch.float32).page_bytes / 32
    kv_mb = (load["used_tokens"] + load["cached_tokens"]) * token_bytes / MB
    resident_mb = server.memory_mb("VmRSS")
    print(
        f"  resident {resident_mb:.0f} MB = weights {weights_mb:.0f} + KV {kv_mb:.0f} + "
        f"{resident_mb - weights_mb - kv_mb:.0f}; peak so far {server.memory_mb('VmHWM'):.0f} MB"
    )


def report_context(server: Server, length: int) -> None:
    prompt = random.choices(range(1000, 30000), k=length)
    prefill_s = server.seconds_for(prompt, 1)
    # The prompt is now cached, so each token of these costs one step.
    runs = [server.seconds_for(prompt, OUTPUT_TOKENS) for _ in range(3)]
    token_ms = 1e3 * statistics.median(runs) / OUTPUT_TOKENS
    print(f"context {length}: {token_ms:.1f} ms a token; prompt {length / prefill_s:.0f} tok/s")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure a server on the CPU.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args, flags = parser.parse_known_args()
    start_s, server = time.perf_counter(), Server(args.model, flags)
    try:
        server.await_first_token()
        print(f"first token {time.perf_counter() - start_s:.1f} s after starting")
        report_memory(server, args.model)
        for length in CONTEXTS:
            report_context(server, length)
            report_memory(server, args.model)
        used_s = server.cpu_s()
        time.sleep(IDLE_S)
        print(f"idle: {(server.cpu_s() - used_s) / IDLE_S:.1%} of a core")
    finally:
        server.process.terminate()
        server.process.wait()


if __name__ == "__main__":
    main()
