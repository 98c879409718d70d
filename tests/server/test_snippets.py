"""Runs each page of the manual from top to bottom, on real weights.

Python blocks share their page's names, and a page may take an `engine` for granted. Of the shell's
commands, `curl` runs, and `sapwood` with a small model or a URL. `NOT_RUN` has the exceptions.
"""

import ast
import asyncio
import inspect
import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from itertools import takewhile

import pytest
import yaml

import sapwood
from tests.manual import PAGES, ROOT, blocks_of, commands_of, sapwood_arguments
from tests.server.running import Server, environment

URL = "http://127.0.0.1:30000"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_MODELS = re.compile(r"HuggingFaceTB/Smol|openai-community/gpt2|MiniLM")
CHEAP = ("README.md", "server.md", "anthropic.md", "tables.md")
# By page, text that marks a block, and what running that block would take.
NOT_RUN = {
    "adapters.md": {"lora": "adapter folders"},
    "bench.md": {"sapwood bench": "minutes of timing"},
    "clients.md": {"local": "those clients, and a model that calls tools"},
    "gguf.md": {"sapwood serve": "a GGUF file"},
    "several.md": {"sapwood rm": "a cache of its own"},
    "weights.md": {"changed.safetensors": "that file", "c10d": "a trainer's process group"},
}
REQUEST = {"messages": [{"role": "user", "content": "Name a tree."}], "max_tokens": 8}


class Reader:
    """Follows one page, in a folder that has the files which pages speak of."""

    def __init__(self, stack, smollm, default_server):
        self._stack, self._smollm, self._default_server = stack, smollm, default_server
        self._server, self._model = None, smollm
        self._names = {"__name__": "__main__"}

    def python(self, text):
        if re.search(r"\bengine\.", text) and not re.search(r"as engine\b|\bengine = ", text):
            self._names["engine"] = self._names.get("_granted") or self._grant_engine()
        code = compile(self._localised(text), "<page>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, self._names)):
            asyncio.run(result)

    def shell(self, command):
        if command.startswith("curl "):
            self._run(command.replace("curl", "curl --fail-with-body", 1))
        elif not (arguments := sapwood_arguments(command)):
            return
        elif "--url" not in arguments and not SMALL_MODELS.search(command):
            return  # its flags are checked in tests/docs
        elif arguments[0] != "serve":
            self._run(re.sub(r"\bsapwood ", f"{sys.executable} -m sapwood ", command, count=1))
        elif arguments[1:] != [MODEL]:
            words = [*map(self._localised, arguments[1:])]
            models = [*takewhile(lambda word: not word.startswith("-"), words)]
            self._model = models[0]
            self._server = self._stack.enter_context(Server(models, *words[len(models) :]))

    def _grant_engine(self):
        self._names["_granted"] = self._stack.enter_context(sapwood.Engine(self._model))
        return self._names["_granted"]

    def _localised(self, text):
        if URL in text:
            text = text.replace(URL, (self._server or self._default_server()).url)
        return text.replace(MODEL, self._smollm)

    def _run(self, command):
        result = subprocess.run(
            self._localised(command),
            shell=True,
            input="",
            capture_output=True,
            text=True,
            env=environment(),
        )
        assert result.returncode == 0, (command, result.stdout, result.stderr)


def param(page):
    return pytest.param(page, id=page.name, marks=[] if page.name in CHEAP else pytest.mark.long)


@pytest.mark.parametrize("page", [param(page) for page in PAGES if blocks_of(page)])
def test_a_page_runs(page, smollm, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    shutil.copy(ROOT / "tests" / "vision" / "cat.jpg", tmp_path)
    (tmp_path / "in.jsonl").write_text(json.dumps({"custom_id": "oak", "body": REQUEST}))
    marks = NOT_RUN.get(page.name, {})
    assert all(mark in page.read_text() for mark in marks)
    with ExitStack() as stack:
        stack.callback(sapwood.set_default_backend, None)
        reader = Reader(stack, smollm, lambda: request.getfixturevalue("smollm_server"))
        for block in blocks_of(page):
            if any(mark in block.text for mark in marks):
                continue
            if block.language == "python":
                reader.python(block.text)
            elif block.language == "csv":
                (tmp_path / "reviews.csv").write_text(block.text)
            elif block.language == "sh":
                for command in commands_of(block):
                    reader.shell(command)


def test_the_clusters_probes_are_answered(shared_server):
    deployment, *_ = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        assert shared_server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
