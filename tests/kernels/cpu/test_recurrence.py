"""Recurrent layers against the reference. A state's order is ours, so later steps read it back."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch

pytest.importorskip("sapwood.kernels.cpu._native")

from sapwood.kernels.cpu._native import MAX_TAPS, Kernels
from sapwood.kernels.cpu.recurrence import CpuRecurrence
from sapwood.kernels.reference.recurrence import ReferenceRecurrence
from sapwood.protocol.plan import NO_STATE
from tests.kernels.states import (
    StatePool,
    plan_of,
    random_convolution,
    random_delta_rule,
    random_plan,
    random_ssd,
)

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


class Layer:
    """Of any kind. Its inputs are one tensor, of which the delta rule's gates are the end."""

    def __init__(self, kind, dtype, taps, *sizes):
        self.kind, num_heads, matrix_shape = kind, 0, ()
        if kind == "short_conv":
            self.rule = convolution = random_convolution(*sizes, taps, dtype, bias=dtype is F16)
            self.width = 3 * sizes[0]
        else:
            _, num_heads, *matrix_shape = sizes
            make = random_ssd if kind == "ssd" else random_delta_rule
            self.rule = make(*sizes, dtype, taps=taps)
            if kind == "ssd" and dtype is F16:
                self.rule = self.rule._replace(norm=None, step_limits=(0.0, float("inf")))
            convolution, num_gates = self.rule.convolution, 1 if kind == "ssd" else 2
            self.width = len(convolution.weight) + num_heads * (matrix_shape[1] + num_gates)
        self.pool = StatePool((taps - 1, len(convolution.weight)), F32, num_heads, matrix_shape)

    def inputs(self, num_tokens):
        return torch.randn(num_tokens, self.width + 5)[:, 5:]

    def run(self, backend, plan, inputs, memory):
        parts = [inputs]
        if self.kind == "gated_delta":
            parts = inputs.tensor_split([-2 * len(self.rule.log_rates)], 1)
        recur = backend.prepare(plan, len(inputs))
        return getattr(recur, self.kind)(*parts, self.rule, self.pool.layer(memory))


LAYERS = [
    ("short_conv", BF16, 3, 256),
    ("short_conv", F16, 2, 139),
    ("short_conv", F32, MAX_TAPS, 3),
    ("gated_delta", BF16, 4, 1, 2, 64, 64),
    ("gated_delta", F32, 3, 2, 6, 11, 53),
    ("ssd", BF16, 4, 2, 4, 32, 64),
    ("ssd", F32, 4, 3, 6, 7, 37),
    ("ssd", F16, 2, 1, 3, 16, 5),
]


@pytest.fixture(params=LAYERS, ids=lambda row: "-".join(map(str, row)))
def layer(request, seeded):
    return Layer(*request.param)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 20))]
)
def test_ragged_steps_equal_the_reference(kernels, layer, seed):
    rng = random.Random(seed)
    counts = rng.sample([1, 1, 1, 2, 3, 5, 32, 70], 8)
    plan = random_plan(rng, counts, layer.pool.state_pages)
    pages, sources, stores = plan.states
    made = sorted(set(sources.tolist()) - {NO_STATE})
    read = sorted({*made, *stores[:, 2].tolist()})
    before = plan_of(
        [4] * len(made), [NO_STATE] * len(made), [(i, 4, at) for i, at in enumerate(made)], pages
    )
    after = plan_of([2] * len(read), read, [], pages)
    ours = layer.pool.fill(before)
    theirs = ours.clone()
    for step in before, plan, after:
        inputs = layer.inputs(len(step.token_ids))
        torch.testing.assert_close(
            layer.run(CpuRecurrence(kernels), step, inputs, ours),
            layer.run(ReferenceRecurrence(), step, inputs, theirs),
            atol=1e-4,
            rtol=1e-4,
        )
        assert torch.equal(ours.view(F32).isnan(), theirs.view(F32).isnan())


def test_a_token_has_the_same_bits_however_its_steps_are_cut(kernels, layer):
    rng, length = random.Random(0), 75
    pages, inputs = np.arange(2 * layer.pool.state_pages).reshape(2, -1), layer.inputs(length)
    whole = plan_of([length], [NO_STATE], [], pages)
    memory = layer.pool.fill(whole)
    expected = layer.run(CpuRecurrence(Kernels(kernels.level, 1)), whole, inputs, memory)
    source = NO_STATE
    for begin, end in pairwise([0, 1, 2, 41, 42, 45, length]):
        # Another sequence comes first, and a draft that is then dropped follows.
        other, draft, target = rng.randint(1, 9), rng.randint(0, 2), rng.randint(0, 1)
        counts = [other, end - begin + draft]
        plan = plan_of(counts, [NO_STATE, source], [(1, end - begin, target)], pages)
        step = torch.cat([layer.inputs(other), inputs[begin:end], layer.inputs(draft)])
        result = layer.run(CpuRecurrence(kernels), plan, step, memory)
        assert torch.equal(result[other : other + end - begin], expected[begin:end])
        source = target


def test_denormals_are_kept_again_after_a_scan(kernels):
    layer = Layer("gated_delta", F32, 4, 1, 1, 8, 8)
    plan = plan_of([1], [NO_STATE], [], [range(layer.pool.state_pages)])
    layer.run(CpuRecurrence(kernels), plan, layer.inputs(1), layer.pool.fill(plan))
    assert (torch.tensor(1e-30) * 1e-10).view(torch.int32) > 0


def test_too_many_taps_are_refused(kernels):
    layer, plan = Layer("short_conv", F32, MAX_TAPS + 1, 8), plan_of([1], [NO_STATE], [], [[0]])
    with pytest.raises(ValueError, match=f"{MAX_TAPS + 1} taps"):
        layer.run(CpuRecurrence(kernels), plan, layer.inputs(1), layer.pool.fill(plan))
