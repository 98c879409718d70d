"""A real embedder and a real reranker, as their usual clients call them."""

import numpy as np
import openai
import pytest

from tests.server.running import Server

QUERY = "What do jays eat?"
DOCUMENTS = ["Ash burns well.", "Jays eat acorns, and bury more than they need.", "Owls eat mice."]
LONG = "Each spring a thin layer under the bark adds new wood. " * 70


def refusal(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400, reply.text
    return reply.text


@pytest.fixture(scope="module")
def reranker():
    with Server("cross-encoder/ms-marco-MiniLM-L6-v2") as server:
        yield server


def test_an_embedder():
    with Server("sentence-transformers/all-MiniLM-L6-v2") as server:
        assert "embed in 384 dimensions, mean pooling, up to 256 tokens" in server.output
        assert server.openai.models.list().data[0].max_model_len == 256
        assert server.post("/tokenize", prompt="Oak")["max_model_len"] == 256
        assert server.http.get("/api/ps").json()["models"][0]["context_length"] == 256
        create = server.openai.embeddings.create
        *vectors, asked = (
            each.embedding for each in create(model="m", input=[*DOCUMENTS, QUERY]).data
        )
        assert np.allclose(server.post("/api/embed", input=QUERY)["embeddings"], [asked], atol=1e-5)
        results = server.post("/rerank", query=QUERY, documents=DOCUMENTS, top_n=1)["results"]
        assert results[0]["index"] == 1
        assert results[0]["relevance_score"] == pytest.approx(np.dot(vectors[1], asked), abs=1e-5)

        with pytest.raises(
            openai.BadRequestError, match=r"item 1 .* 256 .* truncate_prompt"
        ) as raised:
            create(model="m", input=["Oak", LONG])
        assert raised.value.param == "input"
        for asking in {"truncate": True}, {"truncate_prompt_tokens": -1}:
            assert create(model="m", input=LONG, extra_body=asking).usage.prompt_tokens == 256
        cut = server.post_as_described("/encode", text=LONG, truncate_prompt_tokens=9)
        assert cut["meta_info"]["prompt_tokens"] == 9
        assert "prompt_name" in refusal(server, "/v1/embeddings", input="a", prompt_name="title")
        assert "query" in refusal(server, "/rerank", query=LONG, documents=DOCUMENTS)

        messages = [{"role": "user", "content": "Hi"}]
        for path, body in {
            "/generate": {"text": "Hi"},
            "/v1/completions": {"prompt": "Hi"},
            "/v1/chat/completions": {"messages": messages},
            "/v1/messages": {"messages": messages, "max_tokens": 1, "model": "m"},
            "/v1/responses": {"input": "Hi"},
            "/v1/classify": {"input": "Hi"},
        }.items():
            assert "only embed: use /v1/embeddings" in refusal(server, path, **body)
        server.wait_for(num_running=0)


@pytest.mark.long
def test_a_reranker_cuts_only_on_request(reranker):
    asked = {"query": QUERY, "documents": [*DOCUMENTS, LONG]}
    assert "item 3, with the query," in refusal(reranker, "/v2/rerank", **asked)
    assert "only classify: use" in refusal(reranker, "/v1/embeddings", input="Oak")
    for asking in {"truncation": True}, {"truncate_prompt_tokens": -1}, {"max_tokens_per_doc": 999}:
        ranked = reranker.post_as_described("/v1/rerank", **asked, **asking)
        assert ranked[0]["document"] == DOCUMENTS[1]
        assert max(each["meta_info"]["prompt_tokens"] for each in ranked) == 512
    (cut,), (short,) = (
        reranker.post("/rerank", **body)["results"]
        for body in (
            {
                "query": QUERY,
                "documents": [LONG],
                "max_tokens_per_doc": 4,
                "max_tokens_per_query": 2,
            },
            {"query": "What do", "documents": ["Each spring a thin"]},
        )
    )
    assert (cut["relevance_score"], cut["document"]) == (short["relevance_score"], {"text": LONG})


@pytest.mark.long
def test_coheres_clients(reranker):
    import cohere

    asked = {"model": "m", "query": QUERY, "documents": DOCUMENTS, "top_n": 2}
    scores = [each["score"] for each in reranker.post("/v1/rerank", **asked)]
    for kind in cohere.ClientV2, cohere.Client:
        with kind("none", base_url=reranker.url) as client:
            results = client.rerank(**asked).results
        assert [each.relevance_score for each in results] == scores and results[0].index == 1
    assert results[0].document.text == DOCUMENTS[1]


@pytest.mark.long
@pytest.mark.parametrize("provider", ["hosted_vllm", "jina_ai", "cohere", "infinity"])
def test_litellm(reranker, monkeypatch, provider):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm

    more = {"return_documents": False} if provider == "infinity" else {}  # whose are bare texts
    access = {"api_base": reranker.url, "api_key": "none"}
    reply = litellm.rerank(f"{provider}/m", QUERY, DOCUMENTS, **access, **more)
    assert reply.results[0]["index"] == 1 and len(reply.results) == 3
