"""Each quantisation's memory and speed, over HTTP. Linux only.

Usage: python benchmarks/cpu/schemes.py [--model MODEL] [--only NAME ...] [flags of `sapwood serve`]

The model should be on disk already. Each scheme takes about 15 s on two cores.
"""

import argparse
import random
import statistics
import time

from server import Server

SCHEMES = {
    "bfloat16": {},
    "int8wo": {"torchao_config": "int8wo"},
    "w8a8_int8": {"quantization": "w8a8_int8"},
    "fp8wo": {"torchao_config": "fp8wo"},
    "fp8": {"quantization": "fp8"},
    **{f"int4wo-{size}": {"torchao_config": f"int4wo-{size}"} for size in (32, 64, 128, 256)},
    **{f"{kind} KV": {"kv_cache_dtype": kind} for kind in ("fp8_e4m3", "fp8_e5m2")},
}
# On a CPU, fp8 runs as fp8wo does.
TIMED = [name for name in SCHEMES if name != "fp8"]


def tokens_per_s(server: Server, num_requests: int, prompt_len: int, output_len: int) -> float:
    """Of whichever is longer, the prompts or the outputs."""
    prompts = [random.choices(range(100, 250), k=prompt_len) for _ in range(num_requests)]
    params = {"max_new_tokens": output_len, "temperature": 0, "ignore_eos": True}
    start_s = time.perf_counter()
    server.call("/generate", {"input_ids": prompts, "sampling_params": params})
    return num_requests * max(prompt_len, output_len) / (time.perf_counter() - start_s)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure each quantisation's memory and speed.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--only", nargs="+", choices=SCHEMES, default=TIMED)
    args, flags = parser.parse_known_args()
    lines = ["| Scheme | Start, s | Resident, MB | One request, tok/s | Prompt | 16 requests |"]
    for name in args.only:
        own = [f"--{key.replace('_', '-')}={value}" for key, value in SCHEMES[name].items()]
        start_s, server = time.perf_counter(), Server(args.model, [*own, *flags])
        try:
            server.await_first_token()
            cells = [time.perf_counter() - start_s, server.memory_mb("VmRSS")]
            cells.append(statistics.median(tokens_per_s(server, 1, 2, 32) for _ in range(3)))
            cells += [tokens_per_s(server, 1, 512, 1), tokens_per_s(server, 16, 2, 24)]
            lines.append(f"| {name} |" + "".join(f" {cell:.1f} |" for cell in cells))
        finally:
            server.process.terminate()
            server.process.wait()
    print(lines[0], "|---" * 6 + "|", *lines[1:], sep="\n")  # after the servers' banners


if __name__ == "__main__":
    main()
