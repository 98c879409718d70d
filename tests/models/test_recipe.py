"""Folders that sentence-transformers saved, against that library. It is slow to import."""

import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

import sapwood
from sapwood.models.config import read_config
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import assert_same_logits, edit_json
from tests.models.test_pooling import served

WORDS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "oak", "ash", "yew", "elm", "grows", "Oak", "find"]
WORDS += ["query", "document", "user", "system", *":a01234", "yes", "no"]
TEXTS = ["Oak grows", "yew", "ash elm grows oak " * 12, "oak ash " * 20_000]
SCORE_TEMPLATE = (
    "find : {{ (messages | selectattr('role', 'eq', 'query') | first).content }} [SEP] "
    "{{ (messages | selectattr('role', 'eq', 'document') | first).content }} [SEP] :"
)
CUT = {"truncate_prompt_tokens": -1}
ANY_ROLE = "{% for each in messages %}{{ each.role }} : {{ each.content }} [SEP] {% endfor %}"


@pytest.fixture(scope="module")
def library():
    import sentence_transformers.sentence_transformer.modules

    return sentence_transformers


def checkpoint(folder, auto=AutoModel, template=None, pair="[CLS] $A [SEP] $B [SEP]", **fields):
    tiny_checkpoint(folder, auto=auto, pad_token_id=0, **fields)
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", pair, [("[CLS]", 1), ("[SEP]", 2)]
    )
    named = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
        **named,
    ).save_pretrained(folder)
    return str(folder)


def embedder(library, folder, after, fields=(), template=None, **options):
    """`after` makes the modules that follow the model, given the library's."""
    torch.manual_seed(0)
    modules = library.sentence_transformer.modules
    first = modules.Transformer(checkpoint(folder / "base", template=template, **dict(fields)))
    first.max_seq_length = 20
    model = library.SentenceTransformer(modules=[first, *after(modules)], device="cpu", **options)
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


@pytest.mark.parametrize(
    "after",
    [
        lambda m: [m.Pooling(64, "lasttoken")],
        lambda m: [m.Pooling(64, m.Pooling.POOLING_MODES)],
        lambda m: [m.Pooling(64, "lasttoken"), m.Dense(64, 24), m.Dropout(), m.Normalize()],
        lambda m: [
            m.Pooling(64, ["max", "mean"]),
            m.Normalize(),
            m.Dense(128, 8, bias=False, activation_function=None),
            m.LayerNorm(8),
        ],
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_module(library, tmp_path, after, device):
    folder = embedder(library, tmp_path, after)
    model = library.SentenceTransformer(str(folder), device="cpu")
    prompts = [model.preprocess([text])["input_ids"][0].tolist() for text in TEXTS[:3]]
    expected = model.encode(TEXTS[:3], convert_to_tensor=True)
    assert_same_logits(served(folder, prompts, device=device), expected)


@pytest.mark.parametrize("template", [None, ANY_ROLE], ids=["text", "messages"])
def test_texts_are_read_as_the_library_reads_them(library, tmp_path, template):
    folder = embedder(
        library,
        tmp_path,
        lambda m: [m.Pooling(64, "mean"), m.Dense(64, 24)],
        {"is_causal": False},
        template,
        prompts={"query": "find : ", "document": "document : ", "other": "elm "},
        default_prompt_name="other",
        truncate_dim=16,
        similarity_fn_name="manhattan" if template else "cosine",
    )
    if template is None:  # as older releases wrote them
        old = {"max_seq_length": 12, "do_lower_case": True}
        (folder / "sentence_bert_config.json").write_text(json.dumps(old))
        edit_json(
            folder / "1_Pooling" / "config.json",
            drop=["pooling_mode"],
            pooling_mode_mean_tokens=True,
            pooling_mode_cls_token=False,
        )
    texts = TEXTS[:3] if template else TEXTS
    model = library.SentenceTransformer(str(folder), device="cpu")
    scores = model.similarity(model.encode_query(["oak"]), model.encode_document(texts))[0]
    with sapwood.Engine(folder, dtype="float32", device="cpu") as engine:
        found = [each["embedding"] for each in engine.encode(texts, **CUT)]
        ranked = sorted(engine.rerank("oak", texts, **CUT), key=lambda each: each["index"])
    np.testing.assert_allclose(found, model.encode(texts), atol=1e-4)
    np.testing.assert_allclose([each["score"] for each in ranked], scores, atol=1e-4)


@pytest.mark.long
def test_pooling_may_leave_out_the_prompt(library, tmp_path):
    folder = embedder(
        library,
        tmp_path,
        lambda m: [m.Pooling(64, m.Pooling.POOLING_MODES, include_prompt=False)],
        prompts={"query": "find : ", "document": "elm "},
    )
    model, texts = library.SentenceTransformer(str(folder), device="cpu"), [*TEXTS[:3], ""]
    with sapwood.Engine(folder, dtype="float32", device="cpu") as engine:
        for name in None, "query":
            found = [each["embedding"] for each in engine.encode(texts, prompt_name=name, **CUT)]
            np.testing.assert_allclose(found, model.encode(texts, prompt_name=name), atol=1e-4)
        ranked = sorted(engine.rerank("oak", texts, **CUT), key=lambda each: each["index"])
    scores = model.similarity(model.encode_query(["oak"]), model.encode_document(texts))[0]
    np.testing.assert_allclose([each["score"] for each in ranked], scores, atol=1e-4)


@pytest.mark.parametrize("template", [None, SCORE_TEMPLATE], ids=["tokenizer", "template"])
def test_a_reranker_reads_pairs_in_its_own_format(library, tmp_path, template):
    base = checkpoint(tmp_path, AutoModelForSequenceClassification, template, num_labels=1)
    model = library.CrossEncoder(base, max_length=19, device="cpu")
    model.save(folder := str(tmp_path / "saved"), create_model_card=False)
    with sapwood.Engine(folder, dtype="float32", device="cpu") as engine:
        for query in "oak", "elm " * 12, "yew " * 60:
            ranked = sorted(engine.rerank(query, TEXTS[:3], **CUT), key=lambda each: each["index"])
            expected = [model.predict((query, text)) for text in TEXTS[:3]]
            np.testing.assert_allclose([each["score"] for each in ranked], expected, atol=1e-4)


def test_a_model_that_generates_reranks_by_its_yes_and_no(library, tmp_path):
    """As Qwen3-Reranker is published."""
    template = "{{ messages[0].content if messages[0].role == 'system' }} " + SCORE_TEMPLATE
    base = checkpoint(tmp_path, AutoModelForCausalLM, template, family="qwen3")
    prompts = {"prompts": {"query": "yew :"}, "default_prompt_name": "query"}
    model = library.CrossEncoder(base, max_length=19, device="cpu", **prompts)
    model.save(folder := str(tmp_path / "saved"), create_model_card=False)
    with sapwood.Engine(folder, dtype="float32", device="cpu") as engine:
        for instruction in None, "elm elm":
            ranked = engine.rerank("oak", TEXTS[:3], instruction=instruction, **CUT)
            expected = [model.predict(("oak", text), prompt=instruction) for text in TEXTS[:3]]
            assert [each["index"] for each in ranked] == np.argsort(expected)[::-1].tolist()
            np.testing.assert_allclose(
                [x["score"] for x in ranked], sorted(expected)[::-1], atol=1e-4
            )
        with pytest.raises(ValueError, match="item 2, with the query, has more than the 19"):
            engine.rerank("oak", TEXTS)
        assert engine.generate("oak", {"max_new_tokens": 1})["output_ids"]


GEMMA = {"family": "gemma3_text", "use_bidirectional_attention": True, "sliding_window": 8}


@pytest.mark.parametrize(
    ("fields", "architecture", "after"),
    [
        ({"family": "qwen3"}, "Qwen3ForCausalLM", lambda m: [m.Pooling(64, "lasttoken")]),
        pytest.param(
            GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
            "Gemma3TextModel",
            lambda m: [m.Pooling(64), m.Dense(64, 96, False, None), m.Dense(96, 64, False, None)],
            marks=pytest.mark.long,
        ),
    ],
    ids=["Qwen3-Embedding", "EmbeddingGemma"],
)
def test_a_decoder_that_was_saved_to_embed_needs_no_flag(
    library, tmp_path, fields, architecture, after
):
    prompts = {"query": "find : ", "document": ""}
    folder = embedder(
        library, tmp_path, lambda m: [*after(m), m.Normalize()], fields, prompts=prompts
    )
    edit_json(folder / "config.json", architectures=[architecture])
    model, texts = library.SentenceTransformer(str(folder), device="cpu"), TEXTS[:3] * 70
    with sapwood.Engine(folder, dtype="float32", device="cpu") as engine:
        found = [each["embedding"] for each in engine.encode(texts, prompt_name="query", **CUT)]
        with pytest.raises(ValueError, match="item 100 has more than the 20 tokens"):
            engine.encode(["oak"] * 100 + TEXTS[2:])
    np.testing.assert_allclose(found, model.encode_query(texts), atol=1e-4)


def test_a_pair_without_a_format_is_kept_apart(tmp_path):
    folder = checkpoint(tmp_path, AutoModelForSequenceClassification, pair="$A $B", num_labels=1)
    with sapwood.Engine(folder, dtype="float32", device="cpu") as engine:
        (ranked,) = engine.rerank("oak", ["ash"])
        assert [ranked["score"]] == pytest.approx(engine.encode("oak\nash")["embedding"], abs=1e-5)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("2_Dense/config.json", {"activation_function": "own.Swish"}, "own.Swish"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("modules.json", "own_code.Dense", "own_code.Dense"),
    ],
)
def test_what_cannot_be_followed_stops_the_start(library, tmp_path, file, changes, message):
    folder = embedder(
        library, tmp_path, lambda m: [m.Pooling(64), m.Dense(64, 8)], prompts={"query": "find "}
    )
    if file == "modules.json":
        *others, last = json.loads((folder / file).read_text())
        (folder / file).write_text(json.dumps([*others, last | {"type": changes}]))
    else:
        edit_json(folder / file, **changes)
    with pytest.raises(StartupError, match=message):
        read_config(ModelSettings(folder))
