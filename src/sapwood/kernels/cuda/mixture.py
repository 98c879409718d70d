"""Launches a mixture of experts. The host never learns the routing, so it never waits for it."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda import experts as kernels
from sapwood.kernels.cuda import fp4_pairs, routing
from sapwood.kernels.cuda.adapters import Rows, add_update, before_update, multiply_adapted
from sapwood.kernels.cuda.fp4_packing import PackedFp4
from sapwood.kernels.cuda.grouped.backend import (
    GroupedShape,
    grouped_shape,
    multiply_grouped,
    num_tallies,
)
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.linear import Products, Weight
from sapwood.kernels.cuda.operands import Ending, Lists
from sapwood.kernels.cuda.shapes import experts as shapes
from sapwood.kernels.cuda.shapes import quantized as quantized_shapes
from sapwood.kernels.cuda.stagger import Stagger
from sapwood.kernels.interface import ExpertAdapters, Experts, Norm

_UNROUNDED = Ending(dtype=torch.float32)


class Choices(NamedTuple):
    chosen: Tensor  # each pair's expert
    shares: Tensor  # and weight
    shared_shares: Tensor | None  # each token's, if the shared expert is weighed
    slots: Tensor | None = None  # negative for padding
    lists: Lists | None = None
    tallies: Tensor | None = None  # zeros, for `multiply_grouped`


def suits_pairs(experts: Experts, adapters: ExpertAdapters | None) -> bool:
    """Whether `mix_by_pair` can take them. A plain `down` is summed with all else in one kernel."""
    if adapters and (adapters.stacks or any(adapters.shared)):
        return False
    return not (experts.shared and isinstance(experts.down, Tensor)) or fuses_shared(experts)


def fuses_shared(experts: Experts) -> bool:
    """Whether `mix_by_pair` computes the shared expert, in the same two kernels as the others."""
    matrices = experts.up, experts.down, *(experts.shared or ())[:2]
    return all(isinstance(each, Tensor) for each in matrices)


def choose_by_pair(
    products: Products,
    x: Tensor,
    norm: Norm | None,
    experts: Experts,
    adapters: ExpertAdapters | None,
    normed: Tensor | None,
) -> Choices:
    """For a token or two. `norm` is an RMS norm, here and below.

    Without adapters, it can leave `norm(x)` in `normed`.
    """
    if adapters and adapters.router:
        rows = Rows(adapters.router, adapters.slots)
        logits = multiply_adapted(products, x, experts.router, norm, _UNROUNDED, rows)
    else:
        logits = products.vector(x, experts.router, norm, _UNROUNDED, normed)
    return _route(products.launch, logits[None], experts)


def choose_by_expert(
    products: Products,
    x: Tensor,
    experts: Experts,
    slots: Tensor | None,
    adapters: ExpertAdapters | None,
) -> Choices:
    """Lists each expert's pairs, so that its weights are read once for a block of them."""
    (num_tokens, width), num_logits = x.shape, len(experts.router)
    num_experts, num_pairs = experts.down.shape[0], num_tokens * experts.routing.num_chosen
    gap = shapes.counter_gap(num_tokens)
    counters = x.new_empty(num_experts * gap + num_tallies(num_experts), dtype=torch.int32)
    counts, tallies = counters[: num_experts * gap : gap], counters[num_experts * gap :]
    card, usual_tokens = products.launch.card, None if products.invariant else num_tokens
    shape = shapes.router_shape(card, usual_tokens, num_logits, width, x.itemsize)
    num_splits = cdiv(width, shape.split_width)
    logits = x.new_empty(num_splits, num_tokens, num_logits, dtype=torch.float32)
    products.launch(
        routing.router_kernel,
        (cdiv(num_logits, shape.block_experts), cdiv(num_tokens, shape.block_tokens), num_splits),
        *(x, experts.router, logits, counters, num_tokens, len(counters)),
        *(num_logits, width, *shape[:4]),
        num_warps=shape.num_warps,
        num_stages=shape.num_stages,
    )
    if adapters and adapters.router:
        rows = Rows(adapters.router, adapters.slots)
        add_update(products, x, None, Ending(residual=logits[0]), rows)
    lists = Lists(counts, counts.new_empty(num_experts, num_tokens), num_pairs)
    choices = _route(products.launch, logits, experts, slots, lists)
    return choices._replace(lists=lists._replace(counts=counts.contiguous()), tallies=tallies)


def mix_by_pair(
    products: Products,
    x: Tensor,
    norm: Norm | None,
    experts: Experts,
    choices: Choices,
    shared: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    """For a token or two, whose experts are seldom the same.

    `shared` is the shared expert's output, unless it `fuses_shared`.
    """
    num_tokens, (_, width, inner_width) = len(x), experts.down.shape
    launch, chosen, num_chosen = products.launch, choices.chosen, experts.routing.num_chosen
    shared_up, shared_down, shared_inner, shared_width = None, None, None, 0
    if experts.shared and shared is None:
        shared_up, shared_down, _ = experts.shared
        shared_width = shared_down.shape[1]
        shared_inner = x.new_empty(num_tokens, shared_width)
    up, down = shapes.pair_shapes(width, inner_width, num_chosen)
    if isinstance(experts.up, Tensor):
        inner, halves = x.new_empty(len(chosen), inner_width), 1 + experts.gated
        num_programs = len(chosen) * cdiv(halves * inner_width, up.block_out)
        launch(
            kernels.pair_up_kernel,
            (num_programs + num_tokens * cdiv(halves * shared_width, up.block_out),),
            *(x, experts.up, experts.up_bias, shared_up, norm and norm.weight, chosen, inner),
            *(shared_inner, norm.eps if norm else 0.0, num_tokens, width, inner_width),
            *(shared_width, num_chosen, experts.gated, experts.activation, *up[:2]),
            num_warps=up.num_warps,
        )
    elif isinstance(experts.up, PackedFp4):
        inner = x.new_empty(len(chosen), inner_width)
        _multiply_fp4_pairs(launch, x, experts.up, _up_ending(experts), choices, None, inner)
    else:
        inner = products.by_pair(x, experts.up, norm, _up_ending(experts), chosen)
    out = torch.empty_like(x) if residual is None else residual
    if isinstance(experts.down, PackedFp4):
        ending = Ending(experts.down_bias, residual=residual)
        return _multiply_fp4_pairs(launch, inner, experts.down, ending, choices, shared, out)
    if not isinstance(experts.down, Tensor):
        pairs = products.by_pair(inner, experts.down, None, Ending(experts.down_bias), chosen)
        return _sum_pairs(launch, pairs, choices, shared, residual, out)
    launch(
        kernels.pair_down_kernel,
        (cdiv(width, down.block_out), num_tokens),
        *(inner, experts.down, experts.down_bias, shared_inner, shared_down),
        *(choices.shared_shares, chosen, choices.shares, residual, out),
        *Stagger.of(launch.card, down.block_out * num_chosen * inner_width * x.itemsize),
        *(width, inner_width, shared_width, num_chosen, *down[:2]),
        num_warps=down.num_warps,
    )
    return out


def mix_by_expert(
    products: Products,
    x: Tensor,
    experts: Experts,
    choices: Choices,
    shared: Tensor | None,
    residual: Tensor | None,
    adapters: ExpertAdapters | None,
) -> Tensor:
    lists, tallies = choices.lists, choices.tallies
    assert lists is not None and tallies is not None
    up_ending, down_ending = _up_ending(experts), Ending(experts.down_bias)

    stacks = experts.up, experts.down

    def shape_of(is_down: bool, ending: Ending) -> GroupedShape | None:
        return grouped_shape(products.launch, x.dtype, stacks[is_down], ending, lists)

    def multiply(x: Tensor, is_down: bool, ending: Ending, partner: Weight | None = None) -> Tensor:
        operands = products, x, stacks[is_down], ending, lists
        if shape := shape_of(is_down, ending):
            return multiply_grouped(*operands, shape, tallies, is_down, partner)
        return _multiply_listed(*operands)

    if adapters and adapters.stacks:
        up, down = (Rows(each, adapters.slots, lists) for each in adapters.stacks)
        y = multiply(x, False, before_update(products, up_ending))
        inner = add_update(products, x, y, up_ending, up)
        pairs = multiply(inner, True, down_ending)
        add_update(products, inner, None, Ending(residual=pairs), down)
    else:
        are_grouped = shape_of(False, up_ending) and shape_of(True, down_ending)
        inner = multiply(x, False, up_ending, experts.down if are_grouped else None)
        pairs = multiply(inner, True, down_ending, experts.up if are_grouped else None)
    out = torch.empty_like(x) if residual is None else residual
    return _sum_pairs(products.launch, pairs, choices, shared, residual, out)


def _up_ending(experts: Experts) -> Ending:
    return Ending(experts.up_bias, experts.gated, experts.activation)


def _multiply_listed(
    products: Products, x: Tensor, stack: Weight, ending: Ending, lists: Lists
) -> Tensor:
    """A row for each pair. `x` has one for each pair too, or for each token."""
    if not isinstance(stack, Tensor):
        return products.by_list(x, stack, ending, lists)
    (num_experts, num_weight_rows, in_width), num_pairs = stack.shape, lists.num_pairs
    shape = shapes.listed_shape(products.launch.card, lists.usual_length, in_width, x.itemsize)
    out = ending.result(x, num_pairs, num_weight_rows)
    products.launch(
        kernels.listed_product_kernel,
        (lists.max_blocks(shape.block_rows) * cdiv(num_weight_rows, shape.block_out),),
        *(x, stack, ending.bias, lists.counts, lists.pairs, out, lists.pairs.shape[1], num_experts),
        *(num_pairs // len(x), out.shape[1], in_width, ending.gated, ending.activation),
        *(next_power_of_2(num_experts), *shape[:3], shape.halves),
        num_warps=shape.num_warps,
        num_stages=shape.num_stages,
        enable_fp_fusion=not products.invariant,
    )
    return out


def _multiply_fp4_pairs(
    launch: Launcher,
    x: Tensor,
    stack: PackedFp4,
    ending: Ending,
    choices: Choices,
    shared: Tensor | None,
    out: Tensor,
) -> Tensor:
    """From tokens to pairs if there is an activation, and else from pairs to their tokens' sums."""
    is_down = ending.activation is None
    num_chosen = len(choices.chosen) // len(out if is_down else x)
    shape = quantized_shapes.fp4_pair_shape(
        launch.card, num_chosen if is_down else None, x.itemsize
    )
    launch(
        fp4_pairs.fp4_pair_kernel,
        (cdiv(stack.shape[1], shape.block_out), len(out)),
        *(x, *stack[:3], ending.bias, choices.chosen, choices.shares if is_down else None, shared),
        *(choices.shared_shares, ending.residual, out, out.shape[1], stack.in_width),
        *(stack.group_size, num_chosen, ending.gated, ending.activation, *shape),
        num_warps=shape.num_warps,
    )
    return out


def _sum_pairs(
    launch: Launcher,
    pairs: Tensor,
    choices: Choices,
    shared: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
) -> Tensor:
    (num_tokens, width), block = out.shape, 1024
    chosen, shares, shared_shares, slots = choices[:4]
    launch(
        kernels.sum_pairs_kernel,
        (num_tokens, cdiv(width, block)),
        *(pairs, shares, shared, shared_shares, chosen if slots is None else slots, residual, out),
        *(int(slots is not None), width, len(chosen) // num_tokens, block),
    )
    return out


def _route(
    launch: Launcher,
    logits: Tensor,
    experts: Experts,
    slots: Tensor | None = None,
    lists: Lists | None = None,
) -> Choices:
    """`logits` are [splits, tokens, experts], with one more column if a shared one is weighed."""
    (num_splits, num_tokens, num_logits), num_experts = logits.shape, experts.down.shape[0]
    rule = experts.routing
    shares = logits.new_empty(num_tokens * rule.num_chosen)
    shared_shares = logits.new_empty(num_tokens) if num_logits > num_experts else None
    chosen = torch.empty_like(shares, dtype=torch.int32)
    counts, pairs = lists[:2] if lists else (None, None)
    launch(
        routing.route_kernel,
        (num_tokens,),
        *(logits, rule.logit_bias, rule.bias, rule.expert_scales),
        # A stand-in for missing slots is never read, and None would be another variant to compile.
        *(chosen if slots is None else slots, chosen, shares, shared_shares, counts, pairs),
        *(int(slots is not None), float(rule.logit_scale), float(rule.scale)),
        *(0 if counts is None else counts.stride(0), num_splits, num_experts, rule.num_chosen),
        *(rule.sigmoid, rule.renormalize, rule.num_groups, rule.num_chosen_groups),
        rule.num_group_scores,
        *(max(32, next_power_of_2(count)) for count in (rule.num_chosen, num_experts)),
        next_power_of_2(rule.num_groups),
        num_warps=1,
    )
    return Choices(chosen, shares, shared_shares, slots)
