"""Programs on SmolLM2, served by a `Runtime`."""

import asyncio
import importlib.util
import json
import runpy
import socket
from pathlib import Path
from statistics import fmean

import httpx
import jsonschema
import pytest
import tiktoken

import sapwood as sgl
from sapwood.engine.inputs.text_files import load_text
from sapwood.protocol.errors import StartupError
from sapwood.srt.sampling.custom_logit_processor import CustomLogitProcessor
from tests.lang.scripted import say
from tests.worker.oracle import Oracle

ROOT = Path(__file__).parents[2]
QUESTION = "What is the capital of France?"
CHAT = sgl.user(QUESTION) + sgl.assistant(sgl.gen("x", max_tokens=8, temperature=0))
ANSWER = "The capital of France is Paris."


@pytest.fixture(scope="module")
def runtime(smollm):
    class Favour(CustomLogitProcessor):  # local, so that no other process could import it
        def __call__(self, logits, custom_param_list):
            for row, params in zip(logits, custom_param_list, strict=True):
                row[params["token_id"]] += 100
            return logits

    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        port = taken.getsockname()[1]
        settings = {"device": "cpu", "dtype": "float32", "max_total_tokens": 8192}
        settings["custom_logit_processors"] = [Favour]
        overrides = {"max_position_embeddings": 4096}
        started = sgl.Runtime(smollm, port=port, model_override_args=overrides, **settings)
    with started:
        assert started.server_args.port > port
        yield started
    with pytest.raises(ConnectionError):
        sgl.RuntimeEndpoint(started.url)


@pytest.fixture(autouse=True)
def default_backend(runtime):
    sgl.set_default_backend(runtime)


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return load_text(sgl.ServerArgs(smollm).split()[1])[0]


def example(name):
    names = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    return names["main"](), names


def test_few_shot_example():
    states, _ = example("few_shot")
    assert [state["answer"] for state in states] == [" Rome", " Tokyo", " Moscow"]
    assert all(state.get_meta_info("answer")["cached_tokens"] > 40 for state in states)


def test_chat_example(capsys):
    state, _ = example("chat")
    assert "Paris" in state["answer_0"] and state["answer_1"]
    assert capsys.readouterr().out == state.text()


def test_tree_of_thought_example():
    lines = example("tree_of_thought")[0].ret_value.splitlines()
    assert [line[:7] for line in lines[1:]] == ["Step 1:", "Step 2:"]


def test_judge_example():
    state, _ = example("judge")
    assert len(state["remark"]) == 3 and all(state["remark"])
    assert state.messages()[-1]["content"] == f"The essay is{state['grade']}."


def test_json_example():
    state, names = example("extract_json")
    jsonschema.validate(state.ret_value, names["PERSON"])
    assert state.ret_value["age"] == 34


def test_agent_example():
    state, _ = example("agent")
    assert (state["tool"], state["result"]) == ("multiply", 123 * 456)


def test_typed_gens():
    fields = {"int": "Legs: ", "float": "Weight in kg: ", "bool": "Is a pet: ", "str": "Name: "}
    expr = "A cat."
    for dtype, label in fields.items():
        expr += f"\n{label}" + sgl.gen(dtype, dtype=dtype)
    state = say(expr, temperature=0, max_new_tokens=12)
    assert state["int"] == str(int(state["int"])) and float(state["float"]) > 0
    assert state["bool"] in ("True", "False") and state["str"][0] == '"'


def test_select_agrees_with_transformers(smollm, tokenizer):
    oracle = Oracle(smollm)

    def logprobs(ids, start):
        rows = oracle.next_logprobs(ids)
        return [rows[place - 1, ids[place]].item() for place in range(start, len(ids))]

    method = sgl.unconditional_likelihood_normalized
    for prompt, choices in [
        ("The sky is ", ["#zq@", "blue"]),
        ("The sky is", [" #zq@", " blue"]),
        ("Count: 1 1 1 1 1", [" 1 1", "1", " two"]),
        ("It is a responsibiliti", ["es", " thing"]),
    ]:
        state = say(prompt + sgl.select("x", choices))
        gains = say(prompt + sgl.select("x", choices, choices_method=method)).get_meta_info("x")
        alone, *wholes = tokenizer.encode([prompt + choice for choice in ["", *choices]])
        means = []
        for index, ids in enumerate(wholes):
            start = next(i for i in range(len(ids)) if ids[: i + 1] != alone[: i + 1])
            expected = logprobs(ids, start)
            entries = state.get_meta_info("x")["input_token_logprobs"][index]
            assert [entry[1] for entry in entries] == ids[start:]
            assert [entry[0] for entry in entries] == pytest.approx(expected, abs=5e-4)
            means.append(fmean(expected))
            gain = means[-1] - fmean([0, *logprobs(ids[start:], 1)])
            got = gains["normalized_unconditional_prompt_logprobs"][index]
            assert got == pytest.approx(gain, abs=1e-3)
        assert state["x"] == choices[means.index(max(means))]
        assert "sky" not in prompt or state["x"].strip() == "blue"


def test_select_with_no_prompt():
    assert say(sgl.select("x", ["The zq@ #", "The United States"]))["x"] == "The United States"


def test_roles_give_the_chat_routes_tokens(runtime):
    state = say(CHAT, return_logprob=True, logprob_start_len=0)
    messages = [{"role": "user", "content": QUESTION}]
    expected = json.loads(runtime.endpoint.post("/v1/tokenize", {"messages": messages}))["tokens"]
    assert [entry[1] for entry in state.get_meta_info("x")["input_token_logprobs"]] == expected
    assert state["x"] == ANSWER and "SmolLM" in state.messages()[0]["content"]


def test_runtime_methods(runtime, tokenizer):
    prompt, params = "Oaks grow", {"temperature": 0, "max_new_tokens": 4}
    text = json.loads(runtime.generate(prompt, params))["text"]

    async def pieces():
        return [each async for each in runtime.async_generate(prompt, params)]

    assert text and "".join(asyncio.run(pieces())) == text
    assert asyncio.run(runtime.get_server_info())["context_length"] == 4096
    assert [runtime.get_tokenizer().encode("    42")] == tokenizer.encode(["    42"])
    with pytest.raises(ValueError, match="lora_path"):
        runtime.generate([prompt], lora_path=["a", "b"])
    with pytest.raises(RuntimeError, match="error"):
        runtime.encode(prompt)


@pytest.mark.parametrize("path", ["/generate", "/v1/completions", "/v1/chat/completions"])
def test_a_processor_is_chosen_by_name_over_http(runtime, path):
    def post(name, params):
        body = {"custom_logit_processor": name}
        if path == "/generate":
            body |= {"text": "a", "sampling_params": {"max_new_tokens": 3, "custom_params": params}}
        else:
            chat = {"messages": [{"role": "user", "content": "a"}]}
            body |= chat if "chat" in path else {"prompt": "a"}
            body |= {"max_tokens": 3, "custom_params": params}
        return httpx.post(runtime.url + path, json=body, timeout=120, trust_env=False)

    assert '"111"' in post("Favour", {"token_id": 33}).text
    failed = post("Favour", {"token": 33})
    assert "Favour failed (KeyError" in failed.text and failed.status_code < 500
    code = post(json.dumps({"callable": "80"}), None)
    assert code.status_code == 400 and "--custom-logit-processors" in code.text


def test_a_runtime_that_cannot_start_says_why(tmp_path):
    with pytest.raises(StartupError, match=str(tmp_path)):
        sgl.Runtime(model_path=tmp_path, port=0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("vendor", ["OpenAI", "Anthropic", "LiteLLM"])
def test_hosted_backends_on_our_own_server(runtime, vendor, stream):
    if not importlib.util.find_spec(vendor.lower()):
        pytest.skip(f"needs the extra {vendor.lower()}")
    url = runtime.url if vendor == "Anthropic" else f"{runtime.url}/v1"
    model = "openai/smollm" if vendor == "LiteLLM" else "smollm"
    backend = getattr(sgl, vendor)(model, base_url=url, api_key="none")
    state = say(CHAT, backend=backend, stream=stream)
    assert ("".join(state.text_iter("x")), state.get_meta_info("x")) == (ANSWER, {})


def test_an_openai_completion_model_selects_and_counts(runtime, tokenizer):
    ranks = {tokenizer.token_bytes(each): each for each in range(49152)}
    words = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"
    encoding = tiktoken.Encoding("smollm", pat_str=words, mergeable_ranks=ranks, special_tokens={})
    url = f"{runtime.url}/v1"
    backend = sgl.OpenAI("smollm", False, encoding=encoding, base_url=url, api_key="none")
    cities = [" the city of Rome", " the city of Paris", " zebras"]
    expr = "The capital of France is" + sgl.select("city", cities)
    state = say(expr + ". 1, 2, 3, " + sgl.gen_int("next", 1), backend=backend, temperature=0)
    assert (state["city"], state["next"]) == (cities[1], "4")
    assert state.get_meta_info("city") == {"scores": [3, 4, 0]}
    assert backend.token_usage.completion_tokens == 3


def test_the_requests_of_sglangs_own_client(runtime):
    """As its RuntimeEndpoint sends them in 0.5.23, with the parts of each reply that it reads."""
    with httpx.Client(base_url=runtime.url, timeout=120, trust_env=False) as http:

        def post(path, **body):
            return http.post(path, json=body).raise_for_status()

        assert http.get("/get_model_info").json()["model_path"]
        assert http.get("/server_info").json()["status"] == "ready"
        http.post("/flush_cache", headers={"Content-Type": "application/json"}).raise_for_status()
        post("/concate_and_append_request", src_rids=["a"], dst_rid="b")

        params = {
            **{"skip_special_tokens": True, "spaces_between_special_tokens": True},
            **{"max_new_tokens": 1, "min_new_tokens": 0, "n": 1, "ignore_eos": False},
            **{"stop": [], "stop_token_ids": [], "stop_regex": [], "regex": None},
            **{"temperature": 0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "json_schema": None},
            **{"frequency_penalty": 0.0, "presence_penalty": 0.0},
        }
        prompt = "The capital of France is"
        assert post("/generate", text=prompt, sampling_params=params).json()["text"] == " Paris"
        events = post("/generate", text=prompt, sampling_params=params, stream=True).text
        first, done = events.split("\n\n")[:2]
        assert (json.loads(first[5:])["text"], done) == (" Paris", "data: [DONE]")

        no_output = {"max_new_tokens": 0}
        for text, count in ("", 0), (prompt, 5):
            reply = post("/generate", text=text, sampling_params=no_output).json()
            assert reply["meta_info"]["prompt_tokens"] == count
        scored = {"return_logprob": True, "sampling_params": no_output | {"temperature": 0}}
        texts = [f"{prompt} Paris", f"{prompt} Rome"]
        replies = post(
            "/generate", text=texts, return_text_in_logprobs=True, logprob_start_len=3, **scored
        ).json()
        meta_info = replies[0]["meta_info"]
        assert [each[2] for each in meta_info["input_token_logprobs"]] == [
            " France",
            " is",
            " Paris",
        ]
        assert meta_info["output_token_logprobs"] == []
        replies = post("/generate", input_ids=[[5, 6], [7]], **scored).json()
        assert [each["meta_info"]["input_token_logprobs"] for each in replies] == [[], []]
