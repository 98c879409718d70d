"""Times the kernels for quantised matrices, adapters and fp8 KV, and sweeps their tile shapes.

    python benchmarks/tiles.py [--kinds plain,fp8,int4] [--rows 1,256] [--sweep RULE]

Figures are microseconds for each of a Llama-3.1-8B layer's products, with its norm, gate or
residual, timed as in `ops.py`. `--sweep` names a rule in `kernels/cuda/shapes/`. Each size in
the shape that it gives is then moved a step either way, and the fastest few are shown.

The kinds `ao-*` are the kernels of PyTorch that torchao calls. They get their inputs already normed
and rounded, and do nothing after the product.
"""

import argparse
from functools import partial
from unittest import mock

import torch
from ops import ATTENTION_CASES, DEVICE, HEADS, LIMITS, make_caches, make_plan, randn, time_us
from triton.runtime.errors import OutOfResources

from sapwood.kernels.cuda.attention import TritonAttention
from sapwood.kernels.cuda.launch import Card, Launcher
from sapwood.kernels.cuda.ops import TritonOps
from sapwood.kernels.cuda.shapes import adapters, attention, products, quantized
from sapwood.kernels.interface import LayerCache, LoraSlots, Norm, Quantized
from sapwood.models.quantized.scheme import NVFP4, round_matrix

# The rows of each part, the inputs, and what is fused.
PRODUCTS = {
    "qkv": ((4096, 1024, 1024), 4096, "norm"),
    "output": ((4096,), 4096, "residual"),
    "gate_up": ((14336, 14336), 4096, "norm gated"),
    "down": ((4096,), 14336, "residual"),
}
# The values' dtype, the group's size, and whether inputs are rounded.
SCHEMES = {
    "fp8": (torch.float8_e4m3fn, 0, True),
    "fp8-blocks": (torch.float8_e4m3fn, 128, True),
    "fp8wo": (torch.float8_e4m3fn, 0, False),
    "int8": (torch.int8, 0, True),
    "int8wo": (torch.int8, 0, False),
    "int4": (torch.uint8, 128, False),
}
KINDS = (
    *("plain", "deterministic", "adapters", *SCHEMES, "nvfp4"),
    *("fp8-kv", "ao-fp8", "ao-int8", "ao-int4"),
)
RULES = {
    "quantized_vector_shape": quantized,
    "matrix_shape": products,
    "tiled_shape": products,
    "down_shape": adapters,
    "up_shape": adapters,
    "for_fp8_cache": attention,
}
NUM_SLOTS, RANK = 8, 16
COLD_VALUES = 4e8  # in all copies of a matrix: several times the L2 cache, even in 4 bits
# The least that each size may be. These double and halve; stages go by one.
MIN_SIZES = {"block_rows": 16, "block_out": 2, "block_in": 64, "num_warps": 2}


def make_matrix(kind, num_rows, in_width):
    if kind == "nvfp4":
        return round_matrix(make_matrix("plain", num_rows, in_width), NVFP4)
    if kind not in SCHEMES:
        return randn(num_rows, in_width) * in_width**-0.5
    dtype, group_size, rounds_inputs = SCHEMES[kind]
    scales = (1 + randn(num_rows, in_width // (group_size or in_width)).abs()) * in_width**-0.5
    if dtype == torch.uint8:
        values = torch.randint(16, (num_rows, in_width), dtype=dtype, device=DEVICE)
        return Quantized(values, scales / 8, torch.bfloat16, group_size, values[:, ::group_size])
    values = (32 * randn(num_rows, in_width)).clamp(-127, 127).to(dtype)
    return Quantized(values, scales / 64, torch.bfloat16, group_size, None, rounds_inputs)


def product_cases(launch, kind, row_counts):
    """Each is a name, its calls, and a call whose result is the same each time."""
    ops = TritonOps(launch, invariant=kind == "deterministic")
    for name, (part_rows, in_width, fused) in PRODUCTS.items():
        shape = sum(part_rows), in_width
        matrices = [ops.pack(make_matrix(kind, *shape)) for _ in range(count_copies(*shape))]
        norm = Norm(randn(in_width), 1e-5) if "norm" in fused else None
        for num_rows in row_counts:
            x, options = randn(num_rows, in_width), {"norm": norm, "gated": "gated" in fused}
            calls = [
                partial(ops.lora, x, matrix, None, *make_adapters(part_rows, x), **options)
                if kind == "adapters"
                else partial(ops.linear, x, matrix, **options)
                for matrix in matrices
            ]
            residual = randn(num_rows, shape[0]) if "residual" in fused else None
            calls = [partial(call, residual=residual) for call in calls]
            yield f"{name}, {num_rows} rows", calls, partial(from_zero, calls[0], residual)


def torchao_cases(kind, row_counts):
    for name, (part_rows, in_width, _) in PRODUCTS.items():
        shape = sum(part_rows), in_width
        for num_rows in row_counts:
            if kind != "ao-int8" or num_rows > 16:  # it takes no fewer
                x, num_copies = randn(num_rows, in_width), count_copies(*shape)
                calls = [torchao_call(kind, x, randn(*shape)) for _ in range(num_copies)]
                yield f"{name}, {num_rows} rows", calls, calls[0]


def torchao_call(kind, x, weight):
    if kind == "ao-int4":
        pairs = (32 * weight[:, ::2]).abs().to(torch.uint8).contiguous()
        scales = randn(x.shape[1] // 128, len(weight), 2)
        packed = torch._convert_weight_to_int4pack(pairs, 8)
        return partial(torch._weight_int4pack_mm, x, packed, 128, scales)
    dtype = torch.int8 if kind == "ao-int8" else torch.float8_e4m3fn
    operands = (32 * x).to(dtype), (32 * weight).to(dtype).T
    if kind == "ao-int8":
        return partial(torch._int_mm, *operands)
    scales = randn(len(x), 1).float(), randn(1, len(weight)).float()
    return partial(torch._scaled_mm, *operands, *scales, out_dtype=x.dtype, use_fast_accum=True)


def count_copies(num_weight_rows, in_width):
    return max(2, int(COLD_VALUES / num_weight_rows / in_width))


def make_adapters(part_rows, x):
    """Decoding tokens take the slots in turn, and prompts in runs."""
    down = randn(NUM_SLOTS, len(part_rows), RANK, x.shape[1]) * x.shape[1] ** -0.5
    ranks = torch.full((NUM_SLOTS,), RANK, dtype=torch.int32, device=DEVICE)
    tokens = torch.arange(len(x), dtype=torch.int32, device=DEVICE)
    slots = tokens // (560 if len(x) > 256 else 1) % NUM_SLOTS
    return LoraSlots(down, randn(NUM_SLOTS, sum(part_rows), RANK) * 0.1, ranks, part_rows), slots


def from_zero(call, residual):
    if residual is not None:
        residual.zero_()
    return call().clone()


def attention_cases(launch, kind):
    dtype = torch.float8_e4m3fn if kind == "fp8-kv" else torch.bfloat16
    modes = {"invariant": kind == "deterministic", "fp8_cache": kind == "fp8-kv"}
    backend = TritonAttention(launch, HEADS, torch.bfloat16, DEVICE, LIMITS, **modes)
    for name, case in ATTENTION_CASES.items():
        plan = make_plan(*case)
        queries = randn(len(plan.token_ids), HEADS.num_query, HEADS.size)
        attend = backend.prepare(plan, len(queries))
        caches = (LayerCache(*(x.to(dtype) for x in cache)) for cache in make_caches(plan, HEADS))
        calls = [partial(attend, queries, cache, HEADS.size**-0.5) for cache in caches]
        yield name, calls, calls[0]


def neighbours(shape):
    for field, value in shape._asdict().items():
        if field in MIN_SIZES:
            values = [size for size in (value // 2, value * 2) if size >= MIN_SIZES[field]]
        else:
            values = [value - 1, value + 1] if field.endswith("stages") else []
        yield from (
            {field: each} for each in values if each and (field != "block_rows" or each <= 256)
        )


def sweep(launch, rule_name, calls, probe):
    """The fastest changes to the rule's shape. One that does not fit, or errs, is left out."""
    rule, given = getattr(RULES[rule_name], rule_name), []

    def changed(change):
        def shape_of(*args):
            given.append(rule(*args))
            return given[-1]._replace(**change)

        return mock.patch.object(RULES[rule_name], rule_name, shape_of)

    with changed({}):
        expected = probe().float()
    if not given:
        return ""
    shape, times_us = given[-1], {}
    with launch.compiling():
        for change in neighbours(shape):
            with changed(change):
                calls[0]()
    for change in neighbours(shape):
        try:
            with changed(change):
                if (probe() - expected).norm() < 0.02 * expected.norm():
                    times_us[str(change)] = time_us(calls)
        except OutOfResources:
            continue
    best = sorted(times_us, key=times_us.get)[:3]
    return f"   {tuple(shape)}: " + ", ".join(f"{change} {times_us[change]:.1f}" for change in best)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kinds", default="plain,fp8,int4,adapters", help=", ".join(KINDS))
    parser.add_argument("--rows", default="1,16,256,8192")
    parser.add_argument("--attention", action="store_true", help="time it, rather than products")
    parser.add_argument("--sweep", choices=RULES)
    args = parser.parse_args()
    if unknown := set(args.kinds.split(",")) - set(KINDS):
        parser.error(f"--kinds: no kind is called {min(unknown)}")
    launch, row_counts = Launcher(Card.of(DEVICE)), [*map(int, args.rows.split(","))]
    for kind in args.kinds.split(","):
        if kind.startswith("ao-"):
            cases = torchao_cases(kind, row_counts)
        elif args.attention or kind == "fp8-kv":
            cases = attention_cases(launch, kind)
        else:
            cases = product_cases(launch, kind, row_counts)
        for name, calls, probe in cases:
            others = sweep(launch, args.sweep, calls, probe) if args.sweep else ""
            print(f"{kind:14}{name:38}{time_us(calls):9.1f}{others}", flush=True)


if __name__ == "__main__":
    main()
