"""BERT and its kin as tiny checkpoints, through a real worker, against transformers."""

import re

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

import sapwood
from sapwood.engine.api.pooling import PoolingBody, vector_of
from sapwood.models.config import read_config
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from tests.adapters.making import adapted_model, make_adapter
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import (
    assert_same_logits,
    edit_json,
    random_ids,
    store,
    stored,
    their_model,
)
from tests.models.test_pooling import BACKENDS, served
from tests.worker.test_loop import make_request, make_worker, run

SHAPE = {"num_key_value_heads": 4, "max_position_embeddings": 200, "pad_token_id": 1}
MODERN = {"num_hidden_layers": 3, "local_attention": 16, "cls_token_id": 0, "sep_token_id": 2}
FAMILIES = {
    "bert": {},
    "camembert": {},
    "distilbert": {"hidden_dim": 96},
    "modernbert": MODERN,
    "mpnet": {},
    "nomic_bert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
}
LONG = random_ids(198)
PROMPTS = [LONG, [*LONG[:70], 7], [5, 1, 6, 1, 1, 7], [1, 9], [3]]  # 1 is the padding


def checkpoint(folder, family, auto=AutoModel, **fields):
    return tiny_checkpoint(folder, family, auto=auto, **SHAPE | FAMILIES[family] | fields)


@torch.no_grad()
def means(folder):
    model = their_model(folder, AutoModel)
    return torch.cat([model(torch.tensor([ids])).last_hidden_state.mean(1) for ids in PROMPTS])


@pytest.mark.parametrize("settings", BACKENDS)
@pytest.mark.parametrize("family", ["bert", "modernbert", "mpnet"])
def test_every_backend(tmp_path, family, settings):
    folder = checkpoint(tmp_path, family)
    assert_same_logits(served(folder, PROMPTS, **settings), means(folder))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_masked_language_model_embeds(tmp_path, family):
    folder = checkpoint(tmp_path, family, AutoModelForMaskedLM)
    assert_same_logits(served(folder, PROMPTS), means(folder))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        *((family, {}) for family in FAMILIES),
        (
            "modernbert",
            dict.fromkeys(("norm_bias", "mlp_bias", "attention_bias", "classifier_bias"), True)
            | {"classifier_pooling": "mean", "classifier_activation": "silu"},
        ),
    ],
)
def test_a_classifier(tmp_path, family, fields):
    auto = AutoModelForSequenceClassification
    model = their_model(checkpoint(tmp_path, family, auto, num_labels=3, **fields), auto)
    with torch.no_grad():
        expected = torch.cat([model(torch.tensor([ids])).logits for ids in PROMPTS])
    assert_same_logits(served(tmp_path, PROMPTS), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pair_has_two_token_types(tmp_path, device):
    auto, starts = AutoModelForSequenceClassification, [4, 0, 19]
    model = their_model(checkpoint(tmp_path, "bert", auto), auto)
    requests = [
        replace(make_request(i, LONG[:20], 0), second_start=n) for i, n in enumerate(starts)
    ]
    replies = run(make_worker(tmp_path, device=device), requests)
    found = [torch.frombuffer(bytearray(each[-1].states), dtype=torch.float32) for each in replies]
    types = torch.stack([torch.arange(20) >= (start or 20) for start in starts]).long()
    with torch.no_grad():
        expected = model(torch.tensor([LONG[:20]] * 3), token_type_ids=types).logits
    assert_same_logits(torch.stack(found), expected)


def test_nomic_as_its_own_code_saves_it(tmp_path):
    expected = means(checkpoint(tmp_path, "nomic_bert", rope_parameters={"rope_theta": 500.0}))
    assert any(re.fullmatch(r"encoder\.layers\.0\.attn\.Wqkv\.weight", x) for x in stored(tmp_path))
    own = {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "rotary_emb_base": 500}
    own |= {"n_positions": 8192, "max_trained_positions": 200, "activation_function": "swiglu"}
    theirs = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    dropped = [*theirs, "rope_parameters", "max_position_embeddings", "hidden_act", "head_dim"]
    edit_json(tmp_path / "config.json", drop=dropped, **own, rotary_scaling_factor=2)
    assert_same_logits(served(tmp_path, PROMPTS), expected)
    assert read_config(ModelSettings(tmp_path)).context_length == 400


def test_modernbert_as_it_was_published(tmp_path):
    thetas = {"global_rope_theta": 500.0, "local_rope_theta": 20.0}
    expected = means(checkpoint(tmp_path, "modernbert", **thetas, global_attn_every_n_layers=2))
    edit_json(tmp_path / "config.json", drop=["rope_parameters", "layer_types"], **thetas)
    edit_json(tmp_path / "config.json", global_attn_every_n_layers=2)
    assert_same_logits(served(tmp_path, PROMPTS), expected)


@pytest.mark.parametrize(
    ("settings", "least"),
    [
        ({"dtype": "auto"}, 0.99999),
        ({"dtype": "bfloat16"}, 0.999),
        ({"quantization": "w8a8_int8"}, 0.995),
        ({"quantization": "fp8"}, 0.98),
        ({"torchao_config": "int8wo", "dtype": "auto"}, 0.999),
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fewer_bits(tmp_path, settings, least, device):
    folder = checkpoint(tmp_path, "bert")
    found, expected = served(folder, PROMPTS, device=device, **settings), means(folder)
    assert torch.cosine_similarity(found, expected).min() > least


@pytest.mark.long
def test_ranks_and_an_adapter(tmp_path):
    """MPNet's biases are cut by head."""
    base = checkpoint(tmp_path / "base", "mpnet")
    adapter = make_adapter(tmp_path / "adapter", base, auto=AutoModel, target_modules="all-linear")
    model = adapted_model(base, adapter, AutoModel)
    with torch.no_grad():
        expected = model(torch.tensor([LONG])).last_hidden_state.mean(1)
    settings = {"dtype": "float32", "device": "cpu", "skip_tokenizer_init": True}
    with sapwood.Engine(base, tp_size=2, lora_paths={"own": adapter}, **settings) as engine:
        body = PoolingBody(input_ids=[LONG, LONG], lora_path=["own", None])
        results = engine._core.submit(body.job(engine._core)).results()
    found = torch.stack([torch.tensor(vector_of(each)) for each in results])
    assert_same_logits(found, torch.cat([expected, means(base)[:1]]))


@pytest.mark.long
def test_new_weights_take_effect(tmp_path):
    old, new = checkpoint(tmp_path / "old", "mpnet"), checkpoint(tmp_path / "new", "mpnet")
    store(new, {name: x.flip(0) for name, x in stored(new).items()})
    with sapwood.Engine(old, device="cpu", skip_tokenizer_init=True) as engine:
        assert engine.update_weights_from_disk(str(new))[0]
        results = engine._core.submit(PoolingBody(input_ids=PROMPTS).job(engine._core)).results()
    found = torch.stack([torch.tensor(vector_of(each)) for each in results])
    assert torch.cosine_similarity(found, means(new)).min() > 0.99999


def test_it_caches_nothing(tmp_path):
    worker = make_worker(checkpoint(tmp_path, "roberta"), max_total_tokens=None)
    assert not worker.runner.pool.caches and worker.runner.pool.pages.nbytes < 1 << 20
    assert worker.runner.model.config.context_length == 198


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("bert", {"position_embedding_type": "relative_key"}),
        ("bert", {"is_decoder": True}),
        ("bert", {"architectures": ["BertForTokenClassification"]}),
        ("nomic_bert", {"moe_every_n_layers": 2}),
    ],
)
def test_what_it_cannot_compute_is_refused(tmp_path, family, fields):
    edit_json(checkpoint(tmp_path, family) / "config.json", **fields)
    with pytest.raises(StartupError, match=next(iter(fields)).removesuffix("s")):
        read_config(ModelSettings(tmp_path))
