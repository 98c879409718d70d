"""Random quantised matrices of every kind, and random adapters."""

import torch

from sapwood.kernels.interface import (
    ExpertAdapters,
    Experts,
    LoraSlots,
    Quantized,
    Routing,
    SharedExpert,
)

E4M3 = torch.float8_e4m3fn
# The values' dtype, the group's size, and what else it has.
KINDS = {
    "fp8": (E4M3, 0, "rounds"),
    "fp8 blocks": (E4M3, 128, "rounds"),
    "fp8 weights": (E4M3, 0, ""),
    "int8": (torch.int8, 0, "rounds"),
    "int8 weights": (torch.int8, 0, ""),
    "int8 groups": (torch.int8, 64, "zeros"),
    "int4": (torch.uint8, 128, "zeros"),
    "int4 reordered": (torch.uint8, 32, "zeros order"),
    "mxfp4": (torch.uint8, 32, "fp4"),
    "nvfp4": (torch.uint8, 16, "fp4"),
}


def make_matrix(kind, *shape, dtype, device):
    """It keeps the variance of its inputs, and its scales and zeros differ widely."""
    if kind == "plain":
        return (torch.randn(shape, device=device) * shape[-1] ** -0.5).to(dtype)
    stored, group_size, extras = KINDS[kind]
    groups = *shape[:-1], -(-shape[-1] // (group_size or shape[-1]))
    low, high = (0, 16) if stored == torch.uint8 else (-128, 128)
    if stored == E4M3:
        values = (64 * torch.randn(shape, device=device)).clamp(-448, 448).to(stored)
    else:
        values = torch.randint(low, high, shape, dtype=stored, device=device)
    if extras == "fp4":
        scales = 2.0 ** torch.randint(-4, 1, groups, device=device)
        scales *= 1 + torch.randint(8 if kind == "nvfp4" else 1, groups, device=device) / 8
        row_scales = (0.3 + torch.rand(*shape[:-1], 1, device=device) / 2) * shape[-1] ** -0.5
        return Quantized(values, scales.bfloat16(), dtype, group_size, row_scales=row_scales)
    scales = (0.5 + torch.rand(groups, device=device)) * 3 / (high - low) * shape[-1] ** -0.5
    zeros = torch.randint(17, groups, dtype=torch.uint8, device=device)
    return Quantized(
        values,
        scales.to(dtype) if stored == torch.uint8 else scales,
        dtype,
        group_size,
        zeros if "zeros" in extras else None,
        "rounds" in extras,
        torch.randperm(shape[-1], device=device) if "order" in extras else None,
    )


def make_adapters(ranks, part_rows, in_width, *, dtype, device, members=1):
    """A slot of each rank. Each changes a product by about as much as the matrix gives."""
    rank, ranks = max(ranks), torch.tensor(ranks, dtype=torch.int32, device=device)
    count = len(ranks) * members
    down = torch.randn(count, len(part_rows), rank, in_width, device=device) * in_width**-0.5
    up = torch.randn(count, sum(part_rows), rank, device=device) * rank**-0.5
    is_used = torch.arange(rank, device=device) < ranks.repeat_interleave(members)[:, None, None]
    return LoraSlots(
        (down * is_used[..., None]).to(dtype), (up * is_used).to(dtype), ranks, part_rows
    )


def make_expert_adapters(slots, ranks, count, width, inner, **place):
    gate_up = make_adapters(ranks, (inner, inner), width, members=count, **place)
    down = make_adapters(ranks, (width,), inner, members=count, **place)
    return ExpertAdapters(slots, make_adapters(ranks, (count,), width, **place), (gate_up, down))


MIXTURES = "gpt-oss", "qwen3.5", "nemotron", "gemma4"


def make_mixture(family, count, num_chosen, width, inner, *, dtype, device, kind="plain"):
    """With all that sets a family's experts apart. Nothing is packed."""

    def matrix(*shape, kind=kind):
        return make_matrix(kind, *shape, dtype=dtype, device=device)

    def floats(*shape):
        return torch.randn(shape, device=device)

    halves, is_weighed = 1 if family == "nemotron" else 2, family == "qwen3.5"
    router, routing = matrix(count + is_weighed, width, kind="plain"), Routing(num_chosen)
    up, down = matrix(count, halves * inner, width), matrix(count, width, inner)
    experts = Experts(router, up, down, routing, gated=halves == 2)
    if family == "gpt-oss":  # with biases that reach the clamps
        return experts._replace(
            routing=routing._replace(renormalize=True, logit_bias=floats(count)),
            activation="clamped_silu",
            up_bias=6 * floats(count, 2 * inner).to(dtype),
            down_bias=6 * floats(count, width).to(dtype),
        )
    if family == "gemma4":
        routing = routing._replace(logit_scale=0.3, expert_scales=1 + floats(count) / 3)
        return experts._replace(routing=routing, activation="gelu_tanh")
    inner *= 3 - halves
    shared = SharedExpert(matrix(halves * inner, width), matrix(width, inner), is_weighed)
    return experts._replace(shared=shared, activation="silu" if is_weighed else "relu2")


def pack_mixture(ops, experts):
    def pack(mlp):
        return mlp._replace(up=ops.pack(mlp.up, gated=experts.gated), down=ops.pack(mlp.down))

    router, shared = ops.pack(experts.router, exact=True), experts.shared and pack(experts.shared)
    return pack(experts)._replace(router=router, shared=shared)


def adapt_mixture(experts, slots, ranks, **place):
    """Adapters on each of its matrices."""

    def of(mlp, members=1):
        (width, inner), halves = mlp.down.shape[-2:], 1 + experts.gated
        up = make_adapters(ranks, (inner,) * halves, width, members=members, **place)
        return up, make_adapters(ranks, (width,), inner, members=members, **place)

    router = make_adapters(ranks, experts.router.shape[:1], experts.router.shape[1], **place)
    shared = of(experts.shared) if experts.shared else (None, None)
    return ExpertAdapters(slots, router, of(experts, experts.down.shape[0]), shared)
