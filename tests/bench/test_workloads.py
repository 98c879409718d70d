"""Published figures compare with each other only while these numbers stay as they are."""

from dataclasses import replace

import pytest

from sapwood.bench.ceilings import Ceilings
from sapwood.bench.roofline import roofline_s
from sapwood.bench.workloads import DEFAULT_NAMES, NAMES, Shared, Workload, build
from sapwood.models.config import read_config
from sapwood.protocol.settings import ModelSettings

H100 = Ceilings("H100", 3.2e12, 709e12)


@pytest.fixture
def shape(pytestconfig):
    return lambda name: read_config(
        ModelSettings(pytestconfig.rootpath / "benchmarks/shapes" / name)
    )


@pytest.mark.parametrize(
    ("name", "num_prompts", "input_tokens", "output_tokens", "longest", "temperature"),
    [
        ("single", 1, 128, 512, 640, 0),
        ("batch", 256, 144_831, 144_160, 2044, 0.6),
        ("prefix", 256, 256 * 4160, 256 * 256, 4416, 0.6),
        ("prefill", 32, 32 * 4096, 32, 4097, 0),
        ("tree", 256, 256 * 3136, 256 * 128, 3264, 0.6),
        ("n16", 16, 16 * 1024, 256 * 256, 1280, 0.6),
        ("filtered", 256, 144_831, 144_160, 2044, 0.6),
        ("few", 16, 16 * 512, 16 * 256, 768, 0.6),
        ("long", 1, 100_000, 64, 100_064, 0),
        ("chat", 300, 328_214, 56_041, 8188, 0.6),
        ("stall", 41, 16 * 128 + 100_000 + 24 * 64, 16 * 512 + 25 * 8, 100_008, 0.6),
        ("agents", 96, 16 * 60_000, 96 * 48, 15_048, 0.6),
        ("crowd", 384, 64 * 60_000, 384 * 48, 15_048, 0.6),
        ("3x20+5", 3, 60, 15, 25, 0.6),
    ],
)
def test_sizes(name, num_prompts, input_tokens, output_tokens, longest, temperature):
    work = build(name)
    assert (len(work.prompts), work.input_tokens) == (num_prompts, input_tokens)
    assert (work.output_tokens, work.longest) == (output_tokens, longest)
    assert work.sampling["temperature"] == temperature


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("llama-3.1-8b", [2.40952803328, 13.2152672520365, 2.39754485794664, 2.77901951618419]),
        ("qwen3-0.6b", [0.19774767104, 5.32784072723077, 0.646429948172636, 0.249677534657174]),
    ],
)
def test_rooflines(shape, model, expected):
    seconds = [roofline_s(build(name), shape(model), H100) for name in DEFAULT_NAMES]
    assert seconds == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("vocab_size", [2, 256, 128_256])
def test_a_seed_changes_only_the_ids_and_they_fit_the_vocabulary(vocab_size):
    first, second = (build("batch", vocab_size, seed) for seed in (0, 1))
    assert first.prompts != second.prompts
    assert [*map(len, first.prompts), *first.new_tokens] == [
        *map(len, second.prompts),
        *second.new_tokens,
    ]
    assert max(map(max, first.prompts)) == min(vocab_size, 10_000) - 1


def test_each_turn_of_a_conversation_follows_the_last_and_goes_on_from_it():
    work = build("agents")
    num_shared = 15 * 3000
    for prompt, (_, after) in zip(work.prompts, work.cues, strict=True):
        earlier = work.prompts[0][:3000] if after is None else work.prompts[after]
        assert prompt[:-2000] == earlier
        num_shared += 0 if after is None else len(earlier)
    assert round(num_shared / work.input_tokens, 2) == 0.8


@pytest.mark.parametrize("name", [each for each in NAMES if each not in ("agents", "crowd")])
def test_what_is_declared_shared_is_what_the_prompts_share(name):
    work = build(name)
    for end in (64, 2048, 3072, 3136, 4096):
        heads = [tuple(prompt[:end]) for prompt in work.prompts if len(prompt) >= end]
        repeats = sum(len(span.prompts) - 1 for span in work.shared if span.start < end <= span.end)
        assert len(set(heads)) == len(heads) - repeats
    for prompts, _, end in work.shared:
        assert len({tuple(work.prompts[index][:end]) for index in prompts}) == 1


def test_the_roofline_computes_and_reads_each_distinct_token_once(shape):
    prompts = [[1, 2, 3, 4], [1, 2, 3, 5, 6], [1, 2, 7], [8, 9]]
    spans = [Shared(range(3), 0, 2), Shared(range(2), 2, 3)]
    work = Workload(prompts, [2, 4, 5, 6], num_samples=3, shared=spans)
    config = shape("qwen3-0.6b")
    layer_weights, head_weights, kv_bytes, pair_flops = 440_401_920, 155_582_464, 114_688, 229_376

    def tokens_at(step):
        """Each token, named by the path that leads to it."""
        sequences = [
            (*prompt, *[("sample", sample)] * step)
            for prompt, new_tokens in zip(prompts, work.new_tokens, strict=True)
            for sample in range(3)
            if step < new_tokens
        ]
        return {path[: end + 1] for path in sequences for end in range(len(path))}

    reads = 6 * 2 * (layer_weights + head_weights)
    reads += sum(kv_bytes * len(tokens_at(step)) for step in range(1, 6))
    assert roofline_s(work, config, Ceilings("", 1, 1e30)) == pytest.approx(reads, rel=1e-12)

    flops = sum(2 * layer_weights + pair_flops * (len(path) - 0.5) for path in tokens_at(0))
    prefill = replace(work, new_tokens=[1] * 4)
    assert roofline_s(prefill, config, Ceilings("", 1e30, 1)) == pytest.approx(flops, rel=1e-12)


def test_the_roofline_reads_windows_states_and_four_bit_experts(shape):
    def step_bytes(model, prompts, shared=()):
        config, ceilings = shape(model), Ceilings("", 1, 1e30)
        one, two = (Workload(prompts, [n] * len(prompts), shared=list(shared)) for n in (1, 2))
        return roofline_s(two, config, ceilings) - roofline_s(one, config, ceilings)

    def growth(model, length):
        return step_bytes(model, [[0] * (length + 1)]) - step_bytes(model, [[0] * length])

    assert growth("gemma-4-26b-a4b", 1000) == pytest.approx(220 << 10)
    assert growth("gemma-4-26b-a4b", 2000) == pytest.approx(20 << 10)
    pair = [[0] * 2000, [0] * 2000]
    saved = step_bytes("gemma-4-26b-a4b", pair)
    saved -= step_bytes("gemma-4-26b-a4b", pair, [Shared(range(2), 0, 1500)])
    assert saved == pytest.approx((1500 * 20 << 10) + ((1500 - 977) * 200 << 10))

    state_bytes = 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    second = step_bytes("qwen3.5-9b", [[0], [1]]) - step_bytes("qwen3.5-9b", [[0]])
    assert second == pytest.approx(state_bytes + (2 * 32 << 10))

    attention, router, experts = 2 * 72 * 64 * 2880, 32 * 2880, 4 * 3 * 2880 * 2880
    weights = 2 * (24 * (attention + router) + 201_088 * 2880) + 24 * experts * 17 / 32
    assert step_bytes("gpt-oss-20b", [[0]]) == pytest.approx(weights + (2 * 48 << 10))
