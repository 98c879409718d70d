"""Nothing has run on macOS. The nearest is to hide what only Linux has, in every process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.models.gguf.writing import converted, write
from tests.server.running import environment

_PROGRAM = """
import sys, sapwood
model, folder, num_ranks = sys.argv[1:]
tiers = {"host_cache_gb": 0.01, "cache_dir": folder}
with sapwood.Engine(model_path=model, device="cpu", tp_size=int(num_ranks), **tiers) as engine:
    print(engine.generate("oak" * 40, {"regex": "(ab){3}", "max_new_tokens": 9})["text"])
"""


@pytest.mark.parametrize("num_ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_gguf_model_with_a_grammar_and_lower_tiers(tmp_path, num_ranks):
    model = write(
        tmp_path / "m.gguf", *converted(tiny_checkpoint(tmp_path), "llama", {"proj": "Q8_0"})
    )
    (started := tmp_path / "started").mkdir()
    variables = environment() | {"SAPWOOD_TEST_STARTED": str(started)}
    variables["PYTHONPATH"] += f"{os.pathsep}{Path(__file__).parent / 'macos'}"
    command = [sys.executable, "-c", _PROGRAM, model, tmp_path / "cache", str(num_ranks)]
    assert subprocess.check_output(command, env=variables, text=True).endswith("ababab\n")
    assert len(list(started.iterdir())) >= 2 + num_ranks  # with the engine, and its vetter
