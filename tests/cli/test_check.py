import re

import pytest
import tokenizers
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from sapwood.cli import check
from sapwood.cli.main import main
from sapwood.kernels.cpu.extension import is_built
from sapwood.models.fallback import reference
from sapwood.models.fallback.pooled import PooledReference
from sapwood.models.fallback.reference import Reference
from sapwood.protocol.settings import ModelSettings
from sapwood.text.tokenizer import Tokenizer
from tests.checkpoints import tiny_checkpoint
from tests.heads.making import with_mtp
from tests.models.driving import edit_json
from tests.models.gguf.test_models import family_file
from tests.models.gguf.writing import converted, write
from tests.models.test_encoders import checkpoint as encoder_checkpoint
from tests.models.variants import FAMILIES, GLM
from tests.text import samples

FLAGS = ["--skip-tokenizer-init", "--device", "cpu", "--dtype", "float32"]
RECURRENT = ["qwen3_next", "lfm2", "nemotron_h", "granitemoehybrid"]
SEEING = ["gemma3", "gemma4", "gemma4-small", "qwen3-vl", "qwen2.5-vl", "idefics3", "llava-next"]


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


def test_a_gguf_file_is_checked_against_its_decoded_weights(tmp_path, capsys):
    """The kernels round their inputs, so they pass as a quantised model must, and no better."""
    flags = ["check", family_file(tmp_path, "llama", {"proj": "Q8_0"}), *FLAGS]
    assert main([*flags, "--prompt-tokens", "30", "--tolerance", "1e-4"]) == int(is_built())
    report = capsys.readouterr().out
    assert "decoded weights" in report
    assert max(map(float, re.findall(r"mean difference ([\d.]+)", report))) < 0.05


def test_a_gguf_files_original_shows_a_wrong_conversion(tmp_path, capsys):
    metadata, tensors = converted(tiny_checkpoint(tmp_path), "llama")
    file = write(tmp_path / "m.gguf", metadata | {"llama.rope.freq_base": 2.0}, tensors)
    assert main(["check", file, "--original", str(tmp_path), "--prompt-tokens", "30", *FLAGS]) == 1
    assert "against transformers'" in capsys.readouterr().out


def test_a_checkpoints_own_head_has_its_acceptance_reported(tmp_path, capsys):
    deep = {"num_hidden_layers": 12, "first_k_dense_replace": 11, "intermediate_size": 256}
    with_mtp(folder := tiny_checkpoint(tmp_path, "glm4_moe", **GLM | deep))
    assert main(["check", str(folder), "--prompt-tokens", "20", *FLAGS]) == 0
    report = capsys.readouterr().out
    held, tried = map(int, re.search(r"MTP head, .* (\d+) of (\d+) drafted", report).groups())
    assert held < tried / 4 and "too few to help" in report  # since it is random


@pytest.mark.long
@pytest.mark.parametrize("auto", [AutoModelForMaskedLM, AutoModelForSequenceClassification])
def test_an_encoder_passes_unless_it_differs(tmp_path, capsys, monkeypatch, auto):
    command = ["check", str(encoder_checkpoint(tmp_path, "roberta", auto)), *FLAGS]
    assert main(command) == 0
    assert "130 tokens" in capsys.readouterr().out
    pooled = PooledReference.pooled
    monkeypatch.setattr(PooledReference, "pooled", lambda *given: pooled(*given) * 1.01)
    assert main(command) == 1


def seeing(folder, family):
    from tests.vision.oracles import FAMILIES

    kind, options = FAMILIES[family]
    kind(folder, **options)
    return ["check", str(folder), *FLAGS[1:]]


@pytest.mark.parametrize(
    "family", ["qwen3.5", *(pytest.param(x, marks=pytest.mark.long) for x in SEEING)]
)
def test_a_model_that_sees_is_checked_on_a_picture(tmp_path, capsys, family):
    assert main(seeing(tmp_path, family)) == 0
    assert re.search(r"image +mean difference .* 16 of 16", capsys.readouterr().out)


@pytest.mark.long
def test_a_picture_that_is_read_otherwise_fails(tmp_path, capsys, monkeypatch):
    process = Reference.process
    monkeypatch.setattr(Reference, "process", lambda self, x: process(self, x.rotate(180)))
    assert main(seeing(tmp_path, "gemma4")) == 1
    *text, image = map(float, re.findall(r"mean difference ([\d.]+)", capsys.readouterr().out))
    assert max(text) < 0.001 < image


@pytest.mark.long
def test_without_an_image_processor_the_text_is_checked(tmp_path, capsys):
    command = seeing(tmp_path, "gemma3")
    (tmp_path / "preprocessor_config.json").unlink()
    assert main(command) == 0
    assert "image    not checked" in capsys.readouterr().out


@pytest.mark.parametrize("adds_bos", [True, False])
def test_the_prompt_starts_with_one_bos(adds_bos):
    backend = tokenizers.Tokenizer.from_str(samples.byte_fallback().to_str())
    if not adds_bos:
        backend.post_processor = None
    token_ids = check._encode(Tokenizer(backend, samples.CONFIG), "Oak")
    assert token_ids[0] == samples.BOS and token_ids.count(samples.BOS) == 1


def test_a_reference_that_does_not_fit_the_device_runs_on_the_cpu(tmp_path, monkeypatch):
    def logits(model, inputs, device, run=reference._logits):
        if device != "cpu":
            raise torch.OutOfMemoryError
        return run(model, inputs, device)

    monkeypatch.setattr(reference, "_logits", logits)
    judge, given = Reference(ModelSettings(tiny_checkpoint(tmp_path))), ([5, 6], [[(0.0, 7)]])
    on_cpu, on_gpu = (judge.compare(*given, "float32", each)[0] for each in ("cpu", "cuda:0"))
    assert on_cpu == on_gpu > 0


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
        ("xverse", ["--is-embedding"], "transformers does not ship"),
        ("llama", ["--load-format", "dummy"], "no weights"),
        ("llama", ["--prompt-tokens", "1"], "at least 2"),
        ("llama", ["--tolerance", "nan"], "at least 0"),
        ("llama", ["--original", "elsewhere"], "for a GGUF model"),
        ("llama", ["--prompt", "Oaks"], "needs a tokenizer"),
    ],
)
def test_what_cannot_be_checked_gets_one_line(tmp_path, capsys, family, flags, message):
    folder, _ = FAMILIES[family](tmp_path)
    assert main(["check", str(folder), *FLAGS, *flags]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
