import json

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForSequenceClassification

from sapwood.protocol.errors import StartupError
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


def test_a_model_trained_for_other_pooling_is_refused(tmp_path):
    file = tiny_checkpoint(tmp_path, auto=AutoModel) / "1_Pooling" / "config.json"
    file.parent.mkdir()
    file.write_text(json.dumps({"pooling_mode_lasttoken": True}))
    load(tmp_path)
    edit_json(file, pooling_mode_lasttoken=False, pooling_mode_mean_tokens=True)
    with pytest.raises(StartupError, match="1_Pooling"):
        load(tmp_path)
