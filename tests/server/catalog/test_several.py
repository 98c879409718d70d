"""Real servers of several models. In the first, two tiny ones must take turns."""

import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import openai
import pytest
import yaml

from sapwood.cli.main import main
from sapwood.protocol.footprint import Room
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.startup.sizing import GIB
from sapwood.worker.startup.survey import survey
from tests.adapters.making import make_adapter, speaking_checkpoint
from tests.manual import ROOT
from tests.server.browsing import visit
from tests.server.catalog.asking import body_for, cards, generate, metric, state
from tests.server.running import Server, environment, read_chunks, wait_until, worker_of

HELLO = [{"role": "user", "content": "Hello"}]
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    make_adapter(folder / "moss", speaking_checkpoint(folder / "oak"), size=1)
    speaking_checkpoint(folder / "ash", num_hidden_layers=3)
    return folder


def serving(shelf, *flags, **entries):
    """Any one of the models fits, and no two."""
    models = [{"model": str(shelf / n), "served_model_name": n} | x for n, x in entries.items()]
    (config := shelf / "config.yaml").write_text(yaml.safe_dump({"models": models}))
    settings = ModelSettings(str(shelf / "ash"), device="cpu", max_total_tokens=8192)
    size_gb = survey(settings, Room({}, None)).footprint.least_bytes / GIB
    return Server([], "--config", config, "--max-memory-gb", 1.6 * size_gb, *flags)


@pytest.fixture(scope="module")
def cramped(shelf):
    entries = {"gone": {}, "oak": {"enable_lora": True, "max_lora_rank": 4}, "ash": {}}
    with serving(shelf, "--enable-metrics", "--cache-dir", shelf / "kv", **entries) as server:
        assert "some take turns" in server.output
        assert {each["state"] for each in cards(server).values()} == {"failed", "unloaded"}
        yield server


def test_every_api_picks_its_model_and_lists_them_for_an_unknown_name(cramped):
    messages = anthropic.Anthropic(base_url=cramped.url, api_key="none", max_retries=0).messages
    asking = [
        lambda name: cramped.openai.chat.completions.create(
            model=name, messages=HELLO, max_tokens=1
        ),
        lambda name: cramped.openai.completions.create(model=name, prompt="Hi", max_tokens=1),
        lambda name: cramped.openai.responses.create(model=name, input="Hi", max_output_tokens=1),
        lambda name: messages.create(model=name, messages=HELLO, max_tokens=1),
        lambda name: ollama.Client(cramped.url).chat(name, HELLO, options={"num_predict": 1}),
    ]
    for ask in asking:
        assert ask("ash").model == "ash"
        assert ask("ash:latest").model.startswith("ash")
        for unknown in "elm", "ash:8b":
            errors = openai.NotFoundError, anthropic.NotFoundError, ollama.ResponseError
            with pytest.raises(errors, match=r"gone.*oak.*ash") as raised:
                ask(unknown)
            assert raised.value.status_code == 404
    assert cramped.http.post("/generate", json=body_for("elm")).status_code == 404
    assert cramped.http.get("/model_info?model=ash").json()["served_model_name"] == "ash"
    assert (state(cramped, "oak"), cards(cramped)["oak"]["task"]) == ("unloaded", "generate")


def test_looking_loads_nothing_and_a_failed_model_costs_the_others_nothing(cramped, capsys):
    generate(cramped, "ash")
    for path in "/health", "/health_generate", "/v1/loads", "/flush_cache", "/api/tags":
        assert cramped.http.get(path).status_code == 200
    foreign = cramped.http.get("/model_info?model=oak", headers={"sec-fetch-site": "cross-site"})
    assert foreign.status_code == 403
    page = cramped.post("/page/state")  # without a name: the first that can generate
    assert (page["shown"], "load" in page) == ("oak", False)
    assert ollama.Client(cramped.url).pull("oak").status == "success"
    with pytest.raises(ollama.ResponseError, match="'grove/elm' is not served: choose from"):
        ollama.Client(cramped.url).pull("grove/elm")
    assert "completion" in ollama.Client(cramped.url).show("oak").capabilities
    assert [each.model for each in ollama.Client(cramped.url).ps().models] == ["ash:latest"]
    assert main(["ps", "--url", cramped.url]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert rows[2:] == [["oak", "generate", "unloaded"], ["ash", "generate", "loaded"]]
    assert "does not exist" in cards(cramped)["gone"]["error"]


def test_keep_alive_unloads(cramped):
    client = ollama.Client(cramped.url)
    assert client.generate("ash", keep_alive="1h").done_reason == "load"
    assert client.generate("ash", keep_alive=0).done_reason == "unload"
    wait_until(lambda: state(cramped, "ash") == "unloaded")
    assert cards(cramped)["ash"]["memory_bytes"] == 0


def test_a_model_gives_way_after_its_requests_and_comes_back_as_it_was(cramped, shelf):
    cramped.post("/load_lora_adapter", lora_name="moss", lora_path=str(shelf / "moss"))
    taken = {"lora_name": "ash", "lora_path": str(shelf / "moss")}
    assert "leads to the model ash" in cramped.http.post("/load_lora_adapter", json=taken).text
    plain, adapted = (generate(cramped, name)["output_ids"] for name in ("oak", "moss"))
    assert plain != adapted
    session = cramped.post("/open_session")

    # This client reads nothing until the other model has answered.
    with cramped.send("/generate", **body_for("oak", 400, stream=True)) as stream:
        stream.recv(1, socket.MSG_PEEK)
        assert generate(cramped, "ash")["output_ids"] != plain
        assert (state(cramped, "oak"), state(cramped, "moss")) == ("unloaded", "unloaded")
        *_, last, done = read_chunks(stream)
    assert json.loads(last[6:])["meta_info"]["completion_tokens"] == 400 and "DONE" in done

    again = generate(cramped, "oak")
    assert (again["output_ids"], again["meta_info"]["cached_tokens"]) == (plain, 96)
    assert generate(cramped, "oak:moss")["output_ids"] == adapted
    assert cramped.http.post("/close_session", json={"session_id": session}).is_success
    assert metric(cramped, "generation_tokens_total", "oak") == 400 + 4 * 4


@pytest.mark.long
def test_callers_wait_for_a_paused_model_to_give_way_but_not_for_an_updated_one(shelf):
    with serving(shelf, "--enable-weight-updates", oak={}, ash={}) as server:
        server.post("/pause_generation?model=oak", mode="in_place")
        with server.send("/generate", **body_for("ash")) as waiting:
            wait_until(lambda: state(server, "ash") == "waiting")
            server.post("/continue_generation?model=oak")
            assert waiting.recv(100).startswith(b"HTTP/1.1 200")
        server.post("/update_weights_from_disk?model=ash", model_path=str(shelf / "ash"))
        refusal = server.http.post("/generate", json=body_for("oak"))
        assert refusal.status_code == 503 and "cannot give way" in refusal.text


@pytest.mark.long
def test_a_batch_takes_one_model_after_another(cramped):
    names = ["ash", "oak", "elm"] * 3
    lines = [
        {"custom_id": str(i), "body": {"model": name, "prompt": "Hi", "max_tokens": 1}}
        for i, name in enumerate(names)
    ]
    before = metric(cramped, "model_loads_total", "ash")
    client, content = cramped.openai, "\n".join(map(json.dumps, lines)).encode()
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    wait_until(lambda: client.batches.retrieve(batch.id).status == "completed")
    batch = client.batches.retrieve(batch.id)
    results = map(json.loads, client.files.content(batch.output_file_id).text.splitlines())
    answered = {int(each["custom_id"]): each["response"]["body"]["model"] for each in results}
    assert answered == {i: name for i, name in enumerate(names) if name != "elm"}
    assert batch.request_counts.failed == 3
    assert metric(cramped, "model_loads_total", "ash") - before <= 1


@pytest.mark.long
def test_the_page_shows_each_model_and_its_playground_loads_one(cramped, browser):
    generate(cramped, "oak")
    with visit(browser, cramped.url) as page:
        page.click("#models a:has-text('ash')")
        page.wait_for_selector("#absent:has-text('loads with its next request')")
        page.fill("#message", "Hello")
        page.click("#send")
        page.wait_for_selector(".pending:has-text('Waiting for the model to load')")
        page.focus("#models a[aria-current]")
        page.wait_for_selector("#models a:focus:has-text('generate · loaded')")
        assert page.is_visible("#charts") and state(cramped, "oak") == "unloaded"


@pytest.mark.long
def test_constant_callers_of_two_models_both_get_long_turns(cramped):
    counts, is_over = {"oak": 0, "ash": 0}, threading.Event()

    def num_loads():
        return sum(metric(cramped, "model_loads_total", name) for name in counts)

    def call(name):
        while not is_over.is_set():
            generate(cramped, name)
            counts[name] += 1

    before = num_loads()
    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call, name) for name in [*counts] * 2]
        try:
            wait_until(lambda: num_loads() >= before + 3, timeout_s=240)
        finally:
            is_over.set()
        assert [each.result() for each in callers] == [None] * 4
    assert min(counts.values()) > 20 * (num_loads() - before)


@pytest.mark.long
def test_a_model_that_failed_or_crashed_is_tried_again(shelf):
    with serving(shelf, late={"idle_timeout": 20}, oak={}) as server:

        def status():
            return server.http.post("/generate", json=body_for("late")).status_code

        assert status() == 503
        shutil.copytree(shelf / "oak", shelf / "late")
        wait_until(lambda: status() == 200)
        for _ in range(4):
            os.kill(pid := wait_until(lambda: worker_of(server)), signal.SIGKILL)
            wait_until(lambda: worker_of(server) != pid)
        wait_until(lambda: state(server, "late") == "failed")
        assert server.http.get("/health").is_success and generate(server, "oak")
        wait_until(lambda: status() == 200)
        wait_until(lambda: state(server, "late") == "unloaded")


@pytest.mark.long
def test_a_lone_model_may_be_unloaded_and_a_stop_waits_for_no_load(shelf):
    with Server(shelf / "oak", "--idle-timeout", 1) as server:
        expected, name = generate(server, "any")["output_ids"], str(shelf / "oak")
        wait_until(lambda: state(server, name) == "unloaded" and not worker_of(server))
        assert server.http.get("/health").is_success
        assert generate(server, "any")["output_ids"] == expected
        wait_until(lambda: state(server, name) == "unloaded")
        with server.send("/generate", **body_for("any")) as waiting:
            wait_until(lambda: state(server, name) == "loading")
            server.process.terminate()
            assert waiting.recv(100).startswith(b"HTTP/1.1 503")
        assert server.process.wait(30) == 0


@pytest.mark.long
def test_the_line_is_bounded_and_a_caller_who_leaves_it_unloads_nothing(shelf):
    with serving(shelf, "--max-queued-requests", 1, oak={}, ash={}) as server:
        expected = generate(server, "oak")["output_ids"]
        with server.send("/generate", **body_for("oak", 8000, stream=True)) as running:
            running.recv(1)
            os.kill(worker := worker_of(server), signal.SIGSTOP)  # so that it stays busy
            with server.send("/generate", **body_for("ash")):
                wait_until(lambda: state(server, "ash") == "waiting")
                assert server.http.post("/generate", json=body_for("ash")).status_code == 429
            wait_until(lambda: state(server, "ash") == "unloaded")
            os.kill(worker, signal.SIGCONT)
        assert generate(server, "oak")["output_ids"] == expected and worker_of(server) == worker


@pytest.mark.long
def test_the_retrieval_example(smollm, tmp_path):
    (tmp_path / "jays.md").write_text("Jays eat acorns, and bury more than they need.")
    (tmp_path / "owls.md").write_text("Owls eat mice, which they hunt at night.")
    (tmp_path / "ash.txt").write_text("Ash, or frêne, burns well while green.", "latin-1")
    (tmp_path / "trees.md").write_text("나무 " * 160)  # more tokens than the reranker reads
    with Server([smollm, EMBEDDER, RERANKER]) as server:
        assert cards(server)[EMBEDDER]["max_model_len"] == 256  # of its context's 512
        example = runpy.run_path(str(ROOT / "examples" / "rag.py"))["main"]
        answer, sources = example(tmp_path, "What do jays eat?", server.url)
        assert "acorns" in answer and sources[0].endswith("jays.md")
        with pytest.raises(SystemExit, match="not a folder with text"):
            example(tmp_path / "none", "What do jays eat?", server.url)
        # Without a name, each route takes the model that is meant for it.
        assert server.post("/rerank", query="a", documents=["b"])["model"] == RERANKER
        assert server.post("/v1/embeddings", input="a")["model"] == EMBEDDER
        assert (
            "cannot embed"
            in server.http.post("/api/embed", json={"model": RERANKER, "input": "a"}).text
        )
        assert {each["state"] for each in cards(server).values()} == {"loaded"}


def test_no_two_models_have_one_name(tmp_path):
    command = [sys.executable, "-m", "sapwood", "serve", "./a", "./a", "--port", "0"]
    ended = subprocess.run(command, env=environment(), cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 1 and "two models or adapters are called ./a" in ended.stderr
