import json

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForSequenceClassification

from sapwood.protocol.settings import ModelSettings
from sapwood.worker.startup.build import start_worker
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import (
    Sequences,
    assert_same_logits,
    edit_json,
    load,
    random_ids,
    store,
    stored,
    their_model,
)
from tests.models.variants import GEMMA2, UNGROUPED
from tests.worker.test_loop import make_request, make_worker, run

PROMPT = random_ids(20)


def pooled(model):
    return model.pool(Sequences(model, [20]).forward(PROMPT, outputs=[19]))


@torch.no_grad()
def last_state(folder):
    return their_model(folder, AutoModel)(torch.tensor([PROMPT])).last_hidden_state[:, -1]


@pytest.mark.parametrize(
    ("family", "fields", "architecture"),
    [
        ("mistral", {}, "MistralModel"),
        ("llama", {}, "LlamaEmbeddingModel"),
        ("qwen2", {}, "Qwen2Model"),
        ("qwen3", {}, "Qwen3ForCausalLM"),  # as Qwen3-Embedding is published
        ("gpt2", UNGROUPED, "GPT2Model"),
    ],
)
def test_a_checkpoint_without_a_head_embeds(tmp_path, family, fields, architecture):
    folder = tiny_checkpoint(tmp_path, family, auto=AutoModel, **fields)
    edit_json(folder / "config.json", architectures=[architecture])
    model = load(folder, is_embedding=architecture.endswith("LM"))
    assert (model.config.task, model.config.labels) == ("embed", [])
    assert_same_logits(pooled(model), F.normalize(last_state(folder)))


@pytest.mark.parametrize("model_impl", ["sapwood", "transformers"])
def test_a_model_that_generates_embeds_on_request(tmp_path, model_impl):
    folder = tiny_checkpoint(tmp_path, "qwen2")
    assert load(folder).config.task == "generate"
    model = load(folder, is_embedding=True, model_impl=model_impl)
    assert model.config.task == "embed"
    assert_same_logits(pooled(model), F.normalize(last_state(folder)))


@pytest.mark.parametrize(
    ("family", "fields", "labels"),
    [
        ("llama", {"id2label": {0: "oak", 1: "ash", 2: "elm"}}, ["oak", "ash", "elm"]),
        ("gemma2", GEMMA2 | {"num_labels": 1}, ["LABEL_0"]),
        ("qwen3", {}, ["LABEL_0", "LABEL_1"]),
    ],
)
def test_sequence_classification(tmp_path, family, fields, labels):
    auto = AutoModelForSequenceClassification
    model = load(tiny_checkpoint(tmp_path, family, auto=auto, **fields), is_embedding=True)
    assert (model.config.task, model.config.labels) == ("classify", labels)
    assert_same_logits(pooled(model), their_model(tmp_path, auto)(torch.tensor([PROMPT])).logits)


@pytest.mark.parametrize("architecture", ["LlamaForClassification", "LlamaForRewardModel"])
def test_the_heads_that_transformers_lacks(tmp_path, architecture):
    state, linear = last_state(tiny_checkpoint(tmp_path)), torch.nn.Linear
    if architecture.endswith("RewardModel"):
        name, head = "score", torch.nn.Sequential(linear(64, 64), torch.nn.ReLU(), linear(64, 1))
    else:
        name, head = "classification_head", linear(64, 3, bias=False)
        edit_json(tmp_path / "config.json", classification_out_size=3)
    store(tmp_path, stored(tmp_path) | head.state_dict(prefix=f"{name}."))
    edit_json(tmp_path / "config.json", architectures=[architecture])
    assert_same_logits(pooled(load(tmp_path)), head(state))


def served(folder, prompts, backend=None, **settings):
    """Each prompt's vector, from a worker that would cut and share them if it could."""
    worker = make_worker(folder, backend=backend, chunked_prefill_size=32, **settings)
    for ids in range(len(prompts)), range(len(prompts), 2 * len(prompts)):
        replies = run(worker, [make_request(*each, 0) for each in zip(ids, prompts, strict=True)])
    states = [bytearray(b"".join(event.states for event in events)) for events in replies]
    return torch.stack([torch.frombuffer(each, dtype=torch.float32) for each in states])


LONG = random_ids(90)
PROMPTS = [LONG, [*LONG[:70], 7], LONG[:5], LONG[:9], [3]]
BACKENDS = [
    {"attention_backend": "torch_native", "device": "cpu"},
    {"device": "cpu"},
    {"device": "cpu", "enable_deterministic_inference": True},
    pytest.param({"device": "cuda"}, marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("settings", BACKENDS)
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen2", {"is_causal": False}),
        ("mistral", {"is_causal": False, "sliding_window": 11}),
        (
            "gemma3_text",
            {
                "use_bidirectional_attention": True,
                "sliding_window": 12,
                "layer_types": ["sliding_attention", "full_attention"],
            },
        ),
    ],
)
def test_attention_both_ways(tmp_path, family, fields, settings):
    folder = tiny_checkpoint(tmp_path, family, auto=AutoModel, **fields)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": "mean"}))
    model = their_model(folder, AutoModel)
    with torch.no_grad():
        states = [model(torch.tensor([ids])).last_hidden_state[0] for ids in PROMPTS]
    assert not torch.allclose(states[2][0], states[3][0], atol=1e-2), "the oracle is causal"
    expected = F.normalize(torch.stack([each.mean(0) for each in states]))
    assert_same_logits(served(folder, PROMPTS, **settings), expected)


def test_a_prompt_that_cannot_be_chunked_is_bounded_by_a_step(tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen2", is_causal=False)
    settings = ModelSettings(
        folder, is_embedding=True, max_prefill_tokens=700, max_total_tokens=4096
    )
    assert start_worker(settings)[1].max_request_tokens == 700


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_classifier_passes_over_the_padding_that_ends_its_input(tmp_path, is_causal):
    auto = AutoModelForSequenceClassification
    folder = tiny_checkpoint(tmp_path, auto=auto, pad_token_id=9, is_causal=is_causal)
    prompts = [[4, 9, 5, 9, 9], [9, 9], [*LONG[:30], *[9] * 40], [9, 4]]
    model = their_model(folder, auto)
    with torch.no_grad():
        expected = torch.cat([model(torch.tensor([ids])).logits for ids in prompts])
    assert_same_logits(served(folder, prompts), expected)
