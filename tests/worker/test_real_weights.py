"""In float32, greedy ids and logprobs are transformers', on whichever device is found."""

from functools import cache
from importlib.util import find_spec

import pytest
import torch

import sapwood
from tests.worker.oracle import Oracle, real_prompts

GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def oracle(smollm):
    oracle = Oracle(smollm)
    logits = cache(lambda token_ids: Oracle.logits(oracle, list(token_ids)))
    oracle.logits = lambda token_ids: logits(tuple(token_ids))
    return oracle


@pytest.fixture(scope="module")
def prompts(smollm):
    return real_prompts(smollm)


def check(engine, oracle, prompts, params=GREEDY, **options):
    replies = engine.generate(
        input_ids=prompts, sampling_params=params, return_logprob=True, **options
    )
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply["output_ids"]) == params["max_new_tokens"]
        oracle.check_greedy(prompt, reply)
    return [reply["meta_info"] for reply in replies]


def test_alone_and_batched_with_a_cold_and_a_warm_cache(smollm, oracle, prompts):
    with sapwood.Engine(model_path=smollm, dtype="float32", max_total_tokens=4096) as engine:
        for prompt in prompts[0], prompts[-1]:
            (cold,) = check(engine, oracle, [prompt])
            (warm,) = check(engine, oracle, [prompt])
            assert (cold["cached_tokens"], warm["cached_tokens"]) == (0, len(prompt) - 1)
        engine.flush_cache()
        cold = check(engine, oracle, prompts)
        assert all(meta["cached_tokens"] >= 64 for meta in cold[1:4])  # shared in flight
        warm = check(engine, oracle, prompts)
        assert [meta["cached_tokens"] + 1 for meta in warm] == list(map(len, prompts))
        for start in 0, 70:
            scored = check(engine, oracle, prompts[:2], logprob_start_len=start)
            assert len(scored[0]["input_token_logprobs"]) == len(prompts[0]) - start


def test_chunked_and_after_preemption(smollm, oracle, prompts):
    with sapwood.Engine(
        model_path=smollm,
        dtype="float32",
        max_total_tokens=256,
        chunked_prefill_size=23,
        schedule_conservativeness=0,
        speculative_algorithm="none",  # with drafts, one request may end before the pool is full
    ) as engine:
        check(engine, oracle, prompts, logprob_start_len=0)
        metas = check(engine, oracle, prompts[-3:], GREEDY | {"max_new_tokens": 72})
        assert any(meta["num_retractions"] for meta in metas)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "switches",
    [
        {},
        {"disable_cuda_graph": True, "disable_overlap_schedule": True, "disable_radix_cache": True},
        {"attention_backend": "torch_native", "sampling_backend": "pytorch"},
        {"enable_torch_compile": True, "disable_tree_attention": True},
        pytest.param(
            {"attention_backend": "flashinfer", "sampling_backend": "flashinfer"},
            marks=pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer"),
        ),
    ],
)
def test_bfloat16_is_as_near_to_the_truth_as_transformers_bfloat16(smollm, switches):
    exact, rounded = (Oracle(smollm, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16))
    # Long enough to be read as a tree, and ending at different times so that every size runs.
    prompts = real_prompts(smollm, repeats=12) * 4
    params = [GREEDY | {"max_new_tokens": 4 + 3 * index} for index in range(len(prompts))]
    with sapwood.Engine(
        model_path=smollm, dtype="bfloat16", max_total_tokens=32768, **switches
    ) as engine:
        replies = engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True)
        info = engine.get_server_info()
    assert all(info[name] == value for name, value in switches.items())
    if not switches:
        assert info["cuda_graphs"] and info["overlap"]
    our_errors, their_errors, regrets = [], [], []
    for prompt, reply in zip(prompts, replies, strict=True):
        output = reply["output_ids"]
        truth, theirs = (o.next_logprobs(prompt + output)[-len(output) :] for o in (exact, rounded))
        ours = torch.tensor([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])
        chosen = range(len(output)), output
        our_errors.append(ours - truth[chosen])
        their_errors.append(theirs[chosen] - truth[chosen])
        regrets.append(truth.amax(-1) - truth[chosen])
    ours, theirs = torch.cat(our_errors).abs(), torch.cat(their_errors).abs()
    print(f"logprob error: ours {ours.mean():.4f}, transformers' {theirs.mean():.4f}")
    assert ours.mean() < 1.25 * theirs.mean()
    assert ours.max() < 2 * theirs.max()
    assert torch.cat(regrets).max() < 2 * theirs.max()  # other tokens only at near ties
