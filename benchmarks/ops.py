"""Times Sapwood's GPU kernels beside cuBLAS, cuDNN and FlashInfer, on Llama-3.1-8B's shapes.

    python benchmarks/ops.py [--flashinfer fa2,fa3] [--only attention,latent,...]

Latent attention has DeepSeek-V2-Lite's shape, and the experts have Qwen3-30B-A3B's.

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
from sapwood.kernels.cuda.latent import TritonLatentAttention
from sapwood.kernels.cuda.launch import Card, Launcher
from sapwood.kernels.cuda.ops import TritonOps
from sapwood.kernels.interface import (
    AttentionBackend,
    Experts,
    Heads,
    LatentProjections,
    LayerCache,
    Norm,
    Routing,
    StepLimits,
)
from sapwood.kernels.reference.ops import route
from sapwood.protocol.plan import Plan, offsets_of
from sapwood.scheduler.prefix_groups import MAX_CHUNK_TOKENS, find_prefix_groups

DEVICE = torch.device("cuda")
HEADS = Heads(32, 8, 128)
LATENT_HEADS = Heads(16, 1, 512 + 64, latent=512)
LIMITS = StepLimits(max_tokens=8192, max_chunks=256, max_table_pages=512)
PAGE_SIZE = 64
LAYER_MATRICES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
# Each sequence's length, the tokens it computes, and the leading tokens that all share.
ATTENTION_CASES = {
    "1 decoding at 400": ([400], 1, 0),
    "1 decoding at 32,000": ([32_000], 1, 0),
    "1 decoding at 128,000": ([128_000], 1, 0),
    "256 decoding at 1,024": ([1024] * 256, 1, 0),
    "256 decoding at 100 to 1,600": (random.Random(0).choices(range(100, 1600), k=256), 1, 0),
    "256 decoding at 4,096 shared + 192": ([4288] * 256, 1, 4096),
    "a chunk of 300 at 32,000": ([32_000], 300, 0),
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
        prefix_groups=find_prefix_groups(settled, PAGE_SIZE) if count <= MAX_CHUNK_TOKENS else [],
        copies=[],
    )


def make_caches(plan: Plan, heads: Heads) -> list[LayerCache]:
    shape = int(plan.pages.max()) + 1, heads.num_kv, PAGE_SIZE
    num_copies = int(np.clip(1e9 / (2 * np.prod(shape) * sum(heads.stored_sizes)), 2, 64))
    return [
        LayerCache(*(randn(*shape, size) for size in heads.stored_sizes)) for _ in range(num_copies)
    ]


def attention(backends: dict[str, AttentionBackend]) -> None:
    for case, (lengths, count, num_shared) in ATTENTION_CASES.items():
        plan = make_plan(lengths, count, num_shared)
        caches = make_caches(plan, HEADS)
        queries = randn(len(plan.token_ids), HEADS.num_query, HEADS.size)
        row = {}
        for name, backend in backends.items():
            attend = backend.prepare(plan, len(queries))
            row[name] = time_us([partial(attend, queries, c, HEADS.size**-0.5) for c in caches])
        if len(set(lengths)) == 1 and not num_shared and count in (1, lengths[0]):
            row["cuDNN"] = cudnn_us(len(lengths), lengths[0], count, len(caches))
        show(case, row)


def latent_attention(launch: Launcher, heads: Heads = LATENT_HEADS) -> None:
    """The rate counts each cached token once, however many sequences share it."""
    backend = TritonAttention(launch, heads, torch.bfloat16, DEVICE, LIMITS)
    for case, (lengths, count, num_shared) in ATTENTION_CASES.items():
        plan = make_plan(lengths, count, num_shared)
        queries = randn(len(plan.token_ids), heads.num_query, heads.size)
        attend = backend.prepare(plan, len(queries), replayed=count == 1)
        us = time_us([partial(attend, queries, c, 0.07) for c in make_caches(plan, heads)])
        num_bytes = 2 * heads.size * (sum(lengths) - num_shared * (len(lengths) - 1))
        show(f"latent: {case}", {"Sapwood": us, "GB/s": num_bytes / us / 1e3})


def latent_prompts(launch: Launcher, heads: Heads = LATENT_HEADS) -> None:
    """With the product that takes results to values, which expanding the latents replaces."""
    ops, plan = TritonOps(launch), make_plan([4096] * 2, 4096, 0)
    queries, plain = (randn(8192, heads.num_query, size) for size in (heads.size, 128))
    weights = (randn(heads.num_query, *shape) / 23 for shape in [(512, 128), (128, 512)])
    projections = LatentProjections(
        plain, *(partial(ops.linear_by_head, weights=w) for w in weights)
    )
    backend = TritonLatentAttention(launch, heads, torch.bfloat16, DEVICE, LIMITS)
    caches, row = make_caches(plan, heads), {}
    for form in "absorbed", "expanded":  # it learns the sizes from the first
        attend = partial(backend.prepare(plan, len(queries)), projections=projections)
        row[form] = time_us([partial(attend, queries, cache, 0.07) for cache in caches[:4]])
    show("latent: 2 prompts of 4,096, to values", row)


def experts(launch: Launcher) -> None:
    """Norm, routing, both products and the sum. The rate counts each chosen expert once."""
    ops, norm, routing = TritonOps(launch), Norm(randn(2048), 1e-6), Routing(8, renormalize=True)
    shapes = (128, 2048), (128, 2 * 768, 2048), (128, 2048, 768)
    layers = [Experts(*(randn(*s) * s[-1] ** -0.5 for s in shapes), routing) for _ in range(4)]
    expert_size = 3 * 768 * 2048
    for num_rows in 1, 2, 8, 64, 256, 1024, 8192:
        x = randn(num_rows, 2048)
        us = time_us([partial(ops.experts, x, layer, norm=norm) for layer in layers])
        logits = (F.linear(ops.norm(x, norm).float(), layer.router.float()) for layer in layers)
        num_read = statistics.mean(len(route(each, routing)[0].unique()) for each in logits)
        rates = {
            "GB/s": 2 * expert_size * num_read / us / 1e3,
            "TFLOP/s": 2 * expert_size * routing.num_chosen * num_rows / us / 1e6,
        }
        show(f"a layer's experts, {num_rows} rows", {"Sapwood": us} | rates)


def cudnn_us(num_sequences: int, length: int, count: int, num_copies: int) -> float:
    """PyTorch's way into cuDNN takes no pages, so it gets contiguous keys of one length."""
    queries = randn(num_sequences, HEADS.num_query, count, HEADS.size)
    caches = randn(num_copies, 2, num_sequences, HEADS.num_kv, length, HEADS.size)
    attend = partial(F.scaled_dot_product_attention, is_causal=count > 1, enable_gqa=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return time_us([partial(attend, queries, *cache) for cache in caches])


def show(case: str, row: dict[str, float]) -> None:
    print(f"{case:44}", *(f"{name} {us:.1f}" for name, us in row.items()), sep="   ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the GPU kernels beside other libraries'.")
    parser.add_argument("--flashinfer", default="", help="its kernels to time: fa2, fa3 or both")
    parser.add_argument(
        "--only", default="products,attention,latent,expansion,experts", help="the parts"
    )
    args = parser.parse_args()
    launch = Launcher(Card.of(DEVICE))
    backends: dict[str, AttentionBackend] = {
        "Sapwood": TritonAttention(launch, HEADS, torch.bfloat16, DEVICE, LIMITS)
    }
    for generation in filter(None, args.flashinfer.split(",")):
        from sapwood.kernels.flashinfer import FlashInferAttention

        backends[f"FlashInfer {generation}"] = FlashInferAttention(HEADS, DEVICE, None, generation)
    print(torch.cuda.get_device_name())
    parts = {
        "products": partial(products, launch),
        "attention": partial(attention, backends),
        "latent": partial(latent_attention, launch),
        "expansion": partial(latent_prompts, launch),
        "experts": partial(experts, launch),
    }
    for name in args.only.split(","):
        parts[name]()


if __name__ == "__main__":
    main()
