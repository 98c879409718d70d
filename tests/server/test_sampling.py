"""Every parameter takes effect, for its own request only."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.replies import CHAT, COMPLETIONS, PROMPTS, both_ways, joined, roughly


def texts(server, path=COMPLETIONS, **fields):
    reply = server.post(path, **PROMPTS[path] | {"max_tokens": 8} | fields)
    return [choice["text"] for choice in joined([reply])]


def test_chat_samples_are_independent_and_share_one_prompt(server):
    fields = {"seed": 1, "max_tokens": 8, "ignore_eos": True, "top_k": -1}
    choices, usage = both_ways(server, CHAT, n=3, **fields)
    _, alone = both_ways(server, CHAT, **fields)
    assert len({choice["text"] for choice in choices}) == 3
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (alone["prompt_tokens"], 24)


@pytest.mark.parametrize("as_ids", [False, True])
def test_choices_are_indexed_prompt_by_prompt(server, tokenizer, as_ids):
    prompts = ["Oak", "Ash and elm"]
    ids = [tokenizer.encode(prompt).ids for prompt in prompts]
    fields = {"prompt": ids if as_ids else prompts, "n": 2, "echo": True, "seed": 1}
    choices, usage = both_ways(server, COMPLETIONS, **fields)
    assert [choice["text"][:3] for choice in choices] == ["Oak", "Oak", "Ash", "Ash"]
    assert len({choice["text"] for choice in choices}) == 4
    assert usage["prompt_tokens"] == len(ids[0]) + len(ids[1])
    assert usage["completion_tokens"] == 4 * 16


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_seed_repeats_alone_and_among_other_traffic(server, path):
    def sample(seed):
        return texts(server, path, temperature=0.8, top_k=-1, seed=seed)[0]

    first = sample(11)
    with ThreadPoolExecutor(6) as pool:
        again, once_more, *others = pool.map(sample, [11, 11, 12, None, None, None])
    assert first == again == once_more
    assert len({first, *others}) == 5


def test_a_mixed_batch_gives_each_what_it_gets_alone(server):
    extras = [
        ({}, {}),
        ({}, {"return_logprob": True, "token_ids_logprob": [7, 3], "logprob_start_len": 0}),
        ({"repetition_penalty": 1.8, "frequency_penalty": 2, "logit_bias": {"900": 9}}, {}),
        ({"temperature": 1, "sampling_seed": 4, "top_p": 0.5, "min_p": 0.1}, {}),
    ]

    def run(extra):
        params = {"temperature": 0, "max_new_tokens": 24} | extra[0]
        reply = server.post("/generate", text="ha ha ha ha", sampling_params=params, **extra[1])
        logprobs = {key: value for key, value in reply["meta_info"].items() if "logprobs" in key}
        return [reply["output_ids"], logprobs]

    alone = [run(extra) for extra in extras]
    with ThreadPoolExecutor(len(extras)) as pool:
        assert list(pool.map(run, extras)) == roughly(alone)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_filter_can_leave_only_the_best_token(server, narrowing):
    assert texts(server, **narrowing) == texts(server, temperature=0) != texts(server)


def test_frequency_penalty_breaks_a_loop(server):
    looping = {"temperature": 0, "logit_bias": {"900": 20}, "max_tokens": 16}
    assert texts(server, **looping) != texts(server, **looping, frequency_penalty=2)


def test_a_tiny_repetition_penalty_draws_tokens_from_the_prompt(server, tokenizer):
    prompt = list(range(900, 940))
    (text,) = texts(server, prompt=prompt, max_tokens=1, temperature=0, repetition_penalty=0.001)
    assert text in [tokenizer.decode([token_id]) for token_id in prompt]


def test_the_extras_about_stopping(server, forcing, tokenizer):
    ending = forcing("yes<|im_end|> no")
    assert texts(server, **ending, ignore_eos=True) == ["yes no"]
    assert texts(server, **ending, min_tokens=2) == ["yes no"]
    kept = texts(server, **ending, ignore_eos=True, skip_special_tokens=False)
    assert kept == ["yes<|im_end|> no"]
    colours = forcing("red green blue")
    assert texts(server, **colours, stop_token_ids=[tokenizer.token_to_id("Ġgreen")]) == ["red"]
    assert texts(server, **colours, stop="ee", no_stop_trim=True) == ["red gree"]
    assert texts(server, **colours, stop_regex="e+n") == ["red gr"]


def test_chat_alone_takes_its_defaults_from_the_generation_config(server):
    configured, openai = {"temperature": 0.5, "top_k": 3}, {"temperature": 1, "top_k": -1}
    for path, used, unused in (CHAT, configured, openai), (COMPLETIONS, openai, configured):
        default = texts(server, path, seed=1)
        assert default == texts(server, path, seed=1, **used)
        assert default != texts(server, path, seed=1, **unused)
