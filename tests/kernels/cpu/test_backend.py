"""Choosing the CPU's backend, and whole models on it."""

import pytest
import torch

pytest.importorskip("sapwood.kernels.cpu._native")

from sapwood.kernels.backend import choose_backend, cpu_backend, reference_backend
from sapwood.kernels.cpu._native import Kernels, levels
from sapwood.kernels.cpu.attention import CpuAttention
from sapwood.kernels.interface import Heads
from sapwood.protocol.errors import StartupError
from sapwood.protocol.request import LogprobOptions
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.startup.build import start_worker
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import edit_json, random_ids
from tests.worker.oracle import real_prompts
from tests.worker.test_loop import joined, make_request, make_worker, run

CPU = torch.device("cpu")
BEST = f"cpu_{levels()[-1]}"


def prompt_logprobs(model, prompts, backend=None, **settings):
    worker = make_worker(model, backend=backend, device="cpu", overlap=False, **settings)
    options = LogprobOptions(prompt_start=0)
    requests = [make_request(id, ids, 0, logprobs=options) for id, ids in enumerate(prompts)]
    entries = [joined(events, "prompt_logprobs") for events in run(worker, requests)]
    return torch.tensor([entry.logprob for each in entries for entry in each])


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"mlp_bias": True, "intermediate_size": 75, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 40}),
        ("qwen2", {"vocab_size": 259}),
        ("qwen3", {"head_dim": 24}),
    ],
)
def test_each_family_equals_the_reference(kernels, tmp_path, family, config):
    folder, prompts = tiny_checkpoint(tmp_path, family, **config), [random_ids(300), [5, 6, 7]]
    ours = cpu_backend(kernels)
    torch.testing.assert_close(
        prompt_logprobs(folder, prompts, ours, chunked_prefill_size=77),
        prompt_logprobs(folder, prompts, reference_backend(CPU)),
        atol=1e-4,
        rtol=0,
    )


def test_short_prompts_read_their_prefix_together_and_end_with_their_last_tokens(
    tmp_path, monkeypatch
):
    folder = tiny_checkpoint(tmp_path, head_dim=32, max_position_embeddings=1024)
    shared, layouts, lay_out = random_ids(576), [], CpuAttention.lay_out

    def record(*args):
        layouts.append(lay_out(*args))
        return layouts[-1]

    def logprobs(**settings):
        settings |= {"dtype": "float16", "torchao_config": "int8wo"}
        worker = make_worker(folder, device="cpu", overlap=False, **settings)
        run(worker, [make_request(9, shared, 1)])
        layouts.clear()
        requests = [
            make_request(i, shared + [5 + i] * 40, 1, logprobs=LogprobOptions()) for i in range(3)
        ]
        return [joined(events, "logprobs")[0].logprob for events in run(worker, requests)]

    monkeypatch.setattr(CpuAttention, "lay_out", record)
    apart = logprobs(disable_tree_attention=True)
    assert logprobs() == pytest.approx(apart, abs=2e-3)
    every, last = layouts
    assert len(every.readers) > 120 and every.spans[:, 1].max() > 40
    assert set(last.readers[:, 0]) == {39, 79, 119}


@pytest.mark.parametrize("num_tokens", [160, pytest.param(512, marks=pytest.mark.long)])
def test_quantisation_keeps_a_real_models_perplexity(smollm, num_tokens):
    from pydoc_data.topics import topics

    from transformers import PreTrainedTokenizerFast

    encode = PreTrainedTokenizerFast.from_pretrained(smollm).encode
    names = "assignment", "naming", "execmodel", "try"
    prompts = [encode(topics[name])[:num_tokens] for name in names]
    prompts.append(real_prompts(smollm, repeats=1)[0])
    exact, half, *quantized = (
        prompt_logprobs(smollm, prompts, **settings)
        for settings in (
            {"dtype": "float32"},
            {"dtype": "bfloat16"},
            {"dtype": "bfloat16", "torchao_config": "int8wo"},
            {"dtype": "bfloat16", "quantization": "w8a8_int8"},
        )
    )
    assert (exact - half).mean().exp() == pytest.approx(1, abs=0.005)
    for logprobs in quantized:
        assert not torch.equal(logprobs, half)
        assert (half - logprobs).mean().exp() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("float16", BEST, BEST)),
        ({"dtype": "float32", "sampling_backend": "pytorch"}, ("float32", BEST, "pytorch")),
        (
            {"dtype": "float32", "attention_backend": "torch_native"},
            ("float32", "torch_native", "pytorch"),
        ),
    ],
)
def test_what_a_cpu_gets(tmp_path, caplog, settings, expected):
    edit_json(tiny_checkpoint(tmp_path) / "config.json", dtype="float16")
    worker, info = start_worker(ModelSettings(tmp_path, device="cpu", **settings))
    assert (info.dtype, info.attention_backend, info.sampling_backend) == expected
    (events,) = run(worker, [make_request(0, [5, 6, 7], 4)])
    assert len(joined(events, "token_ids")) == 4 and "slower" not in caplog.text


def test_heads_that_are_too_wide_are_refused():
    with pytest.raises(StartupError, match="head_dim is 2048"):
        choose_backend(ModelSettings("m"), [Heads(1, 1, 2048)], CPU, None)


def test_a_level_that_the_machine_lacks_is_refused():
    with pytest.raises(ValueError, match="cannot run sve"):
        Kernels("sve", 1)
