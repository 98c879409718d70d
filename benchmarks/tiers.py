"""Times the cache's lower tiers, through the public `Engine`.

    python benchmarks/tiers.py host benchmarks/shapes/llama-3.1-8b --load-format dummy
    python benchmarks/tiers.py cost benchmarks/shapes/llama-3.1-8b --load-format dummy
    python benchmarks/tiers.py restart HuggingFaceTB/SmolLM2-135M-Instruct

`host` times the first token on a prefix that is computed, and then on one that has left the device.
`cost` runs work with no reuse on a full pool, in turn with and without the host tier. `restart`
times the first token on a prefix in a new engine, without and with the folder that the last left.
"""

import argparse
import math
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from sapwood import Engine
from sapwood.bench.workloads import Workload, build

NO_REUSE = "8x4096+1", "32x1024+48"


def run(engine: Engine, work: Workload) -> tuple[float, int]:
    """Seconds, and the tokens that were cached."""
    sampling = [{"max_new_tokens": count, "ignore_eos": True} for count in work.new_tokens]
    began_s = time.perf_counter()
    replies = engine.generate(input_ids=work.prompts, sampling_params=sampling)
    return time.perf_counter() - began_s, sum(x["meta_info"]["cached_tokens"] for x in replies)


def start(args: argparse.Namespace, **settings: object) -> Engine:
    engine = Engine(
        model_path=args.model,
        load_format=args.load_format,
        skip_tokenizer_init=True,
        speculative_algorithm="none",
        **settings,
    )
    run(engine, build("1x8+2"))
    return engine


def count(engine: Engine, name: str) -> int:
    return engine.get_server_info()["internal_states"][0][name]


def prefix(length: int, seed: int) -> Workload:
    """With a short question after it."""
    return build(f"1x{length + 16}+1", seed=seed)


def host(args: argparse.Namespace) -> None:
    length = args.tokens or 32_000
    pool = {"max_total_tokens": length * 3 // 2}
    with start(args, **pool, host_cache_gb=args.host_cache_gb) as engine:
        prefixes = [prefix(length, seed) for seed in range(3)]  # each has left by its turn
        cold_s = statistics.median(run(engine, each)[0] for each in prefixes)
        print(f"{length} tokens computed: {cold_s * 1e3:.0f} ms", flush=True)
        for work in prefixes * 2:
            time.sleep(0.2)  # as between two turns
            before = count(engine, "host_hit_tokens")
            seconds, cached = run(engine, work)
            loaded = count(engine, "host_hit_tokens") - before
            gain = f"{seconds * 1e3:.0f} ms, {cold_s / seconds:.1f} times as fast"
            print(f"{cached} cached, {loaded} of them on the host: {gain}", flush=True)


def cost(args: argparse.Namespace) -> None:
    """A pool must hold eight steps, as a default one does, for pages to leave a step ahead."""
    num_tokens = args.tokens or 80_000
    with ThreadPoolExecutor() as threads, ExitStack() as running:
        starting = [
            threads.submit(start, args, max_total_tokens=num_tokens, host_cache_gb=gb)
            for gb in (0, args.host_cache_gb)
        ]
        engines = [running.enter_context(each.result()) for each in starting]
        for engine in engines:
            run(engine, build(f"{num_tokens // 1024}x1024+1", seed=args.runs))  # fills its pool
        for name in args.workloads:
            costs = []
            for seed in range(args.runs):
                before = count(engines[1], "host_tokens")
                order = reversed if seed % 2 else list  # neither always finds the card warmer
                times_s = [run(each, build(name, seed=seed))[0] for each in order(engines)]
                plain_s, tiered_s = order(times_s)
                state = "grows" if count(engines[1], "host_tokens") > before else "is full"
                print(f"  {plain_s:.3f} s without the host tier, {tiered_s:.3f} while it {state}")
                costs.append(tiered_s / plain_s - 1)
            error = statistics.stdev(costs) / math.sqrt(len(costs))
            print(f"{name}: {statistics.mean(costs):+.2%} ± {error:.2%}", flush=True)


def restart(args: argparse.Namespace) -> None:
    for seed in range(args.runs):
        work = prefix(args.tokens or 4000, seed)
        with start(args) as engine:
            cold_s, _ = run(engine, work)
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            with start(args, cache_dir=folder) as engine:
                writing_s, _ = run(engine, work)
            for path in Path(folder).glob("*/*/*"):  # so that they are read from the disk itself
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with start(args, cache_dir=folder) as engine:
                warm_s, cached = run(engine, work)
        print(
            f"no folder {cold_s:.3f} s, an empty one {writing_s:.3f} s, after a restart "
            f"{warm_s:.3f} s with {cached} cached: {cold_s / warm_s:.1f} times as fast",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["host", "cost", "restart"])
    parser.add_argument("model")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--tokens", type=int, help="32,000 in a prefix, 80,000 in a pool, or 4,000")
    parser.add_argument("--host-cache-gb", type=float, default=24)
    parser.add_argument("--runs", type=int, default=6)
    parser.add_argument("--workloads", nargs="*", default=NO_REUSE)
    parser.add_argument("--folder", help="in which `restart` makes its own")
    args = parser.parse_args()
    {"host": host, "cost": cost, "restart": restart}[args.what](args)


if __name__ == "__main__":
    main()
