"""One entry for each token, aligned with the text, from the model's own distribution."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.server.replies import CHAT, COMPLETIONS, both_ways, roughly


@pytest.fixture(scope="module")
def oracle(model):
    """Token ids -> [position, vocabulary] logprobs of the token that follows each position."""
    reference = AutoModelForCausalLM.from_pretrained(model)
    return torch.no_grad()(lambda ids: reference(torch.tensor([ids])).logits[0].log_softmax(-1))


def test_scoring_a_prompt(server, tokenizer, oracle):
    prompt = "Oaks grow slowly"
    (choice,), usage = both_ways(
        server, COMPLETIONS, prompt=prompt, echo=True, logprobs=1, max_tokens=0
    )
    ids, logprobs = tokenizer.encode(prompt).ids, choice["logprobs"]
    rows = oracle(ids)[:-1]
    assert (choice["text"], choice["finish"], usage["completion_tokens"]) == (prompt, "length", 0)
    assert "".join(logprobs["tokens"]) == "<|im_start|>" + prompt
    expected = [row[token_id].item() for row, token_id in zip(rows, ids[1:], strict=True)]
    assert logprobs["token_logprobs"] == roughly([None, *expected])
    best = [top and [*top.values()] for top in logprobs["top_logprobs"]]
    assert best == roughly([None, *([row.max().item()] for row in rows)])


def test_scoring_is_the_same_from_a_warm_cache(server):
    body = {"prompt": list(range(1000, 1300)), "echo": True, "logprobs": 1, "max_tokens": 0}
    cold, warm = (server.post(COMPLETIONS, **body)["choices"][0]["logprobs"] for _ in range(2))
    assert len(cold["token_logprobs"]) == 300
    assert warm == roughly(cold)


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_locate_each_token_in_the_text(server, tokenizer, forcing, echo, as_ids):
    text = "Åsen 松 oak"
    prompt = tokenizer.encode(text).ids if as_ids else text
    fields = {"prompt": prompt, "echo": echo, "logprobs": 0, **forcing("go 森x🌲 ok")}
    (choice,), _ = both_ways(server, COMPLETIONS, **fields)
    assert choice["text"] == text * echo + "go 森x🌲 ok"
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert offsets == sorted(offsets) and offsets[0] == 0
    for token, offset in list(zip(tokens, offsets, strict=True))[echo:]:  # less BOS
        is_partial = token.startswith("bytes:")
        spelling = bytes.fromhex(token[6:].replace("\\x", "")) if is_partial else token.encode()
        assert (
            spelling in choice["text"][offset : offset + len(spelling.decode("latin-1"))].encode()
        )
        assert is_partial or choice["text"].startswith(token, offset)


def test_values_come_before_bias_penalties_and_temperature(server, tokenizer, oracle):
    prompt = [5, 6, 7]
    fields = {"temperature": 0.02, "top_p": 0.2, "logit_bias": {"900": 50}, "presence_penalty": 1}
    (choice,), _ = both_ways(server, COMPLETIONS, prompt=prompt, logprobs=5, max_tokens=3, **fields)
    rows, logprobs = oracle([*prompt, 900, 900])[-3:], choice["logprobs"]
    assert choice["text"] == tokenizer.decode([900] * 3)
    assert logprobs["token_logprobs"] == roughly(rows[:, 900].tolist())
    tops = [[*top.values()] for top in logprobs["top_logprobs"]]
    assert tops == roughly(rows.topk(5).values.tolist())


def test_native_values_stay_finite_when_tokens_are_masked(server):
    params = {"temperature": 0.02, "top_p": 0.2, "max_new_tokens": 2, "min_new_tokens": 2}
    asked = {"return_logprob": True, "top_logprobs_num": 5, "token_ids_logprob": [2]}
    meta = server.post("/generate", text="Oak", sampling_params=params, **asked)["meta_info"]
    rows = meta["output_top_logprobs"] + meta["output_token_ids_logprobs"]
    assert [type(entry[0]) for row in rows for entry in row] == [float] * 12


def test_forced_tokens_are_marked_and_counted(server):
    regex = "Oaks grow slowly: [ab]"
    (choice,), _ = both_ways(server, CHAT, logprobs=True, regex=regex, temperature=0)
    entries = choice["logprobs"]["content"]
    forced = [entry["token"] for entry in entries if entry.get("forced")]
    assert "".join(forced) == "Oaks grow slowly:" and len(forced) < len(entries)
    for stop, num_sampled in ((None, len(entries) - len(forced)), ("grow", 0)):
        params = {"regex": regex, "stop": stop, "temperature": 0}
        meta = server.post("/generate", text="Oak", sampling_params=params)["meta_info"]
        assert meta["completion_tokens"] > meta["completion_tokens_wo_jump_forward"]
        assert bool(meta["completion_tokens_wo_jump_forward"]) == bool(num_sampled)


def test_every_native_event_has_the_prompts_mean(server):
    asked = {"return_logprob": True, "logprob_start_len": 1}
    params = {"max_new_tokens": 4, "ignore_eos": True}
    for event in server.stream(
        "/generate", text="Oaks grow slowly", sampling_params=params, **asked
    ):
        meta = event["meta_info"]
        scores = [entry[0] for entry in meta["input_token_logprobs"][1:]]
        assert meta["normalized_prompt_logprob"] == pytest.approx(sum(scores) / len(scores))


@pytest.mark.parametrize(("script", "text"), [("🦉", "🦉"), ("yes<|im_end|> no", "yes")])
def test_chat_bytes_join_to_the_text(server, forcing, script, text):
    (choice,), usage = both_ways(server, CHAT, logprobs=True, top_logprobs=3, **forcing(script))
    entries = choice["logprobs"]["content"]
    assert len(entries) == usage["completion_tokens"] > 1
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == choice["text"] == text
    assert all(len(entry["top_logprobs"]) == 3 for entry in entries)
