import re

import pytest

from sapwood.cli.main import main
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import edit_json
from tests.models.variants import FAMILIES

FLAGS = ["--skip-tokenizer-init", "--device", "cpu", "--dtype", "float32"]
RECURRENT = ["qwen3_next", "lfm2", "nemotron_h", "granitemoehybrid"]


def test_a_model_that_agrees_passes(tmp_path, capsys, caplog):
    folder, _ = FAMILIES["gemma2"](tmp_path)
    assert main(["check", str(folder), "--prompt-tokens", "30", "--port", "1", *FLAGS]) == 0
    assert "no effect: --port" in caplog.text
    report = capsys.readouterr().out
    assert "29 of 29" in report and "16 of 16" in report and "Passed" in report


@pytest.mark.parametrize(
    "family",
    ["qwen3_5", *(pytest.param(x, marks=pytest.mark.long) for x in RECURRENT)],
)
def test_states_are_checked_where_a_prompt_resumes_and_where_it_forks(tmp_path, capsys, family):
    folder, _ = FAMILIES[family](tmp_path)
    assert main(["check", str(folder), "--prompt-tokens", "201", *FLAGS]) == 0
    resumed, forked = map(int, re.findall(r"after (\d+) cached", capsys.readouterr().out))
    assert resumed >= 201 - 64 and forked == 100


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4-small", "gemma4-unified"])
def test_a_gemma_that_sees_is_checked_on_text(tmp_path, family):
    from tests.vision.oracles import FAMILIES

    kind, options = FAMILIES[family]
    kind(tmp_path, **options)
    assert main(["check", str(tmp_path), *FLAGS[1:]]) == 0


def test_a_model_that_differs_fails(tmp_path, capsys):
    """Sapwood goes by the architecture, and so applies a window that Llama's code does not."""
    folder = tiny_checkpoint(tmp_path)
    edit_json(folder / "config.json", architectures=["MistralForCausalLM"], sliding_window=7)
    assert main(["check", str(folder), *FLAGS]) == 1
    report = capsys.readouterr().out
    means = [float(each) for each in re.findall(r"mean difference ([\d.]+)", report)]
    assert "Failed" in report and len(means) == 4 and min(means) > 0.001


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("xverse", [], "transformers does not ship"),
        ("llama", ["--is-embedding"], "no logprobs"),
        ("llama", ["--load-format", "dummy"], "no weights"),
        ("llama", ["--prompt-tokens", "1"], "at least 2"),
        ("llama", ["--tolerance", "nan"], "at least 0"),
        ("llama", ["--prompt", "Oaks"], "needs a tokenizer"),
    ],
)
def test_what_cannot_be_checked_gets_one_line(tmp_path, capsys, family, flags, message):
    folder, _ = FAMILIES[family](tmp_path)
    assert main(["check", str(folder), *FLAGS, *flags]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
