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
from sapwood.protocol.plan import MAX_PENDING_TOKENS, MAX_STORES_PER_CHUNK, NO_STATE
from tests.kernels import states
from tests.kernels.states import StatePool, drafted_steps, plan_of, prepare, random_plan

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


def with_alike_keys(rule):
    """Or a result may nearly cancel, and then even the reference's rounding is most of it."""
    weight = rule.convolution.weight
    bias = 1 + random(len(weight), dtype=weight.dtype, scale=0.3)
    return rule._replace(convolution=rule.convolution._replace(bias=bias))


def delta(dtype, key_heads=1, heads=2, key_size=24, value_size=40, alike=True):
    rule = states.random_delta_rule(key_heads, heads, key_size, value_size, dtype, DEVICE)
    channels = len(rule.convolution.weight)
    rule = with_alike_keys(rule) if alike else rule
    pool = StatePool((3, channels), dtype, heads, (key_size, value_size))
    return Mixer("gated_delta", rule, pool, [channels + heads * value_size, 2 * heads], dtype)


def ssd(dtype, groups=1, heads=2, state_size=24, head_size=20, **changes):
    rule = states.random_ssd(groups, heads, state_size, head_size, dtype, DEVICE)
    channels = len(rule.convolution.weight)
    pool = StatePool((3, channels), dtype, heads, (state_size, head_size))
    width = heads * head_size + channels + heads
    return Mixer("ssd", with_alike_keys(rule)._replace(**changes), pool, [width], dtype)


def check(mixer, plan, inputs, run):
    """`run(memory)` must give the reference's results and states, and write nothing else."""
    num_tokens, (pages, sources, stores) = len(plan.token_ids), plan.states
    memory = mixer.pool.fill(plan, DEVICE)
    before, kinds = memory.clone(), [kind for kind in mixer.pool.layer(memory) if kind]
    wide = LayerState(*(k._replace(pool=k.pool.to(torch.float32, copy=True)) for k in kinds))
    reference = prepare(ReferenceRecurrence(), plan, num_tokens)
    expected = mixer.run(reference, inputs[:num_tokens].float(), wide)
    assert_rows_close(run(memory)[:num_tokens], expected)

    for chunk, _, target in stores:
        may_defer = target == sources[chunk] and plan.counts[chunk] <= MAX_PENDING_TOKENS
        counts = (1,) if may_defer else (1, None)  # later steps test a matrix that may wait
        for kind, wide_kind, count in zip(kinds, wide, counts, strict=False):
            pieces = kind.first + np.arange(count or len(mixer.rule.log_rates))
            columns, places = np.divmod(pieces, kind.pool.shape[1])
            at = pages[target, columns].tolist(), places.tolist()
            ours, theirs = kind.pool[at].to(mixer.dtype), wide_kind.pool[at]
            assert torch.equal(ours.isnan(), theirs.isnan())  # rows that no position has reached
            assert_rows_close(ours.nan_to_num(), theirs.nan_to_num())
    for target in stores[:, 2]:
        for each in (memory, before):
            for piece in mixer.pool.pieces(each, pages[target]):
                piece.zero_()
    assert torch.equal(memory, before)


def check_step(mixer, plan, inputs=None, capability=90, num_padded=0):
    inputs = mixer.inputs(len(plan.token_ids), num_padded) if inputs is None else inputs
    backend = mixer.backend(capability)

    def run(memory):
        recur = prepare(backend, plan, len(inputs), DEVICE, replayed=bool(num_padded))
        return mixer.run(recur, inputs, mixer.pool.layer(memory))

    check(mixer, plan, inputs, run)


def eventful_plan(state_pages, length):
    """Short and long chunks overwrite their sources before, and after, they store elsewhere."""
    stores = [(0, 1, 0), (1, 1, 1), (1, 2, 2), (2, 2, 3), (2, length, 4), (4, 7, 6)]
    pages = np.random.default_rng(0).permutation(7 * state_pages).reshape(7, -1)
    return plan_of([1, 3, length, 1, 9], [0, 1, 4, 5, NO_STATE], stores, pages, [8, 1, 25, 3, 0])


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


@pytest.mark.parametrize("seed", range(8) if ON_GPU else [2, 4])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=long)])
def test_blocks_stay_accurate_where_keys_are_alike_and_written_in_full(dtype, seed):
    """Not in bfloat16, where the reference itself is up to 1.3% off float32 on such keys."""
    torch.manual_seed(seed)
    mixer = delta(dtype)
    inputs = mixer.inputs(64)
    inputs[:, :48] = inputs[0, :48] + 0.1 * inputs[:, :48]  # queries and keys
    inputs[:, -4:-2] += 3  # b
    inputs[::7, -2:] += 30  # a
    check_step(mixer, plan_of([64], [0], [(0, 64, 0)], [range(mixer.pool.state_pages)]), inputs)


def run_drafted(mixer, backend, inputs, lengths):
    """The results of the tokens that hold, in steps of those lengths."""
    pages, results = np.arange(2 * mixer.pool.state_pages).reshape(2, -1), []
    state = mixer.pool.layer(mixer.pool.fill(plan_of([1], [NO_STATE], [], pages), DEVICE))
    for plan, held in drafted_steps(pyrandom.Random(0), lengths, pages):
        step, kept = mixer.inputs(len(plan.token_ids)), slice(1, 1 + held.stop - held.start)
        step[kept] = inputs[held]
        results.append(mixer.run(prepare(backend, plan, len(step), DEVICE), step, state)[kept])
    return torch.cat(results)


def run_whole(mixer, backend, inputs):
    plan = plan_of([len(inputs)], [NO_STATE], [], [range(mixer.pool.state_pages)])
    state = mixer.pool.layer(mixer.pool.fill(plan, DEVICE))
    return mixer.run(prepare(backend, plan, len(inputs), DEVICE), inputs, state)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (short_conv, ()),
        (delta, (1, 1)),
        pytest.param(ssd, (), marks=long),
        pytest.param(delta, (1, 2, 128, 128), marks=long),
        pytest.param(delta, (16, 32, 128, 128), marks=gpu),
        pytest.param(ssd, (8, 64, 128, 80), marks=gpu),
    ],
)
def test_invariant_bits_depend_on_neither_cuts_nor_drafts(make, sizes):
    lengths = [2, 1, 3, 1, 4, 1] + ([1] * 20 + [8, 2, 30, 5] * 9 if ON_GPU else [])
    mixer = make(HALF, *sizes)
    backend, inputs = mixer.backend(invariant=True), mixer.inputs(sum(lengths))
    whole = run_whole(mixer, backend, inputs)
    assert torch.equal(run_drafted(mixer, backend, inputs, lengths), whole)


@pytest.mark.parametrize(
    ("make", "sizes", "dtype"),
    [
        (delta, (1, 1), torch.float32),
        pytest.param(delta, (1, 2, 128, 128), HALF, marks=long),
        pytest.param(delta, (1, 2, 128, 128), torch.float32, marks=long),
        pytest.param(ssd, (1, 2, 128, 80), HALF, marks=long),
    ],
)
def test_a_long_chunk_goes_on_from_pending_tokens(make, sizes, dtype):
    mixer = make(dtype, *sizes)
    pages, inputs = [range(mixer.pool.state_pages)], mixer.inputs(24)
    plans = [
        plan_of([4], [NO_STATE], [(0, 1, 0)], pages),
        plan_of([1], [0], [(0, 1, 0)], pages, [3]),
        plan_of([18], [0], [(0, 18, 0)], pages, [4]),
        plan_of([2], [0], [], pages, [22]),
    ]
    backend, state = mixer.backend(), mixer.pool.layer(mixer.pool.fill(plans[0], DEVICE))
    expected = run_whole(mixer, ReferenceRecurrence(), inputs.float())
    for plan in plans:
        held = slice(plan.starts[0], plan.starts[0] + plan.counts[0])
        recur = prepare(backend, plan, len(plan.token_ids), DEVICE)
        assert_rows_close(mixer.run(recur, inputs[held], state), expected[held])


def test_decoding_writes_a_matrix_once_in_eight_tokens_and_heads_take_turns():
    mixer, written = ssd(HALF, 1, 2, 8, 8), []
    pages = [range(mixer.pool.state_pages)]
    plans = [plan_of([1], [0], [(0, 1, 0)], pages, [start]) for start in range(2, 10)]
    backend, memory = mixer.backend(), mixer.pool.fill(plans[0], DEVICE)
    matrices = mixer.pool.pieces(memory, pages[0])[1:3]
    for plan in plans:
        before = torch.stack(matrices)
        mixer.run(prepare(backend, plan, 1, DEVICE), mixer.inputs(1), mixer.pool.layer(memory))
        written.append((torch.stack(matrices) != before).flatten(1).any(1))
    assert torch.stack(written).sum(0).tolist() == [1, 1]
    assert torch.stack(written).sum(1).max() == 1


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
        recur = prepare(backend, plan, size, DEVICE, replayed=replayed)
        mixer.run(recur, mixer.inputs(size), state)
        return recorded

    dummy = launches([1], True)
    for counts in ([size], [1] * min(size, 64)):
        assert launches(counts, True) == dummy
        variants = [(kernel, *rest) for kernel, _, *rest in dummy]
        assert all((kernel, *rest) in variants for kernel, _, *rest in launches(counts, False))


def test_the_layout_has_room_for_every_store_of_every_chunk():
    limits, sizes = StepLimits(4 * 73, 4, 1), shapes.run_sizes(launcher().card, 2)
    places = np.ndindex(4, MAX_STORES_PER_CHUNK)
    stores = [(chunk, 65 + i, 4 + target) for target, (chunk, i) in enumerate(places)]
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
    starts = torch.zeros(size, dtype=torch.int32, device=DEVICE)
    dummy = plan_of([1], [NO_STATE], [], np.zeros((0, 1)))
    recur = backend.prepare(dummy, size, starts, replayed=True)
    mixer.run(recur, inputs, mixer.pool.layer(held))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = mixer.run(recur, inputs, mixer.pool.layer(held))

    for plan in plans:

        def replay(memory, plan=plan):
            held[: len(memory)] = memory
            backend.prepare(plan, size, starts, replayed=True)
            starts[: len(plan.starts)] = torch.from_numpy(plan.starts)
            graph.replay()
            memory.copy_(held[: len(memory)])
            return out

        check(mixer, plan, inputs, replay)
