"""Chooses each token's experts. A *pair* is one choice: token x choices a token + rank."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs

_TAKEN = tl.constexpr(-(2**31))  # below every key of `_ranks`


@triton.jit(do_not_specialize=["num_tokens"])
def router_kernel(
    x_ptr: tl.tensor,
    router_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    num_tokens: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Logits in float32, since rounding them would change choices. It also clears the counts."""
    tokens = tl.program_id(1).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    experts = tl.program_id(0) * BLOCK_EXPERTS + tl.arange(0, BLOCK_EXPERTS)[None, :]
    is_token, is_expert = tokens < num_tokens, experts < NUM_EXPERTS
    await_inputs(DEPENDENT)
    logits = tl.zeros((BLOCK_TOKENS, BLOCK_EXPERTS), tl.float32)
    for start in range(0, WIDTH, BLOCK_IN):
        columns = start + tl.arange(0, BLOCK_IN)
        across, down = columns[None, :], columns[:, None]
        x = tl.load(x_ptr + tokens * WIDTH + across, is_token & (across < WIDTH), 0.0)
        router = tl.load(router_ptr + experts * WIDTH + down, is_expert & (down < WIDTH), 0.0)
        logits = tl.dot(x, router, logits, input_precision="ieee")
    tl.store(logits_ptr + tokens * NUM_EXPERTS + experts, logits, is_token & is_expert)
    if tl.program_id(1) == 0:
        tl.store(counts_ptr + experts, 0, is_expert)


@triton.jit(do_not_specialize=["has_slots"])
def route_kernel(
    logits_ptr: tl.tensor,
    logit_bias_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    expert_scales_ptr: tl.tensor | None,
    slots_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    counts_ptr: tl.tensor | None,
    lists_ptr: tl.tensor | None,
    has_slots: tl.tensor,
    logit_scale: tl.tensor,
    scale: tl.tensor,
    NUM_LOGITS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    NUM_CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_CHOSEN_GROUPS: tl.constexpr,
    NUM_GROUP_SCORES: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Writes each of a token's pairs' expert and share. Even NaN chooses distinct, real experts.

    With `lists`, [experts, tokens], each pair but those of padding also joins its expert's list.
    Their order there varies from run to run, and no result depends on it.
    """
    token, experts = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS)
    is_expert = experts < NUM_EXPERTS
    is_real = tl.load(slots_ptr + token, has_slots != 0, 0) >= 0
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + experts, is_expert, 0.0)
    if logit_bias_ptr is not None:
        logit_bias = tl.load(logit_bias_ptr + experts, is_expert, 0.0)
    if expert_scales_ptr is not None:
        scale *= tl.load(expert_scales_ptr + experts, is_expert, 0.0)
    await_inputs(DEPENDENT)
    logits = tl.load(logits_ptr + token * NUM_LOGITS + experts, is_expert, -float("inf"))
    logits *= logit_scale
    if logit_bias_ptr is not None:
        logits += logit_bias
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    merits, is_eligible = scores + bias, is_expert
    if NUM_CHOSEN_GROUPS < NUM_GROUPS:
        groups = tl.arange(0, BLOCK_GROUPS)
        is_member = experts[None, :] // (NUM_EXPERTS // NUM_GROUPS) == groups[:, None]
        members = tl.where(is_member, merits[None, :], -float("inf"))
        worths, best = tl.max(members, 1, return_indices=True)
        if NUM_GROUP_SCORES == 2:
            worths += tl.max(tl.where(experts[None, :] == best[:, None], -float("inf"), members), 1)
        is_open = _ranks(worths, groups < NUM_GROUPS, NUM_CHOSEN_GROUPS) >= 0
        is_eligible = tl.max((is_member & is_open[:, None]).to(tl.int32), 0) > 0
    ranks = _ranks(merits, is_eligible, NUM_CHOSEN)
    is_chosen, pairs = ranks >= 0, token * NUM_CHOSEN + ranks
    if RENORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    tl.store(chosen_ptr + pairs, experts, is_chosen)
    tl.store(shares_ptr + pairs, scores * scale, is_chosen)
    if counts_ptr is not None and lists_ptr is not None:
        places = tl.atomic_add(counts_ptr + experts, 1, is_chosen & is_real, sem="relaxed")
        tl.store(lists_ptr + experts * tl.num_programs(0) + places, pairs, is_chosen & is_real)


@triton.jit
def _ranks(values: tl.tensor, is_eligible: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """From 0 for the COUNT highest, and -1 for the rest.

    It compares integers in the floats' order, which a warp reduces in one instruction.
    """
    bits, lanes = values.to(tl.int32, bitcast=True), tl.arange(0, values.shape[0])
    keys = tl.where(is_eligible, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN + 1), _TAKEN)
    ranks = tl.full(values.shape, -1, tl.int32)
    for rank in tl.static_range(COUNT):
        is_best = lanes == tl.min(tl.where(keys == tl.max(keys), lanes, values.shape[0]))
        ranks, keys = tl.where(is_best, rank, ranks), tl.where(is_best, _TAKEN, keys)
    return ranks
