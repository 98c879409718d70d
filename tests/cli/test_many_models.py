"""Naming several models, and the commands of the hub's cache."""

import os
import subprocess
import sys

import pytest

from sapwood.cli.main import main, parse
from sapwood.cli.several import models_from_args
from sapwood.protocol.errors import StartupError
from tests.server.running import environment

CONFIG = """
dtype: float16
models:
  - org/plain
  - {model: org/own, served-model-name: own, dtype: bfloat16, context_length: 99}
"""


def models_of(tmp_path, *words, config=None):
    if config:
        (tmp_path / "config.yaml").write_text(config)
        words = *words, "--config", str(tmp_path / "config.yaml")
    models = models_from_args(parse(["serve", *words])[1])
    return [(each.served_model_name, each.dtype, each.context_length) for each in models]


def test_the_command_line_outranks_an_entry_and_that_the_file(tmp_path):
    plain, own = ("org/plain", "float16", None), ("own", "bfloat16", 99)
    assert models_of(tmp_path, config=CONFIG) == [plain, own]
    assert models_of(tmp_path, "own", "org/plain", config=CONFIG) == [own, plain]
    assert models_of(tmp_path, "org/own", "--dtype", "auto", config=CONFIG) == [("own", "auto", 99)]
    assert [name for name, *_ in models_of(tmp_path, "--port", "1", "a", "b")] == ["a", "b"]


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        (["a", "b", "--served-model-name", "x"], None, "--served-model-name: is about one model"),
        (["--api-key", "acorn", "org/a", "org/b"], None, "--api-key: one of its words"),
        (["--api-key", "acorn", "org/a:Q8_0", "org/b"], None, "--api-key: one of its words"),
        (["--api-key", "acorn", __file__, "org/b"], None, "--api-key: one of its words"),
        ([], "models: [{model: a, port: 1}]", "line 1: port is the server's"),
        ([], "models: [{dtype: half}]", "needs `model:`"),
        ([], "models: a", "must be a list"),
        ([], "model: a\nmodels: [b]", "both model and models"),
        ([], "models: [a, {model: b, dtype: wide}]", "^b: --dtype"),
    ],
)
def test_slips(tmp_path, words, config, message):
    with pytest.raises(StartupError, match=message):
        models_of(tmp_path, *words, config=config)


def test_rm_deletes_only_the_model_named(tmp_path, capsys):
    for name in "org--oak", "fork--oak":  # which have the same commit
        folder = tmp_path / f"models--{name}" / "snapshots" / ("a" * 40)
        folder.mkdir(parents=True)
        (folder / "model.safetensors").write_bytes(b"wood")

    def run(*words):
        return main([*words, "--download-dir", str(tmp_path)]), capsys.readouterr().out

    assert run("rm", "org/oak", "../oak")[0] == 1 and "org/oak" in run("list")[1]
    assert run("rm", "org/oak")[0] == 0
    assert [line.split()[0] for line in run("list")[1].splitlines()] == ["MODEL", "fork/oak"]
    assert main(["list", "--download-dir", str(tmp_path / "none")]) == 0


@pytest.mark.long
def test_what_is_pulled_loads_without_a_network(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert main(["pull", name, "--download-dir", str(tmp_path)]) == 0
    assert not [file for _, _, files in os.walk(tmp_path) for file in files if "onnx" in file]
    script = (
        f"import sapwood; engine = sapwood.Engine({name!r}, download_dir={str(tmp_path)!r});"
        "assert len(engine.encode('Oaks')['embedding']) == 384"
    )
    offline = environment() | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", script], env=offline, check=True)
