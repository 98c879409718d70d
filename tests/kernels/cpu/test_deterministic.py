"""`--enable-deterministic-inference` through a whole worker, under random traffic."""

import random

import pytest

pytest.importorskip("sapwood.kernels.cpu._native")

from sapwood.kernels import backend
from sapwood.protocol.request import LogprobOptions, Sampling
from tests.checkpoints import tiny_checkpoint
from tests.models.variants import DELTA
from tests.worker.test_loop import joined, make_request, make_worker, run

SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 40,
}
LATENT = {
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 16,
    "q_lora_rank": None,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
}
MODELS = [
    ("llama", {}, {"dtype": "bfloat16"}),
    ("gemma2", {"sliding_window": 100}, {"torchao_config": "int4wo-32"}),
    ("qwen2_moe", SHARED_EXPERT, {"quantization": "w8a8_int8"}),
    ("deepseek_v3", LATENT, {"kv_cache_dtype": "fp8_e4m3"}),
    ("qwen3_5_text", DELTA, {"dtype": "bfloat16"}),
]


def distinct_results(folder, monkeypatch, num_workers, runs_each, **settings):
    """Workers differ in chunks, threads and room, and each starts with nothing cached."""
    rng, results = random.Random(0), set()
    prompt, seeded = rng.choices(range(256), k=300), Sampling(temperature=1.0, top_p=0.9, seed=7)
    for _ in range(num_workers):
        monkeypatch.setattr(backend, "count_threads", lambda: rng.randint(1, 3))
        sizes = {
            "chunked_prefill_size": rng.randint(20, 400),
            "max_total_tokens": rng.choice([416, 4096]),
        }
        worker = make_worker(folder, device="cpu", overlap=False, **sizes, **settings)
        for _ in range(runs_each):
            others = [prompt[: rng.randrange(300)] + rng.choices(range(256), k=9) for _ in range(5)]
            requests = [
                make_request(id, ids, rng.randint(1, 30)) for id, ids in enumerate(others, 1)
            ]
            requests = requests[: rng.randint(0, 5)]
            place = rng.randint(0, len(requests))
            own = make_request(0, prompt, 24, sampling=seeded, logprobs=LogprobOptions(None, 2))
            events = run(worker, [*requests[:place], own, *requests[place:]])[place]
            assert len(joined(events, "logprobs")) == 24
            results.add(repr((joined(events, "token_ids"), joined(events, "logprobs"))))
    return len(results)


@pytest.mark.parametrize("size", [(3, 2), pytest.param((20, 10), marks=pytest.mark.long)])
@pytest.mark.parametrize(("family", "config", "settings"), MODELS)
def test_a_seeded_request_has_one_result(tmp_path, monkeypatch, family, config, settings, size):
    folder, flag = (
        tiny_checkpoint(tmp_path, family, **config),
        {"enable_deterministic_inference": True},
    )
    assert distinct_results(folder, monkeypatch, *size, **flag, **settings) == 1


def test_without_the_flag_the_same_traffic_changes_it(tmp_path, monkeypatch):
    assert distinct_results(tiny_checkpoint(tmp_path), monkeypatch, 3, 2) > 1
