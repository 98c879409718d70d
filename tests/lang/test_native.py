"""`Engine` and `RuntimeEndpoint` alike, on a model whose template and tokenizer both add BOS."""

import asyncio
import json
import runpy
import sys
from pathlib import Path

import pytest

import sapwood as sgl
from sapwood import utils
from sapwood.engine.inputs.text_files import load_text
from tests.checkpoints import tiny_checkpoint
from tests.lang.scripted import say
from tests.server.running import SMALL, environment, wait_until
from tests.text import samples

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content | trim }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SCORED = {"return_logprob": True, "logprob_start_len": 0, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    backend = samples.byte_fallback()
    folder = tiny_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=backend.get_vocab_size())
    backend.save(str(folder / "tokenizer.json"))
    config = {**samples.CONFIG, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def launched(model):
    """Starts while the engine does. It streams deltas, where the engine streams the whole text."""
    variables = " ".join(
        f"{name}={environment()[name]}" for name in ("PYTHONPATH", "OMP_NUM_THREADS")
    )
    process, port = utils.launch_server_cmd(
        f"{variables} python -m sapwood.launch_server --model-path {model} {' '.join(SMALL)} \\\n"
        f"--api-key oak --incremental-streaming-output --file-storage-path {model / 'stored'}"
    )
    yield process, f"http://127.0.0.1:{port}"
    utils.terminate_process(process)


@pytest.fixture(scope="module")
def engine(model, launched):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        started = sgl.Engine(model, device="cpu", dtype="float32", max_total_tokens=32768)
    with started:
        yield started


@pytest.fixture(scope="module")
def endpoint(launched):
    process, url = launched
    utils.wait_for_server(url, timeout=180, process=process)
    return sgl.RuntimeEndpoint(url, api_key="oak")


@pytest.fixture(params=["engine", "endpoint"])
def backend(request):
    sgl.set_default_backend(chosen := request.getfixturevalue(request.param))
    return chosen


def prompt_ids(state):
    return [entry[1] for entry in state.get_meta_info("x")["input_token_logprobs"]]


def test_a_prompt_has_one_bos_with_roles_or_without(backend, endpoint):
    said = [("system", "the oak "), ("user", " a tree"), ("assistant", "yes"), ("user", "森")]
    expr = sum((getattr(sgl, role)(text) for role, text in said[1:]), sgl.system(said[0][1]))
    ids = prompt_ids(say(expr + sgl.assistant(sgl.gen("x", 1)), **SCORED))
    messages = [{"role": role, "content": text} for role, text in said]
    assert ids == json.loads(endpoint.post("/v1/tokenize", {"messages": messages}))["tokens"]
    for each in (
        ids,
        prompt_ids(say("the oak" + sgl.gen("x", 1), **SCORED)),
        prompt_ids(say("the oak" + sgl.user("a") + sgl.gen("x", 1), **SCORED)),
        prompt_ids(say(sgl.user("a") + "the oak" + sgl.gen("x", 1), **SCORED)),
    ):
        assert each[0] == samples.BOS and each.count(samples.BOS) == 1


def test_a_stream_equals_the_plain_run(backend):
    expr = "the oak" + sgl.gen("x", 20, top_logprobs_num=2)
    plain, streamed = (say(expr, stream=stream, **SCORED) for stream in (False, True))
    assert "".join(streamed.text_iter()) == plain.text() != "the oak"
    for name in "input_token_logprobs", "output_token_logprobs":
        ids = [[entry[1] for entry in each.get_meta_info("x")[name]] for each in (plain, streamed)]
        assert ids[0] == ids[1] != []
    assert len(streamed.get_meta_info("x")["output_top_logprobs"]) == 20


def test_samples_choices_and_the_cache(backend):
    state = say("the oak" + sgl.gen("x", 4, n=3) + sgl.select("y", ["a", "the tree"]))
    assert len(state["x"]) == 3 and state.text() == "the oak" + state["x"][0] + state["y"]
    assert sgl.get_server_info()["internal_states"][0]["cached_tokens"] > 0
    wait_until(sgl.flush_cache)
    assert sgl.get_server_info()["internal_states"][0]["cached_tokens"] == 0


@pytest.mark.filterwarnings("ignore:a program failed")
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_shows_through_the_variable(backend, stream):
    with pytest.raises(KeyError, match="top_p: must be"):
        say("a" + sgl.gen("x", top_p=7), stream=stream)["x"]
    with pytest.raises(KeyError, match="temperature"):
        say("a" + sgl.select("x", ["a"], temperature=1), stream=stream)["x"]


@pytest.mark.filterwarnings("ignore:a program failed")
def test_every_request_of_a_run_names_its_adapter(endpoint, monkeypatch):
    request, named = type(endpoint)._request, []

    def spy(self, body):
        named.append(body.get("lora_path"))
        return request(self, body | {"lora_path": None})

    @sgl.function
    def program(s):
        s += "Oaks grow slowly. " * 5
        s.fork(2)
        s += sgl.select("x", [" a", " b"], choices_method=sgl.unconditional_likelihood_normalized)
        for own in None, "ash", "":
            s += sgl.gen(max_tokens=1, lora_path=own)

    monkeypatch.setattr(type(endpoint), "_request", spy)
    program.run_batch([[], []], backend=endpoint, num_threads=1, lora_path="oak")
    assert named == ["oak", *["oak", "oak", "oak", "oak", "oak", "ash", None] * 2]
    with pytest.raises(ValueError, match=r"^lora_path: the OpenAI backend"):
        program.run(backend=sgl.OpenAI("m", api_key="none"), lora_path="oak")


def test_an_aborted_gen_is_a_failure(engine):
    state = say("a" + sgl.gen("x", 8000, ignore_eos=True), backend=engine, stream=True)
    next(state.text_iter("x"))
    engine.abort_request(abort_all=True)
    with pytest.raises(KeyError, match="aborted"):
        state["x"]


def test_an_endpoint_needs_its_key_and_can_be_told_a_template(endpoint):
    with pytest.raises(RuntimeError, match="Unauthorized"):
        sgl.RuntimeEndpoint(endpoint.base_url)
    told = sgl.RuntimeEndpoint(endpoint.base_url, "oak", chat_template_name="vicuna_v1.1")
    assert told.get_chat_template().name == "vicuna_v1.1"
    assert told.get_model_name() == endpoint.get_model_name() != ""


def test_waiting_for_a_server_that_exits():
    process, port = utils.launch_server_cmd(f"{sys.executable} -c 'raise SystemExit(3)'")
    with pytest.raises(RuntimeError, match="status 3"):
        utils.wait_for_server(f"http://127.0.0.1:{port}", process=process)
    with pytest.raises(TimeoutError):
        utils.wait_for_server(f"http://127.0.0.1:{port}", timeout=0.01)


def test_merged_streams(engine):
    params = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}

    async def pieces():
        return [each async for each in utils.async_stream_and_merge(engine, "the", params)]

    text = engine.generate("the", params)["text"]
    assert utils.stream_and_merge(engine, "the", params) == "".join(asyncio.run(pieces())) == text


def test_programs_reach_the_hit_rate_that_their_prompts_allow(engine, model):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "programs.py"))
    tokenizer, _ = load_text(sgl.ServerArgs(model).split()[1])
    assert benchmark["cache_use"](engine, tokenizer, num_programs=6)
