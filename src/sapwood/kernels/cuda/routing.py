"""Chooses each token's experts. A *pair* is one choice: token x choices a token + rank."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs, prefetch

_TAKEN = tl.constexpr(-(2**31))  # below every key of `_highest`


@triton.jit(do_not_specialize=["num_tokens", "num_counters"])
def router_kernel(
    x_ptr: tl.tensor,
    router_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    num_tokens: tl.tensor,
    num_counters: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    SPLIT_WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Logits in float32, since rounding them would change choices. It also clears the counters.

    Each split of the inputs leaves its own sums: [splits, tokens, experts].
    """
    tokens = tl.program_id(1).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    experts = tl.program_id(0) * BLOCK_EXPERTS + tl.arange(0, BLOCK_EXPERTS)[None, :]
    is_token, is_expert = tokens < num_tokens, experts < NUM_EXPERTS
    first = tl.program_id(2) * SPLIT_WIDTH
    if SPLIT_WIDTH < WIDTH:
        lines = tl.minimum(first + 64 * tl.arange(0, BLOCK_IN // 64), WIDTH - 1)
        rows = tl.minimum(experts, NUM_EXPERTS - 1)
        prefetch(router_ptr + rows * WIDTH + lines[:, None], DEPENDENT)
    await_inputs(DEPENDENT)
    logits = tl.zeros((BLOCK_TOKENS, BLOCK_EXPERTS), tl.float32)
    for start in range(0, SPLIT_WIDTH, BLOCK_IN):
        columns = first + start + tl.arange(0, BLOCK_IN)
        across, down = columns[None, :], columns[:, None]
        x = tl.load(x_ptr + tokens * WIDTH + across, is_token & (across < WIDTH), 0.0)
        router = tl.load(router_ptr + experts * WIDTH + down, is_expert & (down < WIDTH), 0.0)
        logits = tl.dot(x, router, logits, input_precision="ieee")
    places = (tl.program_id(2) * num_tokens + tokens) * NUM_EXPERTS + experts
    tl.store(logits_ptr + places, logits, is_token & is_expert)
    if tl.program_id(0) + tl.program_id(2) == 0:
        for start in range(tl.program_id(1) * 1024, num_counters, tl.num_programs(1) * 1024):
            counters = start + tl.arange(0, 1024)
            tl.store(counters_ptr + counters, 0, counters < num_counters)


@triton.jit(do_not_specialize=["has_slots"])
def route_kernel(
    logits_ptr: tl.tensor,
    logit_bias_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    expert_scales_ptr: tl.tensor | None,
    slots_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    shared_shares_ptr: tl.tensor | None,
    counts_ptr: tl.tensor | None,
    lists_ptr: tl.tensor | None,
    has_slots: tl.tensor,
    logit_scale: tl.tensor,
    scale: tl.tensor,
    COUNTS_STRIDE: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    NUM_CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_CHOSEN_GROUPS: tl.constexpr,
    NUM_GROUP_SCORES: tl.constexpr,
    BLOCK_CHOSEN: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Writes each of a token's pairs' expert and share. Even NaN chooses distinct, real experts.

    With `shared_shares`, one more logit weighs the shared expert. With `lists`, [experts, tokens],
    each pair but those of padding also joins its expert's list. Their order there varies from run
    to run, and no result depends on it.
    """
    num_logits: tl.constexpr = NUM_EXPERTS + (shared_shares_ptr is not None)
    token, num_tokens, experts = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK_EXPERTS)
    is_expert = experts < NUM_EXPERTS
    is_real = tl.load(slots_ptr + token, has_slots != 0, 0) >= 0
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + experts, is_expert, 0.0)
    if logit_bias_ptr is not None:
        logit_bias = tl.load(logit_bias_ptr + experts, is_expert, 0.0)
    if expert_scales_ptr is not None:
        expert_scales = tl.load(expert_scales_ptr + experts, is_expert, 0.0)
    await_inputs(DEPENDENT)
    row_ptr, stride = logits_ptr + token * num_logits, num_tokens * num_logits
    logits = _sum_splits(row_ptr + experts, is_expert, stride, NUM_SPLITS)
    if shared_shares_ptr is not None:
        shared_logit = _sum_splits(row_ptr + NUM_EXPERTS, True, stride, NUM_SPLITS)
    logits *= logit_scale
    if logit_bias_ptr is not None:
        logits += logit_bias
    logits = tl.where(is_expert, logits, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores *= 1 / tl.sum(scores)
    merits, is_eligible = scores + bias, is_expert
    if NUM_CHOSEN_GROUPS < NUM_GROUPS:
        groups = tl.arange(0, BLOCK_GROUPS)
        is_member = experts[None, :] // (NUM_EXPERTS // NUM_GROUPS) == groups[:, None]
        members = tl.where(is_member, merits[None, :], -float("inf"))
        worths, best = tl.max(members, 1, return_indices=True)
        if NUM_GROUP_SCORES == 2:
            worths += tl.max(tl.where(experts[None, :] == best[:, None], -float("inf"), members), 1)
        is_open = _highest(worths, groups < NUM_GROUPS, NUM_CHOSEN_GROUPS, BLOCK_GROUPS)[1]
        is_eligible = tl.max((is_member & is_open[:, None]).to(tl.int32), 0) > 0
    chosen = _highest(merits, is_eligible, NUM_CHOSEN, BLOCK_CHOSEN)[0]
    ranks = tl.arange(0, BLOCK_CHOSEN)
    is_rank, pairs = ranks < NUM_CHOSEN, token * NUM_CHOSEN + ranks
    if counts_ptr is not None:
        count_ptrs = counts_ptr + chosen * COUNTS_STRIDE
        places = tl.atomic_add(count_ptrs, 1, is_rank & is_real, sem="relaxed")
    shares = tl.where(is_rank, tl.gather(scores, chosen, 0), 0.0)
    if RENORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    if expert_scales_ptr is not None:
        shares *= tl.gather(expert_scales, chosen, 0)
    tl.store(chosen_ptr + pairs, chosen, is_rank)
    tl.store(shares_ptr + pairs, shares * scale, is_rank)
    if shared_shares_ptr is not None:
        tl.store(shared_shares_ptr + token, tl.sigmoid(shared_logit))
    if lists_ptr is not None:
        tl.store(lists_ptr + chosen * num_tokens + places, pairs, is_rank & is_real)


@triton.jit
def _sum_splits(
    pointers: tl.tensor, inside: tl.tensor, stride: tl.tensor, NUM_SPLITS: tl.constexpr
) -> tl.tensor:
    sums = tl.load(pointers, inside, 0.0)
    for split in tl.static_range(1, NUM_SPLITS):
        sums += tl.load(pointers + split * stride, inside, 0.0)
    return sums


@triton.jit
def _highest(
    values: tl.tensor, is_eligible: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The places of the COUNT highest, in order, and for each value whether it is among them.

    It compares integers in the floats' order, which a warp reduces in one instruction.
    """
    bits, places = values.to(tl.int32, bitcast=True), tl.arange(0, values.shape[0])
    keys = tl.where(is_eligible, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN + 1), _TAKEN)
    highest = tl.zeros((BLOCK,), tl.int32)
    for rank in tl.static_range(COUNT):
        best = tl.min(tl.where(keys == tl.max(keys), places, values.shape[0]))
        highest = tl.where(tl.arange(0, BLOCK) == rank, best, highest)
        keys = tl.where(places == best, _TAKEN, keys)
    return highest, is_eligible & (keys == _TAKEN)
