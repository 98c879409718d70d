"""The gaps in a stream while a long prompt is read, and a short request's wait behind that prompt.

    python benchmarks/gaps.py HuggingFaceTB/SmolLM2-360M-Instruct --length 3000

It is `stall` of `sapwood bench`, at a size for a CPU.
"""

import argparse
import asyncio
import random
import statistics
import time
from itertools import pairwise

import sapwood


async def token_times(engine: sapwood.Engine, length: int, num_new: int, times: list) -> None:
    """Adds when it was sent to `times`, and then when each token came."""
    ids = [random.randrange(10, 10_000) for _ in range(length)]
    params = {"max_new_tokens": num_new, "ignore_eos": True}
    times.append(time.perf_counter())
    async for _ in await engine.async_generate(input_ids=ids, sampling_params=params, stream=True):
        times.append(time.perf_counter())


async def measure(engine: sapwood.Engine, length: int) -> None:
    stream, long, short = [], [], []
    streaming = asyncio.create_task(token_times(engine, 32, 4000, stream))
    while len(stream) < 40:
        await asyncio.sleep(0.05)
    alone = [later - earlier for earlier, later in pairwise(stream[1:])]
    first = len(stream) - 1
    reading = asyncio.create_task(token_times(engine, length, 1, long))
    await asyncio.sleep(1)
    await asyncio.gather(reading, token_times(engine, 3, 1, short))
    streaming.cancel()
    gaps = [later - earlier for earlier, later in pairwise(stream[first:])]
    print(f"Gap alone          {1e3 * statistics.median(alone):.0f} ms")
    print(
        f"Gap beside it      {1e3 * statistics.median(gaps):.0f} ms, at most {1e3 * max(gaps):.0f}"
    )
    print(f"The short request  {1e3 * (short[1] - short[0]):.0f} ms")
    print(
        f"The long prompt    {long[1] - long[0]:.1f} s, beside {len(gaps)} of the stream's tokens"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--length", type=int, default=3000, help="Of the long prompt.")
    args = parser.parse_args()
    with sapwood.Engine(args.model, speculative_algorithm="none") as engine:
        asyncio.run(measure(engine, args.length))


if __name__ == "__main__":
    main()
