import random
from pathlib import Path

import pytest
import torch

import sapwood


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["llama-3.1-8b", "qwen3-30b-a3b", "qwen3.5-35b-a3b", "gemma-4-26b-a4b", "gpt-oss-20b"]
)
def test_default_sizes_hold_a_long_queue_and_a_huge_prompt(name):
    """It takes the whole card, so nothing may run beside it."""
    if torch.cuda.mem_get_info()[0] < 70 << 30:
        pytest.skip("needs 70 GiB of free GPU memory")
    rng = random.Random(0)
    longest = 40_000 if name == "qwen3-30b-a3b" else 100_000  # which its context holds
    # Together the first ones overflow the pool, with every row and the whole budget in use.
    lengths = [longest, *[1500] * 255, *rng.choices(range(1, 100), k=1745)]
    prompts = [rng.choices(range(128_000), k=length) for length in lengths]
    params = {"max_new_tokens": 40, "ignore_eos": True, "top_p": 0.9, "repetition_penalty": 1.1}
    shape = Path(__file__).parents[2] / "benchmarks/shapes" / name
    with sapwood.Engine(model_path=shape, load_format="dummy", skip_tokenizer_init=True) as engine:
        replies = engine.generate(
            input_ids=prompts,
            sampling_params=params,
            return_logprob=True,
            top_logprobs_num=5,
            logprob_start_len=[longest - 10_000] + [-1] * 2000,
        )
        assert engine.get_server_info()["internal_states"][0]["used_tokens"] == 0
    assert [len(reply["output_ids"]) for reply in replies] == [40] * 2001
    assert len(replies[0]["meta_info"]["input_token_logprobs"]) == 10_000
