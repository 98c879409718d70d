"""Times Sapwood's GPU kernels beside cuBLAS, cuDNN and FlashInfer, on Llama-3.1-8B's shapes.

    python benchmarks/kernels.py [--flashinfer fa2,fa3]

Each figure is microseconds a call: the median of five replays of a CUDA graph that makes the call
on enough different copies of the data to defeat the L2 cache.
"""

import argparse
import random
import statistics
from array import array
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sapwood.kernels.cuda.attention import TritonAttention
from sapwood.kernels.cuda.launch import Card, Launcher
from sapwood.kernels.cuda.ops import TritonOps
from sapwood.kernels.interface import Attention, Heads, LayerCache, StepLimits
from sapwood.protocol.plan import Plan, offsets_of
from sapwood.scheduler.groups import MAX_CHUNK_TOKENS, find_groups

DEVICE = torch.device("cuda")
HEADS = Heads(32, 8, 128)
PAGE_SIZE = 64
LAYER_MATRICES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
# Each sequence's length, the tokens it computes, and the leading tokens that all share.
ATTENTION_CASES = {
    "1 decoding at 400": ([400], 1, 0),
    "1 decoding at 32,000": ([32_000], 1, 0),
    "256 decoding at 1,024": ([1024] * 256, 1, 0),
    "256 decoding at 100 to 1,600": (random.Random(0).choices(range(100, 1600), k=256), 1, 0),
    "256 decoding at 4,096 shared + 192": ([4288] * 256, 1, 4096),
    "2 prompts of 4,096": ([4096] * 2, 4096, 0),
}


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def time_us(calls: list[Callable[[], object]]) -> float:
    for call in calls:
        call()
    calls = calls * -(-16 // len(calls))  # enough that launching the graph does not count
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    times_ms = []
    for _ in range(6):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times_ms.append(start.elapsed_time(end))
    return 1000 * statistics.median(times_ms[1:]) / len(calls)


def products(launch: Launcher) -> None:
    weights = [randn(*shape) for _ in range(4) for shape in LAYER_MATRICES]
    for num_rows in 1, 8, 32, 64, 128:
        inputs = {width: randn(num_rows, width) for _, width in LAYER_MATRICES}
        row = {}
        for name, linear in ("Sapwood", TritonOps(launch).linear), ("cuBLAS", F.linear):
            calls = [partial(linear, inputs[weight.shape[1]], weight) for weight in weights]
            row[name] = len(LAYER_MATRICES) * time_us(calls)
        show(f"a layer's four products, {num_rows} rows", row)


def make_plan(lengths: list[int], count: int, num_shared: int) -> Plan:
    tables, num_pages = [], (shared_pages := num_shared // PAGE_SIZE)
    for length in lengths:
        first, num_pages = num_pages, num_pages + -(-length // PAGE_SIZE) - shared_pages
        tables.append(array("i", [*range(shared_pages), *range(first, num_pages)]))
    counts = np.full(len(lengths), count, np.int32)
    starts = np.array(lengths, np.int32) - count
    settled = {i: table[: starts[i] // PAGE_SIZE] for i, table in enumerate(tables)}
    return Plan(
        page_size=PAGE_SIZE,
        token_ids=np.zeros(counts.sum(), np.int32),
        rows=np.arange(len(lengths), dtype=np.int32),
        starts=starts,
        counts=counts,
        prompt_lens=starts,
        pages=np.random.default_rng(0).permutation(num_pages).astype(np.int32)[np.hstack(tables)],
        table_offsets=offsets_of(np.array([len(table) for table in tables], np.int32)),
        groups=find_groups(settled, PAGE_SIZE) if count <= MAX_CHUNK_TOKENS else [],
        copies=[],
    )


def attention(backends: dict[str, Attention]) -> None:
    for case, (lengths, count, num_shared) in ATTENTION_CASES.items():
        plan = make_plan(lengths, count, num_shared)
        shape = 2, int(plan.pages.max()) + 1, HEADS.num_kv, PAGE_SIZE, HEADS.size
        num_copies = int(np.clip(1e9 / (2 * np.prod(shape)), 2, 64))
        caches = [LayerCache(*randn(*shape)) for _ in range(num_copies)]
        queries = randn(len(plan.token_ids), HEADS.num_query, HEADS.size)
        row = {}
        for name, backend in backends.items():
            attend = backend.prepare(plan, len(queries))
            row[name] = time_us([partial(attend, queries, c, HEADS.size**-0.5) for c in caches])
        if len(set(lengths)) == 1 and not num_shared:
            row["cuDNN"] = cudnn_us(len(lengths), lengths[0], count, num_copies)
        show(case, row)


def cudnn_us(num_sequences: int, length: int, count: int, num_copies: int) -> float:
    """PyTorch's way into cuDNN takes no pages, so it gets contiguous keys of one length."""
    queries = randn(num_sequences, HEADS.num_query, count, HEADS.size)
    caches = randn(num_copies, 2, num_sequences, HEADS.num_kv, length, HEADS.size)
    attend = partial(F.scaled_dot_product_attention, is_causal=count > 1, enable_gqa=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return time_us([partial(attend, queries, *cache) for cache in caches])


def show(case: str, row: dict[str, float]) -> None:
    print(f"{case:40}", *(f"{name} {us:.1f}" for name, us in row.items()), sep="   ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the GPU kernels beside other libraries'.")
    parser.add_argument("--flashinfer", default="", help="its kernels to time: fa2, fa3 or both")
    generations = filter(None, parser.parse_args().flashinfer.split(","))
    launch = Launcher(Card.of(DEVICE))
    limits = StepLimits(max_tokens=8192, max_chunks=256, max_table_pages=512)
    backends: dict[str, Attention] = {
        "Sapwood": TritonAttention(launch, HEADS, torch.bfloat16, DEVICE, limits)
    }
    for generation in generations:
        from sapwood.kernels.flashinfer import FlashInferAttention

        backends[f"FlashInfer {generation}"] = FlashInferAttention(HEADS, DEVICE, generation)
    print(torch.cuda.get_device_name())
    products(launch)
    attention(backends)


if __name__ == "__main__":
    main()
