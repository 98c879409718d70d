import numpy as np
import openai
import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from transformers import AutoModel, AutoModelForSequenceClassification

import sapwood
from tests.checkpoints import tiny_checkpoint
from tests.server.running import Server

TEXTS = ["Oaks grow slowly. " * 12, "Oaks grow slowly. " * 11 + "Ash does not.", "Yew"]


def last_outputs(folder, auto, texts):
    tokenizer, model = (
        Tokenizer.from_file(str(folder / "tokenizer.json")),
        auto.from_pretrained(folder),
    )
    with torch.no_grad():
        outputs = [model(torch.tensor([tokenizer.encode(text).ids]))[0][0] for text in texts]
    return torch.stack([each[-1] if each.ndim == 2 else each for each in outputs])


def test_an_embedder_equals_transformers_on_every_route(model):
    expected = F.normalize(last_outputs(model, AutoModel, TEXTS)).numpy()
    flags = ["--is-embedding", "--dtype", "float32", "--chunked-prefill-size", "16"]
    with Server(model, *flags) as server:
        for _ in "cold", "warm":
            found = server.post_as_described("/encode", text=TEXTS)
            np.testing.assert_allclose([each["embedding"] for each in found], expected, atol=1e-5)
        assert found[0]["meta_info"]["cached_tokens"] == found[0]["meta_info"]["prompt_tokens"] - 1

        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            reply = client.embeddings.create(model="m", input=TEXTS)  # which asks for base64
            np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-5)
            assert reply.usage.prompt_tokens == sum(e["meta_info"]["prompt_tokens"] for e in found)
            short = client.embeddings.create(
                model="m", input="Yew", dimensions=8, encoding_format="float"
            )
            wanted = expected[2, :8] / np.linalg.norm(expected[2, :8])
            np.testing.assert_allclose(short.data[0].embedding, wanted, atol=1e-5)
            for bad in {"input": []}, {"input": ["a", 5]}, {"input": "a", "dimensions": 65}:
                with pytest.raises(openai.BadRequestError) as raised:
                    client.embeddings.create(model="m", **bad)
                assert raised.value.param == [*bad][-1]
            with pytest.raises(openai.BadRequestError, match="/encode"):
                client.completions.create(model="m", prompt="a")

        for form in "float", "base64":
            server.post_as_described("/v1/embeddings", input=TEXTS, encoding_format=form)
        ranked = server.post_as_described("/v1/rerank", query=TEXTS[1], documents=TEXTS, top_n=2)
        cosines = expected @ expected[1]
        assert [each["index"] for each in ranked] == np.argsort(-cosines)[:2].tolist()
        assert (ranked[0]["document"], ranked[0]["score"]) == (TEXTS[1], pytest.approx(1, abs=1e-5))
        (salted,) = server.post_as_described(
            "/v1/rerank", query="Yew", documents=TEXTS[:1], cache_salt="own"
        )
        assert ranked[0]["meta_info"]["cached_tokens"] > salted["meta_info"]["cached_tokens"] == 0

        asked = {"query": TEXTS[1], "documents": [{"text": text} for text in TEXTS], "top_n": 2}
        results = server.post_as_described("/v2/rerank", **asked)["results"]
        assert [(x["index"], x["document"]["text"]) for x in results] == [
            (x["index"], x["document"]) for x in ranked
        ]
        assert results[0]["relevance_score"] == pytest.approx(1, abs=1e-5)
        reply = server.http.post("/v1/rerank", json=asked, headers={"User-Agent": "litellm/1"})
        assert len(reply.json()["results"]) == 2

        context = server.http.get("/server_info").json()["context_length"]
        for fields, num_read in [
            ({"input": [5] * context}, context),
            ({"input": "oak " * 2 * context, "truncate_prompt_tokens": -1}, context),
            ({"input": TEXTS, "truncate_prompt_tokens": 2}, 6),
        ]:
            assert server.post("/v1/embeddings", **fields)["usage"]["prompt_tokens"] == num_read
        cut = server.post("/rerank", **asked, truncate_prompt_tokens=9)["results"]
        assert [each["relevance_score"] for each in cut] == pytest.approx([1, 1], abs=1e-5)


def test_a_classifier_equals_transformers(tmp_path, smollm):
    auto, labels = AutoModelForSequenceClassification, {0: "no", 1: "yes"}
    folder = tiny_checkpoint(tmp_path, auto=auto, tokenizer_from=smollm, id2label=labels)
    expected = last_outputs(folder, auto, TEXTS)
    with Server(folder, "--dtype", "float32") as server:
        scores = [each["embedding"] for each in server.post_as_described("/classify", text=TEXTS)]
        np.testing.assert_allclose(scores, expected, atol=1e-4)
        data = server.post_as_described("/v1/classify", input=TEXTS)["data"]
        np.testing.assert_allclose([each["probs"] for each in data], expected.softmax(1), atol=1e-4)
        assert [each["label"] for each in data] == [labels[i] for i in expected.argmax(1).tolist()]
    with sapwood.Engine(folder, dtype="float32") as engine:
        assert engine.encode("Yew")["embedding"] == pytest.approx(expected[2].tolist(), abs=1e-4)
        # Its chat template takes any role.
        turn = "<|im_start|>{}\n{}<|im_end|>\n".format
        system = turn(
            "system", "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
        )
        said = [system + turn("query", "Tree? ") + turn("document", text) for text in TEXTS]
        pairs = last_outputs(folder, auto, said)
        margins = (pairs[:, 1] - pairs[:, 0]).sort(descending=True)
        ranked = engine.rerank("Tree? ", TEXTS)
        assert [each["index"] for each in ranked] == margins.indices.tolist()
        assert [each["score"] for each in ranked] == pytest.approx(
            margins.values.tolist(), abs=1e-4
        )


def test_a_model_that_generates_says_how_to_embed(server):
    reply = server.http.post("/encode", json={"text": "a"})
    assert reply.status_code == 400 and "--is-embedding" in reply.text
