"""The processor time that a server's own process spends on a chat request, and on a streamed token.

    python benchmarks/host.py HuggingFaceTB/SmolLM2-135M-Instruct

The model is cut to one layer of random weights, so that tokens come quickly. Its worker is another
process, and is not counted. Needs Linux.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import httpx

ROUNDS, REQUESTS, STREAMS, TOKENS = 3, 300, 2, 1000
MESSAGES = [
    {"role": role, "content": f"Turn {turn}: which trees keep their leaves in winter, and why?"}
    for turn, role in enumerate(["system", *["user", "assistant"] * 4, "user"])
]
ROUTES = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/messages": {"messages": MESSAGES[1:], "system": MESSAGES[0]["content"]},
    "/v1/responses": {"input": MESSAGES, "store": False},
}


def spent_s(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(http: httpx.Client, pid: int, path: str, count: int, tokens: int) -> float:
    """Seconds for each of `count` streams of that many tokens."""
    limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
    body = ROUTES[path] | {limit: tokens, "stream": True, "ignore_eos": True, "temperature": 1}
    before_s = spent_s(pid)
    for _ in range(count):
        http.post(path, json=body).raise_for_status()
    return (spent_s(pid) - before_s) / count


def main(model: str) -> None:
    serve = [sys.executable, "-m", "sapwood", "serve", model, "--load-format", "dummy"]
    serve += ["--json-model-override-args", json.dumps({"num_hidden_layers": 1})]
    serve += ["--port", "0", "--log-level", "warning", "--speculative-algorithm", "none"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url = next(x.split()[2] for x in server.stdout or () if x.startswith("Ready at "))
            with httpx.Client(base_url=url, timeout=60) as http:
                for path in ROUTES:
                    request_s, stream_s = (
                        statistics.median(
                            measure(http, server.pid, path, *sizes) for _ in range(ROUNDS)
                        )
                        for sizes in ((REQUESTS, 1), (STREAMS, TOKENS))
                    )
                    token_s = (stream_s - request_s) / (TOKENS - 1)
                    figures = f"{request_s * 1e3:.2f} ms a request, {token_s * 1e6:.0f} µs a token"
                    print(f"{path:22} {figures}")
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
