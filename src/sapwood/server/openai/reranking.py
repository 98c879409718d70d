"""Reranking, in SGLang's format and in Cohere's, which vLLM, llama.cpp and Jina share."""

import secrets
from typing import Self

from msgspec import UNSET, Struct, UnsetType
from starlette.responses import Response

from sapwood.engine.api.pooling import Ranked, RerankBody, Reranking
from sapwood.engine.core import Core
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import convert, is_set
from sapwood.server.common.running import Unstreamed, respond
from sapwood.server.http.body import Respelled, warn_of_unknown
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes

_EXAMPLE = {"query": "Which tree has acorns?", "documents": ["The oak.", "The ash."]}
# Both formats claim /v1/rerank, with the same body. These libraries can read only Cohere's.
_COHERE_CLIENTS = ("litellm/", "cohere/")
_ASKING_TO_CUT = ("truncate", "truncation")  # as TEI, Jina and Voyage spell it
_LACKING = {
    "max_chunks_per_doc": "split the documents",
    "rank_fields": "send each document as a text",
    "relevant_spans": "leave it out",
}

routes = Routes()


class HttpRerankBody(RerankBody, Respelled, kw_only=True):
    """A document may also be an object that holds only its `text`."""

    @classmethod
    def read(cls, given: Json) -> Self:
        for name, advice in _LACKING.items():
            if is_set(given.get(name)):
                raise RequestError(name, f"is not supported by this version of Sapwood: {advice}")
        warn_of_unknown(given.keys() - {*cls.__struct_fields__, *_ASKING_TO_CUT})
        if any(given.get(name) is True for name in _ASKING_TO_CUT):
            given = given | {"truncate_prompt_tokens": given.get("truncate_prompt_tokens") or -1}
        if isinstance(documents := given.get("documents"), list):
            given = given | {"documents": list(map(_text_of, documents))}
        if given.get("top_n") == 0:  # vLLM's way to ask for all
            given = given | {"top_n": None}
        body: Self = convert(given, cls)
        return body


class Relevance(Struct):
    index: int
    relevance_score: float
    document: dict[str, str] | UnsetType = UNSET


class RerankReply(Struct):
    id: str
    model: str
    results: list[Relevance]
    usage: dict[str, int]


@routes.add("POST", "/v1/rerank", example=_EXAMPLE, reply=list[Ranked] | RerankReply)
async def rerank(call: HttpCall, body: HttpRerankBody) -> Response:
    """Orders documents by how well they suit a query, best first."""
    if call.request.headers.get("user-agent", "").startswith(_COHERE_CLIENTS):
        return await rerank_as_cohere(call, body)
    return await respond(call, await call.model(body.model, "rerank"), Reranking, body)


@routes.add("POST", "/rerank", "/v2/rerank", example=_EXAMPLE, reply=RerankReply)
async def rerank_as_cohere(call: HttpCall, body: HttpRerankBody) -> Response:
    """The same, in the format of Cohere, vLLM and llama.cpp."""
    return await respond(call, await call.model(body.model, "rerank"), _prepare_results, body)


def _prepare_results(core: Core, body: RerankBody, tenant: str) -> Unstreamed:
    reranking = Reranking(core, body, tenant)
    model = core.adapters.name_of(body.model, body.lora_path)

    def relevance(ranked: Ranked) -> Relevance:
        text = ranked["document"]
        return Relevance(
            ranked["index"], ranked["score"], UNSET if text is None else {"text": text}
        )

    def whole(results: list[Delta]) -> RerankReply:
        num_tokens = sum(result.prompt_tokens for result in results)
        return RerankReply(
            id=body.rid or f"rerank-{secrets.token_hex(16)}",
            model=model,
            results=list(map(relevance, reranking.whole(results))),
            usage={"prompt_tokens": num_tokens, "total_tokens": num_tokens},
        )

    return Unstreamed(reranking.job, whole)


def _text_of(document: object) -> object:
    return document["text"] if isinstance(document, dict) and [*document] == ["text"] else document
