"""Recurrent layers against the reference. A state's order is ours, so later steps read it back."""

import random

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
    drafted_steps,
    plan_of,
    prepare,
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
        recur = prepare(backend, plan, len(inputs))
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
    positions = dict(sorted(zip(sources.tolist(), plan.starts.tolist(), strict=True)))
    made = [source for source in positions if source != NO_STATE]
    lengths = [positions[source] for source in made]
    firsts = [(i, max(1, lengths[i] - i % 3), source) for i, source in enumerate(made)]
    before = plan_of(lengths, [NO_STATE] * len(made), firsts, pages)
    lasts = {chunk: target for chunk, _, target in stores.tolist()}
    for chunk, count, target in stores.tolist():
        num_held = rng.randint(count, counts[chunk]) if target == lasts[chunk] else count
        positions[target] = plan.starts[chunk] + num_held
    read = [state for state in positions if state != NO_STATE]
    after = plan_of([2] * len(read), read, [], pages, [positions[state] for state in read])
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
        written = [each.view(torch.int32) != -1 for each in (ours, theirs)]
        assert torch.equal(*(each.sum(1) for each in written))


def test_a_token_has_the_same_bits_however_its_steps_are_cut_or_drafted(kernels, layer):
    rng, length = random.Random(0), 75
    pages, inputs = np.arange(2 * layer.pool.state_pages).reshape(2, -1), layer.inputs(length)
    whole = plan_of([length], [NO_STATE], [], pages)
    memory = layer.pool.fill(whole)
    expected = layer.run(CpuRecurrence(Kernels(kernels.level, 1)), whole, inputs, memory)
    for plan, held in drafted_steps(rng, [1, 1, 39, 1, 3, 8, 2, 5, 15], pages):
        step, kept = layer.inputs(len(plan.token_ids)), slice(1, 1 + held.stop - held.start)
        step[kept] = inputs[held]
        result = layer.run(CpuRecurrence(kernels), plan, step, memory)
        assert torch.equal(result[kept], expected[held])


def test_denormals_are_kept_again_after_a_scan(kernels):
    layer = Layer("gated_delta", F32, 4, 1, 1, 8, 8)
    plan = plan_of([1], [NO_STATE], [], [range(layer.pool.state_pages)])
    layer.run(CpuRecurrence(kernels), plan, layer.inputs(1), layer.pool.fill(plan))
    assert (torch.tensor(1e-30) * 1e-10).view(torch.int32) > 0


def test_too_many_taps_are_refused(kernels):
    layer, plan = Layer("short_conv", F32, MAX_TAPS + 1, 8), plan_of([1], [NO_STATE], [], [[0]])
    with pytest.raises(ValueError, match=f"{MAX_TAPS + 1} taps"):
        layer.run(CpuRecurrence(kernels), plan, layer.inputs(1), layer.pool.fill(plan))
