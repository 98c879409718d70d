import random as pyrandom
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from tests.kernels.harness import DEVICE, HALF, ON_GPU, assert_rows_close, launcher, random

from sapwood.kernels.cuda.recurrent import runs, shapes  # isort: skip
from sapwood.kernels.cuda.recurrent.backend import TritonRecurrence
from sapwood.kernels.interface import StepLimits
from sapwood.kernels.recurrence import LayerState
from sapwood.kernels.reference.recurrence import ReferenceRecurrence
from sapwood.protocol.plan import MAX_STORES_PER_CHUNK, NO_STATE
from tests.kernels import states
from tests.kernels.states import StatePool, plan_of, random_plan

gpu, long = pytest.mark.gpu, pytest.mark.long
LIMITS = StepLimits(max_tokens=2048, max_chunks=64, max_table_pages=1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Mixer(NamedTuple):
    operation: str
    rule: Any
    pool: StatePool
    widths: list[int]  # of its inputs
    dtype: torch.dtype

    def inputs(self, num_tokens, num_padded=0):
        """One tensor for all of them, which is NaN in its padding."""
        joined = random(max(num_tokens, num_padded), sum(self.widths), dtype=self.dtype)
        joined[num_tokens:] = torch.nan
        return joined

    def backend(self, capability=90, invariant=False):
        state_pages = self.pool.state_pages
        launch = launcher(capability)
        return TritonRecurrence(launch, self.dtype, DEVICE, LIMITS, state_pages, invariant)

    def run(self, recur, inputs, state):
        return getattr(recur, self.operation)(*inputs.split(self.widths, 1), self.rule, state)


def short_conv(dtype, channels=40, taps=3, bias=True):
    rule = states.random_convolution(channels, taps, dtype, DEVICE, bias)
    return Mixer("short_conv", rule, StatePool((taps - 1, channels), dtype), [3 * channels], dtype)


def delta(dtype, key_heads=1, heads=2, key_size=24, value_size=40, alike=True):
    rule = states.random_delta_rule(key_heads, heads, key_size, value_size, dtype, DEVICE)
    channels = len(rule.convolution.weight)
    if alike:  # or the norm may blow up a result that is nearly zero, and its rounding with it
        bias = 1 + random(channels, dtype=dtype, scale=0.3)
        rule = rule._replace(convolution=rule.convolution._replace(bias=bias))
    pool = StatePool((3, channels), dtype, heads, (key_size, value_size))
    return Mixer("gated_delta", rule, pool, [channels + heads * value_size, 2 * heads], dtype)


def ssd(dtype, groups=1, heads=2, state_size=24, head_size=20, **changes):
    rule = states.random_ssd(groups, heads, state_size, head_size, dtype, DEVICE)
    channels = len(rule.convolution.weight)
    pool = StatePool((3, channels), dtype, heads, (state_size, head_size))
    width = heads * head_size + channels + heads
    return Mixer("ssd", rule._replace(**changes), pool, [width], dtype)


def check(mixer, plan, inputs, run):
    """`run(memory)` must give the reference's results and states, and write nothing else."""
    num_tokens, (pages, _, stores) = len(plan.token_ids), plan.states
    memory = mixer.pool.fill(plan, DEVICE)
    before, kinds = memory.clone(), [kind for kind in mixer.pool.layer(memory) if kind]
    wide = LayerState(*(k._replace(pool=k.pool.to(torch.float32, copy=True)) for k in kinds))
    reference = ReferenceRecurrence().prepare(plan, num_tokens)
    expected = mixer.run(reference, inputs[:num_tokens].float(), wide)
    assert_rows_close(run(memory)[:num_tokens], expected)

    for target in stores[:, 2]:
        for kind, wide_kind, count in zip(kinds, wide, (1, None), strict=False):
            pieces = kind.first + np.arange(count or len(mixer.rule.log_rates))
            columns, places = np.divmod(pieces, kind.pool.shape[1])
            at = pages[target, columns].tolist(), places.tolist()
            assert_rows_close(kind.pool[at].to(mixer.dtype), wide_kind.pool[at])
    for target in stores[:, 2]:
        for each in (memory, before):
            for piece in mixer.pool.pieces(each, pages[target]):
                piece.zero_()
    assert torch.equal(memory, before)


def check_step(mixer, plan, inputs=None, capability=90, num_padded=0):
    inputs = mixer.inputs(len(plan.token_ids), num_padded) if inputs is None else inputs
    backend = mixer.backend(capability)

    def run(memory):
        recur = backend.prepare(plan, len(inputs), replayed=bool(num_padded))
        return mixer.run(recur, inputs, mixer.pool.layer(memory))

    check(mixer, plan, inputs, run)


def eventful_plan(state_pages, length):
    """Short and long chunks overwrite their sources before, and after, they store elsewhere."""
    stores = [(0, 1, 0), (1, 1, 1), (1, 2, 2), (2, 2, 3), (2, length - 1, 4), (4, 9, 6)]
    pages = np.random.default_rng(0).permutation(7 * state_pages).reshape(7, -1)
    return plan_of([1, 3, length, 1, 9], [0, 1, 4, 5, NO_STATE], stores, pages)


@pytest.mark.parametrize(
    ("make", "dtype", "length"),
    [(short_conv, HALF, 36), (delta, HALF, 70), (delta, torch.float32, 21), (ssd, HALF, 70)],
)
def test_a_mixed_step_equals_the_reference(make, dtype, length):
    mixer = make(dtype)
    check_step(mixer, eventful_plan(mixer.pool.state_pages, length))


@long
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize(
    ("make", "options", "capability"),
    [
        (short_conv, {"channels": 1100, "taps": 2, "bias": False}, 90),
        (delta, {"key_heads": 2, "heads": 4, "key_size": 6, "value_size": 10}, 90),
        (delta, {"heads": 1, "key_size": 128, "value_size": 128}, 80),
        (delta, {"heads": 1, "key_size": 256, "value_size": 80}, 90),
        (ssd, {"groups": 2, "heads": 4, "state_size": 128, "head_size": 80}, 80),
        (ssd, {"heads": 3, "norm": None, "step_limits": (0, float("inf"))}, 90),
    ],
)
def test_so_do_random_padded_steps_of_other_shapes(make, options, capability, dtype):
    mixer, rng = make(dtype, **options), pyrandom.Random(str(options))
    for counts, size in [([1, 11, 2], 16), ([1, 8, 9, 66], 96)]:
        plan = random_plan(rng, counts, mixer.pool.state_pages)
        check_step(mixer, plan, capability=capability, num_padded=size)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=long)])
def test_blocks_stay_accurate_where_keys_are_alike_and_written_in_full(dtype):
    """Not in bfloat16, where the reference itself is up to 1.3% off float32 on such keys."""
    mixer = delta(dtype)
    inputs = mixer.inputs(64)
    inputs[:, :48] = inputs[0, :48] + 0.1 * inputs[:, :48]  # queries and keys
    inputs[:, -4:-2] += 3  # b
    inputs[::7, -2:] += 30  # a
    check_step(mixer, plan_of([64], [0], [(0, 64, 0)], [range(mixer.pool.state_pages)]), inputs)


@pytest.mark.parametrize("make", [short_conv, delta, pytest.param(ssd, marks=long)])
def test_invariant_bits_depend_on_neither_cuts_nor_company(make):
    mixer, length = make(HALF), 200 if ON_GPU else 18
    backend, inputs = mixer.backend(invariant=True), mixer.inputs(length)
    pages = np.arange(2 * mixer.pool.state_pages).reshape(2, -1)
    memory = mixer.pool.fill(plan_of([1], [NO_STATE], [], pages), DEVICE)

    def step(tokens, counts, sources, stores):
        recur = backend.prepare(plan_of(counts, sources, stores, pages), len(tokens))
        return mixer.run(recur, tokens, mixer.pool.layer(memory))

    whole = step(inputs, [length], [NO_STATE], [(0, length - 5, 0)])
    resumed = step(inputs[-5:-4], [1], [0], [(0, 1, 1)])
    in_company = step(inputs[-6:], [2, 4], [0, 1], [])
    assert torch.equal(torch.cat([resumed, in_company[2:]]), whole[-5:])


class Recorded(list):
    """A launcher that keeps what a graph would."""

    card = launcher().card

    def __call__(self, kernel, grid, *args, **options):
        scalars = [x for x in args if not isinstance(x, torch.Tensor)]
        self.append((kernel, grid, scalars, options))


@pytest.mark.parametrize("make", [short_conv, delta, ssd])
@pytest.mark.parametrize("size", [1, 16, 17, 300])
def test_a_dummy_step_launches_all_that_any_step_of_its_size_does(make, size):
    mixer, rng = make(HALF), pyrandom.Random(size)

    def launches(counts, replayed):
        recorded, plan = Recorded(), random_plan(rng, counts, mixer.pool.state_pages)
        backend = TritonRecurrence(recorded, HALF, DEVICE, LIMITS, mixer.pool.state_pages)
        state = mixer.pool.layer(mixer.pool.fill(plan, DEVICE))
        mixer.run(backend.prepare(plan, size, replayed=replayed), mixer.inputs(size), state)
        return recorded

    dummy = launches([1], True)
    for counts in ([size], [1] * min(size, 64)):
        assert launches(counts, True) == dummy
        variants = [(kernel, *rest) for kernel, _, *rest in dummy]
        assert all((kernel, *rest) in variants for kernel, _, *rest in launches(counts, False))


def test_the_layout_has_room_for_every_store_of_every_chunk():
    limits, sizes = StepLimits(4 * 73, 4, 1), shapes.run_sizes(launcher().card, 2)
    places = np.ndindex(4, MAX_STORES_PER_CHUNK)
    stores = [(chunk, i + 1, 4 + target) for target, (chunk, i) in enumerate(places)]
    plan = plan_of([73] * 4, range(4), stores, np.zeros((4 + len(stores), 25)))
    packed, num_runs = runs.lay_out_runs(plan, sizes)
    assert len(packed) <= runs.max_layout_ints(limits, 25, sizes)
    assert num_runs[runs.TILES] <= runs.max_tiles(4 * 73, 4, sizes)


@gpu
@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (short_conv, (2048,)),
        (delta, (16, 32, 128, 128, False)),
        (ssd, (8, 64, 128, 80)),
        (ssd, (1, 48, 128, 64)),
    ],
)
def test_one_graph_replays_any_step_at_real_sizes(make, sizes):
    mixer, rng, size = make(HALF, *sizes), pyrandom.Random(0), 384
    backend, inputs, state_pages = mixer.backend(), mixer.inputs(size), mixer.pool.state_pages
    plans = [
        random_plan(rng, c, state_pages) for c in ([1] * 40, [384], [1, 5, 130, 9, 64] + [12] * 9)
    ]
    held = mixer.pool.fill(max(plans, key=lambda plan: plan.states.pages.size), DEVICE)
    recur = backend.prepare(plan_of([1], [NO_STATE], [], np.zeros((0, 1))), size, replayed=True)
    mixer.run(recur, inputs, mixer.pool.layer(held))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = mixer.run(recur, inputs, mixer.pool.layer(held))

    for plan in plans:

        def replay(memory, plan=plan):
            held[: len(memory)] = memory
            backend.prepare(plan, size, replayed=True)
            graph.replay()
            memory.copy_(held[: len(memory)])
            return out

        check(mixer, plan, inputs, replay)
