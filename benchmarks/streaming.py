"""Streams a workload's text over HTTP from a model shape, to set beside `sapwood bench SHAPE`.

    python benchmarks/streaming.py benchmarks/shapes/llama-3.1-8b --workloads batch

A shape has no tokenizer, so this makes one in which every id is a word: each token then costs the
server a detokenizing and an event, as a real model's would. Other flags go to `sapwood bench`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, decoders, models

SAPWOOD = [sys.executable, "-m", "sapwood"]


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    words = {f"Ġw{token_id}": token_id for token_id in range(vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="Ġw0"))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def main(shape: str, *bench_flags: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads(Path(shape, "config.json").read_text())
        write_tokenizer(Path(folder), config.get("text_config", config)["vocab_size"])
        serve = [*SAPWOOD, "serve", shape, "--load-format", "dummy", "--tokenizer-path", folder]
        serve += ["--port", "0", "--log-level", "warning", "--speculative-algorithm", "none"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            try:
                for line in server.stdout or ():
                    print(line, end="", flush=True)
                    if line.startswith("Ready at "):
                        url = line.split()[2]
                        return subprocess.call([*SAPWOOD, "bench", "--url", url, *bench_flags])
                return 1
            finally:
                server.terminate()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
