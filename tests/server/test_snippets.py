"""Follows each page of the manual from top to bottom, on real weights, as its reader would.

Python blocks share their page's names. A page may take an `engine` and a running server for
granted. `EXCUSED`, in tests/manual.py, lists all that is left out.
"""

import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file

import sapwood
from tests.manual import PAGES, ROOT, is_excused, sapwood_arguments, steps_of
from tests.server.running import Server, environment

URL = "http://127.0.0.1:30000"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "Qwen/Qwen3.5-4B"  # for which the small one stands in
CHEAP = ("README.md", "server.md", "other-apis.md", "tables.md")


def write_adapter(path, smollm):
    from tests.adapters.making import make_adapter  # which imports PEFT

    make_adapter(path, smollm, size=0.01)


def write_gguf(path, smollm):
    from tests.checkpoints import tiny_checkpoint
    from tests.models.gguf.writing import converted, write

    folder = tiny_checkpoint(Path("original"), "llama")
    write(path, *converted(folder, "llama", {"proj": "Q8_0"}))


# What pages expect their reader to have, and how to make each.
FILES = {
    "cat.jpg": lambda path, _: shutil.copy(ROOT / "tests" / "vision" / path, path),
    "examples": lambda path, _: shutil.copytree(ROOT / path, path),
    "docs": lambda path, _: shutil.copytree(ROOT / path, path),
    "sql-adapter": write_adapter,
    "tax-adapter": write_adapter,
    "model.gguf": write_gguf,
    "changed.safetensors": lambda path, _: save_file({"model.norm.weight": torch.ones(576)}, path),
}


class Reader:
    def __init__(self, stack, smollm, default_server):
        self._stack, self._smollm, self._default_server = stack, smollm, default_server
        self._server, self._serving = None, stack.enter_context(ExitStack())
        self._engine = None
        self._names = {"__name__": "__main__"}

    def follow(self, step):
        for name, make in FILES.items():
            if re.search(rf"[\s\"=@]{re.escape(name)}\b", step.text) and not Path(name).exists():
                make(name, self._smollm)
        if step.file:
            Path(step.file).write_text(self._localised(step.text))
        else:
            {"python": self._python, "sh": self._shell}[step.language](step.text)

    def _python(self, text):
        if re.search(r"\bengine\.", text) and "as engine:" not in text:
            self._engine = self._engine or self._stack.enter_context(sapwood.Engine(self._smollm))
            self._names["engine"] = self._engine
        exec(compile(self._localised(text), "<page>", "exec"), self._names)

    def _shell(self, command):
        match sapwood_arguments(command):
            case ["serve", *words]:
                self._serve(words)
            case ["pull" | "list" | "rm", *_]:  # the machine's own cache is not ours to change
                self._run(f"{command} --download-dir downloads")
            case _ if "rag.py" in command:
                self._run(f"{command} --url {URL}")
            case _:
                self._run(re.sub("^curl", "curl --fail-with-body", command))

    def _serve(self, words):
        self._serving.close()
        self._server = None
        if words != [MODEL]:
            words = [*map(self._localised, words)]
            models = [*takewhile(lambda word: not word.startswith("-"), words)]
            server = Server(models, *words[len(models) :], usual=())
            self._server = self._serving.enter_context(server)

    def _localised(self, text):
        if URL in text:
            text = text.replace(URL, (self._server or self._default_server()).url)
        return text.replace(LARGE_MODEL, MODEL).replace(MODEL, self._smollm)

    def _run(self, command):
        """With the Python and the Sapwood under test, installed or not."""
        programs = (
            f'python() {{ "{sys.executable}" "$@"; }}; sapwood() {{ python -m sapwood "$@"; }}'
        )
        result = subprocess.run(
            f"{programs}; {self._localised(command)}",
            shell=True,
            input="",
            capture_output=True,
            text=True,
            env=environment(),
        )
        assert result.returncode == 0, (command, result.stdout, result.stderr)


def cases():
    for page in PAGES:
        if steps := [step for step in steps_of(page) if not is_excused(page, step)]:
            marks = [] if page.name in CHEAP else pytest.mark.long
            yield pytest.param(steps, id=page.name, marks=marks)


@pytest.mark.parametrize("steps", [*cases()])
def test_a_page_runs(steps, smollm, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    with ExitStack() as stack:
        reader = Reader(stack, smollm, lambda: request.getfixturevalue("smollm_server"))
        for step in steps:
            reader.follow(step)


def test_the_clusters_probes_are_answered(shared_server):
    deployment, *_ = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        assert shared_server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
