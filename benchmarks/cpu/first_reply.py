"""The time from `sapwood serve` to the first token of a chat's reply.

Usage: python benchmarks/cpu/first_reply.py [--runs N] MODEL [MODEL ...]

The models should be on disk already. The first run of each fills the page cache, and is left out.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import time
from urllib.error import URLError
from urllib.request import Request, urlopen

CHAT = {"messages": [{"role": "user", "content": "Name a tree."}], "max_tokens": 1}
POLL_S = 0.02


def seconds_to_reply(model: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, headers = f"http://127.0.0.1:{port}", {"Content-Type": "application/json"}
    request = Request(f"{url}/v1/chat/completions", json.dumps(CHAT).encode(), headers)
    command = [sys.executable, "-m", "sapwood", "serve", model, "--port", str(port)]
    command += ["--device", "cpu", "--log-level", "error"]
    start_s = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                try:
                    urlopen(request).close()
                    return time.perf_counter() - start_s
                except (URLError, ConnectionError):
                    time.sleep(POLL_S)
            sys.exit("the server did not start")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a server's start on the CPU.")
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    for model in args.models:
        _, *runs = (seconds_to_reply(model) for _ in range(1 + args.runs))
        spread = f"{min(runs):.2f} to {max(runs):.2f}"
        print(f"{model}: {statistics.median(runs):.2f} s ({spread})", flush=True)


if __name__ == "__main__":
    main()
