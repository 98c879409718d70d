"""Times the CPU's product and attention kernels beside PyTorch's, on SmolLM2-360M's shapes,
and the delta rule on Qwen3.5-0.8B's.

Usage: python benchmarks/cpu/ops.py [--levels avx2 avx512] [--only products|attention|recurrence]

A pass goes through every layer's own weights or cache, so that it reads memory as a step does.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from sapwood.kernels.cpu._native import PAGE_SIZE, Kernels, levels
from sapwood.kernels.cpu.attention import CpuAttention
from sapwood.kernels.cpu.ops import CpuOps
from sapwood.kernels.cpu.recurrence import CpuRecurrence
from sapwood.kernels.cpu.threads import count_threads
from sapwood.kernels.interface import Heads, LayerCache, Norm
from sapwood.kernels.recurrence import Convolution, DeltaRule, LayerState, StatePieces
from sapwood.kernels.reference.attention import ReferenceAttention
from sapwood.models.layer_spec import StateShape
from sapwood.models.quantized.scheme import Scheme, round_matrix
from sapwood.protocol.plan import Plan, PrefixGroup, StateTables, offsets_of

NUM_LAYERS = 32
HEADS = Heads(15, 5, 64)
SHAPES = [(1600, 960), (960, 960), (5120, 960), (960, 2560)]  # outputs, inputs
ROWS = [1, 4, 16, 512]
FORMATS = [
    (torch.float32, None),
    (torch.bfloat16, None),
    (torch.bfloat16, "int8wo"),
    (torch.bfloat16, "int8dq"),
    (torch.bfloat16, "fp8wo"),
    (torch.bfloat16, "int4wo-128"),
]
# Sequences, positions that they share, positions of their own, and new tokens in each.
STEPS = {
    "1 at 800": (1, 0, 800, 1),
    "1 at 8,000": (1, 0, 8000, 1),
    "16 at 160": (16, 0, 160, 1),
    "16 on 1,024": (16, 1024, 48, 1),
    "prompt 1,024": (1, 0, 0, 1024),
}


def seconds_per_call(calls: list[Callable[[], object]]) -> float:
    """The median of five passes, each cut short after a third of a second."""
    time.sleep(0.1)  # until the other library's threads have stopped spinning
    calls[0]()
    passes = []
    for _ in range(5):
        start_s, num_done = time.perf_counter(), 0
        while num_done < len(calls) and time.perf_counter() - start_s < 0.33:
            calls[num_done]()
            num_done += 1
        passes.append((time.perf_counter() - start_s) / num_done)
    return statistics.median(passes)


def show(label: str, cells: list[str]) -> None:
    print(f"{label:<22}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def show_product(
    label: str, product: Callable, layers: list, dtype: torch.dtype, size: float
) -> None:
    """`dtype` is the activations', and `size` the bytes in a weight."""

    def run_layer(inputs: list[torch.Tensor], weights: list) -> None:
        for x, weight in zip(inputs, weights, strict=True):
            product(x, weight)

    cells, num_weights = [], sum(outputs * inputs for outputs, inputs in SHAPES)
    for rows in ROWS:
        inputs = [torch.randn(rows, width).to(dtype) for _, width in SHAPES]
        rate = num_weights / seconds_per_call([partial(run_layer, inputs, w) for w in layers]) / 1e9
        cells.append(f"{rate * size:.1f} GB/s" if rows == 1 else f"{2 * rows * rate:.0f} GOP/s")
    show(label, cells)


def products(contenders: list[Kernels], with_pytorch: bool) -> None:
    show("Products, by rows", [str(rows) for rows in ROWS])
    plain = [torch.randn(shape) for shape in SHAPES]
    for dtype, scheme in FORMATS:
        name, size = str(dtype).removeprefix("torch."), dtype.itemsize
        kept = weights = [weight.to(dtype) for weight in plain]
        if scheme:
            name, size = scheme, Scheme.named(scheme).row_bytes(2560) / 2560
            kept = [round_matrix(weight, Scheme.named(scheme)) for weight in weights]
        for kernels in contenders:
            ops = CpuOps(kernels)
            layers = [[ops.pack(weight) for weight in kept] for _ in range(NUM_LAYERS)]
            show_product(f"{name} {kernels.level}", ops.linear, layers, torch.float32, size)
        if with_pytorch and not scheme:
            layers = [[weight.clone() for weight in weights] for _ in range(NUM_LAYERS)]
            show_product(f"{name} F.linear", F.linear, layers, dtype, size)
        elif with_pytorch and scheme == "int8dq":  # the bare product, with no quantising
            layers = [[weight.to(torch.int8).T for weight in weights] for _ in range(NUM_LAYERS)]
            show_product(f"{name} _int_mm", torch._int_mm, layers, torch.int8, size)


def make_plan(num_sequences: int, shared: int, own: int, count: int) -> Plan:
    num_shared, num_own = shared // PAGE_SIZE, -(-(own + count) // PAGE_SIZE)
    own_pages = num_shared + np.arange(num_sequences * num_own).reshape(num_sequences, -1)
    tables = np.hstack([np.tile(np.arange(num_shared), (num_sequences, 1)), own_pages])
    each = partial(np.full, num_sequences, dtype=np.int32)
    return Plan(
        page_size=PAGE_SIZE,
        token_ids=np.zeros(num_sequences * count, np.int32),
        rows=np.arange(num_sequences, dtype=np.int32),
        starts=each(shared + own),
        counts=each(count),
        prompt_lens=each(0),
        pages=tables.ravel().astype(np.int32),
        table_offsets=offsets_of(each(tables.shape[1])),
        prefix_groups=[PrefixGroup(list(range(num_sequences)), 0, num_shared)] if shared else [],
        copies=[],
    )


def attention(contenders: list[Kernels], with_pytorch: bool) -> None:
    show("Attention, a layer", list(STEPS))
    entries = [
        (f"bfloat16 {kernels.level}", CpuAttention(kernels, HEADS), torch.float32, torch.bfloat16)
        for kernels in contenders
    ]
    for name in ("bfloat16", "float32") if with_pytorch else ():
        dtype = getattr(torch, name)
        entries.append((f"{name} PyTorch", ReferenceAttention(torch.device("cpu")), dtype, dtype))
    for label, backend, query_dtype, cache_dtype in entries:
        cells = []
        for step in STEPS.values():
            plan = make_plan(*step)
            num_tokens, num_pages = len(plan.token_ids), plan.pages.max() + 1
            layer = torch.randn(2, num_pages, HEADS.num_kv, PAGE_SIZE, HEADS.size).to(cache_dtype)
            caches = [LayerCache(*layer.clone()) for _ in range(NUM_LAYERS)]
            queries = torch.randn(num_tokens, HEADS.num_query, HEADS.size, dtype=query_dtype)
            attend = backend.prepare(plan, num_tokens)
            seconds = seconds_per_call([partial(attend, queries, cache, 0.125) for cache in caches])
            cells.append(f"{seconds * 1e6:,.0f} us")
        show(label, cells)


def recurrence(contenders: list[Kernels], _with_pytorch: bool) -> None:
    """PyTorch has no such operator."""
    num_layers, num_heads, size = 18, 16, 128
    steps = [(1, 1), (16, 1), (1, 512), (16, 32)]  # sequences, and new tokens in each
    show("Delta rule, a layer", [f"{sequences} x {count}" for sequences, count in steps])
    channels, zeros = 3 * num_heads * size, torch.zeros(num_heads)
    held = StateShape((3, channels), num_heads, (size, size))
    convolution = Convolution(torch.randn(channels, 1, 4).bfloat16())
    rule = DeltaRule(convolution, num_heads, zeros, zeros, Norm(torch.ones(size), 1e-6))
    for kernels in contenders:
        cells = []
        for num_sequences, count in steps:
            plan, rows = make_plan(num_sequences, 0, 0, count), np.arange(num_sequences)
            plan.states = StateTables(rows[:, None], rows, np.stack([rows, plan.counts, rows], 1))
            shapes = (1, *held.history_ring), (num_heads, size, size), (num_heads, *held.terms)
            states = [
                LayerState(*(StatePieces(torch.zeros(num_sequences, *each), 0) for each in shapes))
                for _ in range(num_layers)
            ]
            num_tokens = num_sequences * count
            inputs = [torch.randn(num_tokens, num_heads * n) for n in (4 * size, 2)]
            # No state stands before position 0, so no call finds tokens pending.
            starts = torch.zeros(num_sequences, dtype=torch.int32)
            run = CpuRecurrence(kernels).prepare(plan, num_tokens, starts).gated_delta
            seconds = seconds_per_call([partial(run, *inputs, rule, state) for state in states])
            cells.append(f"{seconds * 1e6:,.0f} us")
        show(f"float32 {kernels.level}", cells)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the CPU kernels beside PyTorch's.")
    parser.add_argument("--levels", nargs="+", choices=levels(), default=levels()[-1:])
    parser.add_argument("--only", choices=["products", "attention", "recurrence"])
    parser.add_argument("--threads", type=int, default=count_threads())
    parser.add_argument("--no-pytorch", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    contenders = [Kernels(level, args.threads) for level in args.levels]
    print(f"{args.threads} threads, PyTorch {torch.__version__}")
    for measure in products, attention, recurrence:
        if args.only in (None, measure.__name__):
            measure(contenders, not args.no_pytorch)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
