"""Adapters through every way in: a real server, and `Engine`."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

import sapwood as sgl
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.settings import ServerSettings
from sapwood.server.admin.folders import permitted_path
from tests.adapters.making import EVERYTHING, adapted_model, make_adapter, speaking_checkpoint
from tests.checkpoints import tiny_checkpoint
from tests.server.running import Server, wait_until, worker_of

ADMIN = {"Authorization": "Bearer heartwood"}
PROMPT = [3 + index % 200 for index in range(100)]
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return speaking_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def shelf(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shelf")
    for seed, name in enumerate(["ash", "elm", "oak"]):
        make_adapter(folder / name, base, seed, size=1, target_modules=EVERYTHING)
    return folder


@pytest.fixture(scope="module")
def greedy(base, shelf):
    """PEFT's output for each adapter."""
    ids, outputs = torch.tensor([PROMPT]), {}
    for name in [None, "ash", "elm", "oak"]:
        model = adapted_model(base, name and shelf / name)
        output = model.generate(input_ids=ids, max_new_tokens=8, eos_token_id=None)
        outputs[name] = output[0, len(PROMPT) :].tolist()
    assert len(set(map(tuple, outputs.values()))) == 4
    return outputs


@pytest.fixture(scope="module")
def server(base, shelf):
    flags = ["--served-model-name", "grove", "--admin-api-key", "heartwood", "--load-dirs", shelf]
    paths = ["--lora-paths", f"ash={shelf}/ash", f"elm={shelf}/elm", "--max-loras-per-batch", 2]
    with Server(base, *flags, *paths, "--max-loaded-loras", 4) as server:
        yield server
        server.assert_unharmed()


def generate(server, name, **fields):
    body = {"input_ids": PROMPT, "sampling_params": GREEDY, "lora_path": name} | fields
    return server.post("/generate", **body)


def manage(server, verb, **body):
    response = server.http.post(f"/{verb}_lora_adapter", json=body, headers=ADMIN)
    assert response.status_code == (200 if response.json()["success"] else 400)
    return response.json()


def test_a_batch_names_one_adapter_or_one_for_each_item(server, greedy):
    for given, names in (["elm", None, "ash"],) * 2, ("ash", ["ash"] * 3):
        replies = generate(server, given, input_ids=[PROMPT] * 3)
        assert [reply["output_ids"] for reply in replies] == [greedy[name] for name in names]


@pytest.mark.parametrize("name", ["yew", ["ash", "yew"], ["ash"], 7, {"a": 1}])
def test_an_unknown_adapter_is_the_requests_fault(server, name):
    response = server.http.post("/generate", json={"input_ids": [[5], [6]], "lora_path": name})
    assert response.status_code == 400 and "lora_path" in response.text


def test_a_models_name_picks_an_adapter_on_every_route(server, base):
    def chat(model, **extra):
        reply = server.openai.chat.completions.create(
            model=model, messages=HELLO, max_tokens=8, temperature=0, extra_body=extra
        )
        assert reply.model == ("ash" if extra or model.endswith("ash") else "grove")
        return reply.choices[0].message.content

    expected = chat("grove", lora_path="ash")
    assert chat("grove:ash") == chat("ash") == chat("any:ash") == expected != chat("grove")
    assert chat("default") == chat(str(base)) == chat("grove")
    with pytest.raises(openai.BadRequestError, match=r"asp.*choose from .*grove.*ash.*elm"):
        chat("asp")
    fields = {"model": "grove:ash", "temperature": 0}
    response = server.post("/v1/responses", input=HELLO, max_output_tokens=8, **fields)
    message = server.post("/v1/messages", messages=HELLO, max_tokens=8, **fields)
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == expected
    query = {"query": [5], "items": [[6]], "label_token_ids": [7]}
    scores = [server.post("/v1/score", model=each, **query)["scores"] for each in ("grove", "ash")]
    assert scores[0] != scores[1]
    for model, extra, param in [
        ("grove:yew", {}, "model"),
        ("grove:", {}, "model"),
        ("grove:ash", {"lora_path": "elm"}, "lora_path"),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(model, **extra)
        assert refusal.value.param == param

    cards = [(each.id, each.parent) for each in server.openai.models.list()]
    assert cards == [("grove", None), ("ash", "grove"), ("elm", "grove")]
    assert server.openai.models.retrieve("grove:elm").id == "elm"


def test_a_program_runs_under_an_adapter(server):
    @sgl.function
    def program(s):
        s += "Oak" + sgl.gen("text", max_tokens=6, temperature=0, ignore_eos=True)
        s += sgl.select("pick", ["one", "two"])

    backend = sgl.RuntimeEndpoint(server.url)
    state = program.run(backend=backend, lora_path="elm")
    params = GREEDY | {"max_new_tokens": 6}
    reply = server.post("/generate", text="Oak", sampling_params=params, lora_path="elm")
    assert state["text"] == reply["text"] != program.run(backend=backend)["text"]


def test_a_name_that_is_loaded_again_has_the_new_weights_and_a_cold_cache(server, shelf, greedy):
    for folder in "oak", "elm":
        loaded = manage(server, "load", lora_name="new", lora_path=folder)["loaded_adapters"]
        assert loaded == {name: f"{shelf}/{name}" for name in ("ash", "elm")} | {
            "new": f"{shelf}/{folder}"
        }
        for num_cached in 0, len(PROMPT) - 1:
            reply = generate(server, "new")
            assert reply["output_ids"] == greedy[folder]
            assert reply["meta_info"]["cached_tokens"] == num_cached
        assert "new" not in manage(server, "unload", lora_name="new")["loaded_adapters"]


def test_a_request_that_was_accepted_outlives_its_adapters_name(server, greedy):
    manage(server, "load", lora_name="new", lora_path="oak")
    server.http.post("/pause_generation", json={"mode": "in_place"}, headers=ADMIN)
    with ThreadPoolExecutor() as pool:
        try:
            held = pool.submit(generate, server, "new")
            server.wait_for(num_running=0, num_waiting=1)
            assert manage(server, "unload", lora_name="new")["success"]
            body = {"input_ids": PROMPT, "lora_path": "new"}
            assert server.http.post("/generate", json=body).status_code == 400
        finally:
            server.http.post("/continue_generation", headers=ADMIN)
        assert held.result()["output_ids"] == greedy["oak"]


def test_loading_is_for_administrators_and_within_limits(server, base, shelf):
    for verb in "load", "unload":
        body = {"lora_name": "ash", "lora_path": "oak"}
        assert server.http.post(f"/{verb}_lora_adapter", json=body).status_code == 401
    (shelf / "link").symlink_to(base)
    (shelf / "empty").mkdir()
    assert manage(server, "load", lora_name="held", lora_path="oak", pinned=True)["success"]
    for body, problem in [
        ({"lora_name": "ash"}, "unload it first"),
        ({"lora_name": "grove"}, "own name"),
        ({"lora_name": ""}, "lora_name: must be a string of at least 1"),
        ({"pinned": True}, "one slot must be left"),
        ({"lora_path": "empty"}, "no adapter_config.json"),
        ({"lora_path": None}, "lora_path: is required"),
        *(({"lora_path": path}, "--load-dirs") for path in (str(base), "..", "link", "a\0")),
    ]:
        reply = manage(server, "load", **{"lora_name": "new", "lora_path": "oak"} | body)
        assert problem in reply["error_message"] and len(reply["loaded_adapters"]) == 3
    assert manage(server, "load", lora_name="fourth", lora_path="oak")["success"]
    full = manage(server, "load", lora_name="fifth", lora_path="oak")
    assert "--max-loaded-loras" in full["error_message"]
    unloaded = [manage(server, "unload", lora_name=name) for name in ("held", "fourth", "fifth")]
    assert [reply["success"] for reply in unloaded] == [True, True, False]


def test_a_server_that_others_reach_loads_nothing_unless_told_who_may_or_from_where():
    for settings in {}, {"host": "0.0.0.0", "admin_api_key": "k"}:
        assert permitted_path(ServerSettings(**settings), "lora_path", "/a") == "/a"
    with pytest.raises(RequestError, match="--load-dirs or --admin-api-key"):
        permitted_path(ServerSettings(host="0.0.0.0", api_key="k"), "lora_path", "/a")


@pytest.mark.long
def test_a_restarted_worker_has_every_adapter_that_can_still_be_read(server, shelf, greedy):
    shutil.copytree(shelf / "oak", shelf / "gone")
    for name in "oak", "gone":
        assert manage(server, "load", lora_name=name, lora_path=name)["success"]
    shutil.rmtree(shelf / "gone")
    os.kill(worker_of(server), signal.SIGKILL)
    wait_until(lambda: "serving again" in server.output, timeout_s=180)
    for name, output in greedy.items():
        assert generate(server, name)["output_ids"] == output
    response = server.http.post("/v1/completions", json={"prompt": PROMPT, "model": "gone"})
    assert response.status_code == 400 and "load it anew" in response.text
    assert all(manage(server, "unload", lora_name=name)["success"] for name in ("oak", "gone"))


@pytest.mark.long
@pytest.mark.parametrize("devices", [{}, {"tp_size": 2}, {"dp_size": 2}], ids=str)
def test_an_engine_loads_an_adapter_on_all_of_its_devices(base, shelf, greedy, devices):
    settings = {"device": "cpu", "dtype": "float32", "max_total_tokens": 4096, **devices}
    paths = {"lora_paths": {"ash": shelf / "ash"}, "max_loras_per_batch": 1}
    with sgl.Engine(base, load_balance_method="round_robin", **paths, **settings) as engine:
        assert engine.load_lora_adapter("oak", shelf / "oak").success
        assert "no adapter_config" in engine.load_lora_adapter("bad", base)["error_message"]
        names = ["ash", "ash", "oak", "oak", None]
        replies = engine.generate(input_ids=[PROMPT] * 5, sampling_params=GREEDY, lora_path=names)
        assert [reply["output_ids"] for reply in replies] == [greedy[name] for name in names]
        assert [*engine.unload_lora_adapter("ash").loaded_adapters] == ["oak"]
        with pytest.raises(ValueError, match="lora_path: no adapter called 'ash'"):
            engine.generate(input_ids=PROMPT, lora_path="ash")


@pytest.mark.long
def test_an_adapter_for_another_model_stops_the_start(shelf, tmp_path):
    other = tiny_checkpoint(tmp_path, intermediate_size=128)
    with pytest.raises(StartupError, match=r"--lora-paths .*ash: base_model\.model\..*another"):
        sgl.Engine(other, lora_paths=[shelf / "ash"], skip_tokenizer_init=True)
