import math
import random
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest

from sapwood.engine.inputs import checks, encoding
from sapwood.protocol.errors import RequestError
from sapwood.protocol.request import LogprobOptions, Request, Sampling
from tests.engine.jobs import TOKENIZER, VOCAB_SIZE, job_of
from tests.text.samples import EOS

BAD_PARAMS = {
    "n": [0, 1025, 1.5, True, "2"],
    "max_new_tokens": [-1, 2.5, 199, 2**63, 10**5000],
    "min_new_tokens": [-1, 129],
    "temperature": [-0.1, math.nan, math.inf, np.float32("inf"), "hot", True, 10**400],
    "top_k": [-2, 1.5],
    "top_p": [0, 1.01],
    "min_p": [-0.1, 1.1],
    "frequency_penalty": [-2.1, 2.1],
    "presence_penalty": [-2.1, math.nan],
    "repetition_penalty": [0, 2.1],
    "logit_bias": [[1], {"x": 1}, {"-1": 1}, {VOCAB_SIZE: 1}, {1: 2e9}, {1: None}, {1: 1, "1": 2}],
    "sampling_seed": [2**63, -(2**63) - 1, 0.5, False],
    "stop": [5, [5], [""], "\ud800", ["x"] * 65, "x" * 1025],
    "stop_regex": ["(", "x?", ["x"] * 9],
    "stop_token_ids": [5, [VOCAB_SIZE], [True], [1] * 1025],
    "ignore_eos": [1, "true"],
    "no_stop_trim": [0],
    "skip_special_tokens": ["no"],
    "spaces_between_special_tokens": [2],
    "stream_interval": [0],
    "regex": [7, {"a": 1}, "x" * (2**20 + 1)],
    "json_schema": [[{}], {"const": math.nan}],
    "custom_params": [[1], {"a": object()}],
    "beam_width": [2],
}
BAD_FIELDS = {
    "input_ids": [
        *([], [[]], [5, VOCAB_SIZE], [-3], [2**40], [1.0], [5, True], ["5"], [None], 5, "55"),
        *([[5], 5], [5, [5]], [[[5]]], [5] * 200, np.array([2**32 + 5]), np.array([1.0])),
    ],
    "text": ["too"],
    "sampling_params": [5, [{}], {"temprature": 0}, {5: 1}],
    "rid": [5, "", ["a"], "x" * 257, "\udfff"],
    "cache_salt": [5, "x" * 257],
    "stream": ["yes"],
    "return_logprob": [1],
    "return_text_in_logprobs": [1],
    "logprob_start_len": [-2, 3],
    "top_logprobs_num": [-1, 900_000, VOCAB_SIZE + 1],
    "token_ids_logprob": [5, [VOCAB_SIZE], [[1]], [1] * 1025],
    "image_data": ["tree.png", [None, "tree.png"]],
    "lora_path": ["adapter"],
    "session_params": [5, {"id": "a", "parent": "b"}],
    "return_hidden_states": [True],
    "custom_logit_processor": ["{}", "Unknown", 5],
    "priority": [-1, 5, True, [0, 1]],
}


def refusal(body, *arguments, **options):
    with pytest.raises(RequestError) as raised:
        job_of(body, *arguments, **options)
    assert len(str(raised.value)) < 250
    return raised.value


@pytest.mark.parametrize("name", BAD_PARAMS)
def test_a_bad_sampling_parameter_is_named(name):
    for value in BAD_PARAMS[name]:
        assert refusal({"input_ids": [5, 6], "sampling_params": {name: value}}).field == name


@pytest.mark.parametrize("name", BAD_FIELDS)
def test_a_bad_field_is_named(name):
    for value in BAD_FIELDS[name]:
        assert refusal({"input_ids": [5, 6], "return_logprob": True, name: value}).field == name


@pytest.mark.parametrize("text", [None, "", [], ["a", ""], ["a", 5], 5, b"a", "a\ud800"])
def test_bad_text_is_named(text):
    assert refusal({"text": text}).field == "text"


def test_any_value_in_any_field_is_refused_or_can_be_sent(monkeypatch):
    rng = random.Random(0)
    values = [each for listed in (*BAD_PARAMS.values(), *BAD_FIELDS.values()) for each in listed]
    values += [None, {}, (), object(), np.int64(3), np.array(3), np.str_("a"), {(): ()}, 1e-320]
    grammars = Mock(compile=lambda constraint: constraint.text)  # vetting takes a process
    monkeypatch.setattr(checks, "Grammars", lambda *_: grammars)
    num_accepted = 0
    for _ in range(10_000):
        body = {"input_ids": rng.choice([[5, 6], [[5], [6]]]), "sampling_params": {}}
        body["return_logprob"] = True
        target, names = rng.choice([(body, BAD_FIELDS), (body["sampling_params"], BAD_PARAMS)])
        target[rng.choice([*names])] = rng.choice(values)
        try:
            job = job_of(body)
        except RequestError:
            continue
        num_accepted += 1
        for each in job.prompts:
            sent = msgspec.msgpack.encode(each.request)
            assert msgspec.msgpack.decode(sent, type=Request) == each.request
            assert 0 <= each.token_ids.min() <= each.token_ids.max() < VOCAB_SIZE
    assert num_accepted > 500


def test_null_and_empty_mean_the_default():
    params = dict.fromkeys(BAD_PARAMS) | {"stop": [], "regex": "", "max_new_tokens": 128}
    params["beam_width"] = 1
    body = dict.fromkeys(BAD_FIELDS) | {"input_ids": [5], "sampling_params": params}
    body |= {"image_data": [], "lora_path": [None], "return_hidden_states": False, "novel": 1}
    body["priority"] = 0
    assert job_of(body).prompts[0].request == job_of({"input_ids": [5]}).prompts[0].request


@pytest.mark.parametrize(
    ("params", "sampling"),
    [
        ({"temperature": 1e-7}, Sampling(temperature=0)),
        ({"temperature": 1e300}, Sampling(temperature=1e20)),
        ({"repetition_penalty": 1e-300}, Sampling(repetition_penalty=1e-20)),
        ({"top_k": 2**62}, Sampling()),
        ({"top_k": np.int64(5), "logit_bias": {"7": 1}}, Sampling(top_k=5, logit_bias={7: 1.0})),
    ],
)
def test_extreme_values_reach_the_worker_within_its_range(params, sampling):
    assert job_of({"text": "a", "sampling_params": params}).prompts[0].request.sampling == sampling


def test_eos_ids_are_merged_and_ignored_together():
    params = [{"stop_token_ids": [7]}, {"stop_token_ids": [7], "ignore_eos": True}]
    prompts = job_of({"text": ["a", "b"], "sampling_params": params}).prompts
    assert [prompt.request.stop_token_ids for prompt in prompts] == [{EOS, 9, 7}, set()]


def test_in_a_batch_scalars_are_shared_and_lists_are_per_item():
    body = {"input_ids": np.array([[5, 6, 7], [8, 9, 10]]), "sampling_params": {"n": 2}, "rid": "r"}
    body |= {"return_logprob": True, "logprob_start_len": [0, -1], "token_ids_logprob": [3, 4]}
    job = job_of(body)
    assert [job.rid_of(index) for index in range(4)] == ["r_0_0", "r_0_1", "r_1_0", "r_1_1"]
    expected = [LogprobOptions(0, 0, [3, 4]), LogprobOptions(None, 0, [3, 4])]
    assert [prompt.request.logprobs for prompt in job.prompts] == expected

    assert refusal(body | {"rid": ["a"]}).problem == "has 1 values for 2 prompts"
    assert refusal(body | {"rid": ["a", "a"]}).field == "rid"
    assert refusal(body | {"sampling_params": [{"n": 2}, {}]}).field == "n"
    assert "item 1" in refusal(body | {"logprob_start_len": [0, 4]}).problem


def test_a_request_must_fit_the_context_and_the_pool():
    body = {"input_ids": [5] * 150, "sampling_params": {"max_new_tokens": None}}
    assert job_of(body).prompts[0].request.max_new_tokens == 50
    assert "make 278, but the model's context holds 200" in str(refusal({"input_ids": [5] * 150}))
    small_pool = refusal(body, info={"max_request_tokens": 100, "max_total_tokens": 100})
    assert "150 tokens, but the KV cache (--max-total-tokens) holds 100" in str(small_pool)


@pytest.mark.parametrize(("length", "kept", "new"), [(10, 10, 128), (150, 150, 50), (300, 199, 1)])
def test_auto_truncate_keeps_the_start_of_the_prompt(length, kept, new):
    body = {"input_ids": [*range(length)], "sampling_params": {"min_new_tokens": 128}}
    (prompt,) = job_of(body, allow_auto_truncate=True).prompts
    assert prompt.token_ids.tolist() == [*range(kept)]
    assert prompt.request.max_new_tokens == prompt.request.min_new_tokens == new


def test_only_the_native_api_reads_an_empty_prompt():
    body = {"text": "", "sampling_params": {"max_new_tokens": 0}}
    assert len(job_of(body).prompts[0].token_ids) == 0
    assert refusal(body, {"allows_empty_prompt": False}).field == "text"


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input_ids": [[5]] * 17, "sampling_params": {"n": 1024}}, "n"),
        ({"input_ids": [5] * 70_000, "sampling_params": {"n": 1024}}, "input_ids"),
        (
            {"input_ids": [5] * 90_000, "logprob_start_len": 0, "top_logprobs_num": 400},
            "top_logprobs_num",
        ),
        (
            {"input_ids": [[5]] * 65, "sampling_params": [{"stop_regex": "a"} for _ in range(65)]},
            "stop_regex",
        ),
    ],
)
def test_totals_are_limited_unless_the_caller_is_trusted(body, field):
    body = body | {"return_logprob": True}
    info = {"max_request_tokens": 100_000}
    assert refusal(body, info=info).field == field
    assert job_of(body, {"is_trusted": True}, info=info).prompts


@pytest.mark.parametrize("field", ["logit_bias", "stop_token_ids", "token_ids_logprob"])
def test_a_list_of_ids_counts_once_for_each_choice(field):
    ids = range(VOCAB_SIZE)
    params = {"n": 1024, "max_new_tokens": 0}
    body = {"input_ids": [[5]] * 16, "sampling_params": params, "return_logprob": True}
    assert job_of(body).num_choices == 16_384
    holder = body if field == "token_ids_logprob" else params
    holder[field] = dict.fromkeys(ids, 1) if field == "logit_bias" else list(ids)
    assert refusal(body).field == field
    assert job_of(body, {"is_trusted": True}).num_choices == 16_384


@pytest.fixture
def tokenized(monkeypatch):
    """The characters in each call of the tokenizer, which is given about 1,000 at once."""
    sizes, encode = [], TOKENIZER.encode

    def counting(texts, **options):
        sizes.append(sum(map(len, texts)))
        return encode(texts, **options)

    monkeypatch.setattr(encoding, "CHARACTERS_AT_ONCE", 1000)
    monkeypatch.setattr(TOKENIZER, "encode", counting)
    return sizes


def test_a_huge_text_is_refused_or_cut_without_being_read_whole(tokenized):
    text = "oak and ash " * 10_000
    error = refusal({"text": ["oak", text]})
    assert "holds 200" in str(error) and "item 1" in str(error) and not tokenized
    assert "over 5000 tokens" in str(refusal({"text": text}, info={"max_request_tokens": 5000}))
    (cut,) = job_of({"text": text}, allow_auto_truncate=True).prompts
    assert max(tokenized) <= len(text) // 3
    (whole,) = job_of({"text": text}, info={"max_request_tokens": 10**6}).prompts
    assert whole.token_ids.tolist() == TOKENIZER.encode([text])[0]
    assert cut.token_ids.tolist() == whole.token_ids[:199].tolist()


def test_a_batch_is_tokenized_in_groups_and_only_up_to_its_first_fault(tokenized):
    texts = [f"oak {index}" for index in range(1000)]
    assert "item 1 " in str(refusal({"text": ["oak", "", *texts]}))
    assert len(tokenized) == 1
    prompts = job_of({"text": texts}).prompts
    assert max(tokenized) < 1010
    assert [prompt.token_ids.tolist() for prompt in prompts] == TOKENIZER.encode(texts)


def test_a_batch_is_refused_for_its_longest_text_before_the_others_are_read(tokenized):
    assert "item 1000 " in str(refusal({"text": ["oak"] * 1000 + ["森" * 300]}))
    assert sum(tokenized) == 300


def test_text_beyond_the_models_vocabulary_points_at_the_tokenizer():
    error = refusal({"text": "oak"}, info={"vocab_size": 10})
    assert error.field == "text" and "--tokenizer-path" in error.problem


def test_without_a_tokenizer_whatever_needs_text_is_refused():
    assert refusal({"text": "a"}, tokenizer=None).field == "text"
    body = {"input_ids": [5], "sampling_params": {"stop": "a"}}
    assert refusal(body, tokenizer=None).field == "stop"


def test_salt_and_extra_key_cannot_be_traded_for_each_other():
    pairs = [(None, None), ("ab", None), ("a", "b"), (None, "ab")]
    jobs = [job_of({"text": "a", "cache_salt": salt, "extra_key": key}) for salt, key in pairs]
    assert len({job.prompts[0].request.cache_salt for job in jobs}) == len(pairs)
