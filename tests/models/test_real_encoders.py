"""Published embedders, rerankers and classifiers, against sentence-transformers."""

import numpy as np
import pytest
import torch

import sapwood
from sapwood.models.checkpoint import Checkpoint

LONG = pytest.mark.long
CUT = {"truncate_prompt_tokens": -1}
TEXTS = [
    "Oaks grow slowly, and their acorns feed JAYS.",
    "Der Wald ist still. 森の木は毎年少しずつ太くなる。ΟΔΟΣ café  🌳\tfin\x00 ",
    "A title [SEP] and <pad> its </s> abstract [MASK] <mask>",
    " ",
    "Each spring a thin layer under the bark adds new wood. " * 70,
]


def folder_of(name):
    """The library would download more than it reads."""
    return str(Checkpoint(name).fetch(["*.json", "*.txt", "*.model", "model.safetensors"]))


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=LONG),
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=LONG),
        pytest.param("intfloat/e5-small-v2", marks=LONG),
        pytest.param("FacebookAI/xlm-roberta-base", marks=LONG),
        pytest.param("FacebookAI/roberta-base", marks=LONG),
        pytest.param("google-bert/bert-base-uncased", marks=LONG),
        pytest.param("answerdotai/ModernBERT-base", marks=LONG),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("auto", 3e-3), pytest.param("float32", 3e-5, marks=LONG)]
)
def test_vectors(name, dtype, tolerance):
    """The tolerance is a share of a vector's length. 0.003 is a cosine of 0.999995."""
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(folder_of(name), device="cpu").encode(TEXTS, batch_size=1)
    with sapwood.Engine(name, dtype=dtype) as engine:
        found = np.array([each["embedding"] for each in engine.encode(TEXTS, **CUT)])
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < tolerance


@LONG
def test_the_scores_of_a_cross_encoder():
    from sentence_transformers import CrossEncoder

    name, documents = "cross-encoder/ms-marco-MiniLM-L6-v2", [*TEXTS, ""]
    model = CrossEncoder(folder_of(name), device="cpu")
    for dtype, tolerance in ("auto", 1e-2), ("float32", 1e-4):
        with sapwood.Engine(name, dtype=dtype) as engine:
            for query in "What do jays eat?", TEXTS[2], TEXTS[4][:1800], TEXTS[4] + " And why?":
                ranked = sorted(engine.rerank(query, documents, **CUT), key=lambda x: x["index"])
                expected = model.predict([(query, each) for each in documents], batch_size=1)
                np.testing.assert_allclose([x["score"] for x in ranked], expected, atol=tolerance)


@LONG
def test_the_scores_of_a_classifier():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(folder := folder_of(name))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        inputs = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
        expected = model(**inputs).logits
    for dtype, tolerance in ("auto", 1e-2), ("float32", 1e-4):
        with sapwood.Engine(name, dtype=dtype) as engine:
            found = [each["embedding"] for each in engine.encode(TEXTS, **CUT)]
        np.testing.assert_allclose(found, expected, atol=tolerance)
