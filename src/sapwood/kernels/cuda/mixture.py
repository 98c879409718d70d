"""Launches a mixture of experts. The host never learns the routing, so it never waits for it."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda import experts as kernels
from sapwood.kernels.cuda import routing, shapes
from sapwood.kernels.cuda.adapters import Rows, add_update, before_update, multiply_adapted
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.linear import Ending, Lists, Products, Weight
from sapwood.kernels.cuda.packing import PackedQuantized
from sapwood.kernels.interface import ExpertAdapters, Experts, Norm

_UNROUNDED = Ending(dtype=torch.float32)


def mix_by_pair(
    products: Products,
    x: Tensor,
    experts: Experts,
    norm: Norm | None,
    residual: Tensor | None,
    adapters: ExpertAdapters | None,
) -> Tensor:
    """For a token or two, whose experts are seldom the same, and have no adapters.

    `norm` is an RMS norm.
    """
    num_tokens, (_, width, inner_width) = len(x), experts.down.shape
    launch, num_chosen = products.launch, experts.routing.num_chosen
    if adapters and adapters.router:
        rows = Rows(adapters.router, adapters.slots)
        logits = multiply_adapted(products, x, experts.router, norm, _UNROUNDED, rows)
    else:
        logits = products.multiply(x, experts.router, norm, _UNROUNDED)
    chosen, shares = _route(launch, logits, experts)
    up, down = shapes.pair_shapes(width, inner_width, num_chosen)
    if isinstance(experts.gate_up, PackedQuantized):
        ending = Ending(gated=True, activation=experts.activation)
        inner = products.by_pair(x, experts.gate_up, norm, ending, chosen)
    else:
        inner = x.new_empty(len(chosen), inner_width)
        norm_weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        launch(
            kernels.pair_gate_up_kernel,
            (cdiv(2 * inner_width, up.block_out), len(chosen)),
            *(x, experts.gate_up, norm_weight, chosen, inner, eps, inner_width, width, num_chosen),
            *(experts.activation, up.block_out, up.block_in),
            num_warps=up.num_warps,
        )
    out = torch.empty_like(x) if residual is None else residual
    if isinstance(experts.down, PackedQuantized):
        pairs = products.by_pair(inner, experts.down, None, Ending(), chosen)
        return _sum_pairs(launch, pairs, shares, chosen, None, residual, out)
    launch(
        kernels.pair_down_kernel,
        (cdiv(width, down.block_out), num_tokens),
        *(inner, experts.down, chosen, shares, residual, out, width, inner_width, num_chosen),
        *(down.block_out, down.block_in),
        num_warps=down.num_warps,
    )
    return out


def mix_by_expert(
    products: Products,
    x: Tensor,
    experts: Experts,
    residual: Tensor | None,
    slots: Tensor | None,
    adapters: ExpertAdapters | None,
) -> Tensor:
    """Lists each expert's pairs, so that its weights are read once for a block of them."""
    num_tokens, (num_experts, width, _) = len(x), experts.down.shape
    launch = products.launch
    logits = x.new_empty(num_tokens, num_experts, dtype=torch.float32)
    counts = x.new_empty(num_experts, dtype=torch.int32)
    lists = counts.new_empty(num_experts, num_tokens)
    usual_tokens = 1 if products.invariant else num_tokens
    block_tokens, block_experts, block_in = shapes.router_shape(usual_tokens, x.itemsize)
    launch(
        routing.router_kernel,
        (cdiv(num_tokens, block_tokens), cdiv(num_experts, block_experts)),
        *(x, experts.router, logits, counts, num_tokens, num_experts, width),
        *(block_tokens, block_experts, block_in),
        num_stages=4,
    )
    if adapters and adapters.router:
        rows = Rows(adapters.router, adapters.slots)
        add_update(products, x, None, Ending(residual=logits), rows)
    chosen, shares = _route(launch, logits, experts, slots, counts, lists)
    listed, gating = Lists(counts, lists, len(chosen)), Ending(None, True, experts.activation)

    def multiply(x: Tensor, stack: Weight, ending: Ending) -> Tensor:
        return _multiply_listed(products, x, stack, ending, listed)

    if adapters and adapters.stacks:
        gate_up, down = (Rows(each, adapters.slots, listed) for each in adapters.stacks)
        y = multiply(x, experts.gate_up, before_update(products, gating))
        inner = add_update(products, x, y, gating, gate_up)
        pairs = multiply(inner, experts.down, Ending())
        add_update(products, inner, None, Ending(residual=pairs), down)
    else:
        pairs = multiply(multiply(x, experts.gate_up, gating), experts.down, Ending())
    out = torch.empty_like(x) if residual is None else residual
    return _sum_pairs(launch, pairs, shares, chosen, slots, residual, out)


def _multiply_listed(
    products: Products, x: Tensor, stack: Weight, ending: Ending, lists: Lists
) -> Tensor:
    """A row for each pair. `x` has one for each pair too, or for each token."""
    if isinstance(stack, PackedQuantized):
        return products.by_list(x, stack, ending, lists)
    (num_experts, num_weight_rows, in_width), num_pairs = stack.shape, lists.num_pairs
    shape = shapes.listed_shape(products.launch.card, lists.usual_length, in_width, x.itemsize)
    out = ending.result(x, num_pairs, num_weight_rows)
    products.launch(
        kernels.listed_product_kernel,
        (lists.max_blocks(shape.block_rows) * cdiv(num_weight_rows, shape.block_out),),
        *(x, stack, lists.counts, lists.pairs, out, lists.pairs.shape[1], num_experts),
        *(num_pairs // len(x), out.shape[1], in_width, ending.activation),
        *(next_power_of_2(num_experts), shape.block_rows, shape.block_out, shape.block_in),
        num_warps=shape.num_warps,
        num_stages=shape.num_stages,
        enable_fp_fusion=not products.invariant,
    )
    return out


def _sum_pairs(
    launch: Launcher,
    pairs: Tensor,
    shares: Tensor,
    chosen: Tensor,
    slots: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
) -> Tensor:
    (num_tokens, width), block = out.shape, 1024
    launch(
        kernels.sum_pairs_kernel,
        (num_tokens, cdiv(width, block)),
        *(pairs, shares, chosen if slots is None else slots, residual, out, int(slots is not None)),
        *(width, len(pairs) // num_tokens, block),
    )
    return out


def _route(
    launch: Launcher,
    logits: Tensor,
    experts: Experts,
    slots: Tensor | None = None,
    counts: Tensor | None = None,
    lists: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each pair's expert and share."""
    (num_tokens, num_experts), rule = logits.shape, experts.routing
    shares = logits.new_empty(num_tokens * rule.num_chosen)
    chosen = torch.empty_like(shares, dtype=torch.int32)
    launch(
        routing.route_kernel,
        (num_tokens,),
        # A stand-in for missing slots is never read, and None would be another variant to compile.
        *(logits, rule.bias, chosen if slots is None else slots, chosen, shares, counts, lists),
        *(int(slots is not None), float(rule.scale), num_experts, rule.num_chosen, rule.sigmoid),
        *(rule.renormalize, rule.num_groups, rule.num_chosen_groups, rule.num_group_scores),
        *(max(32, next_power_of_2(num_experts)), next_power_of_2(rule.num_groups)),
        num_warps=1,
    )
    return chosen, shares
