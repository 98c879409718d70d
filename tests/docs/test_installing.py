"""Installs Sapwood by docs/deploying.md's own commands, outside the checkout, and serves a chat."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.manual import ROOT, steps_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]  # each compiles the CPU kernels

COMMANDS = [step.text for step in steps_of(ROOT / "docs" / "deploying.md")]
PIP_COMMANDS = [each for each in COMMANDS if each.startswith("pip ")]
WAYS = {
    "wheel": [each for each in PIP_COMMANDS if "git+" not in each],
    "git": [each for each in PIP_COMMANDS if "git+" in each],  # which takes the last commit
}


def borrowing_environment(folder):
    """A new one with this one's libraries, so that no PyTorch is fetched, but not its Sapwood."""
    venv.create(folder, with_pip=True)
    (borrowed := folder / "borrowed").mkdir()
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "sapwood" not in each.name:
            (borrowed / each.name).symlink_to(each)
    own = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (own / "borrowed.pth").write_text(str(borrowed))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return variables | {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.parametrize("way", WAYS)
def test_an_install_serves_a_chat(way, smollm, tmp_path):
    variables = borrowing_environment(tmp_path / "venv")

    def run(command):
        result = subprocess.run(
            command, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert result.returncode == 0, (command, result.stdout, result.stderr)
        return result.stdout

    for command in WAYS[way]:
        run(command.replace("/path/to/sapwood", str(ROOT)))
    kernels = run("python -c 'import sapwood.kernels.cpu._native as x; print(x.__file__)'")
    assert Path(kernels.strip()).is_relative_to(tmp_path)
    chat = f"venv/bin/sapwood chat {smollm} --temperature 0 --max-tokens 16"
    assert "Paris" in run(f"echo 'What is the capital of France?' | {chat}")
