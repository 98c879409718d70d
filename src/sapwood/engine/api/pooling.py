"""Jobs for a model that embeds or classifies: each prompt is read, and gives one vector."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Annotated, Any, TypedDict

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from sapwood.engine.api.recipe import RecipeReader
from sapwood.engine.core import Core
from sapwood.engine.inputs.checks import MAX_TOTAL_PROMPT_TOKENS
from sapwood.engine.inputs.generate_input import (
    MAX_PROMPT_CHARACTERS,
    AdapterName,
    CutSide,
    Inputs,
    KeptTokens,
    ModelName,
    Priority,
    PromptText,
    Rid,
    Salt,
    inputs_of,
    listed,
)
from sapwood.engine.inputs.job import Job, JobOptions
from sapwood.engine.inputs.token_ids import TokenIds
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError, WorkerError, renamed
from sapwood.protocol.json import Json
from sapwood.protocol.recipe import Similarity
from sapwood.protocol.schema import Positive

MAX_DOCUMENTS = 16_384

Floats = NDArray[np.float32]

# The documents' vectors and the query's -> their scores
_SIMILARITIES: dict[Similarity, Callable[[Floats, Floats], Floats]] = {
    "cosine": lambda documents, query: unit(documents) @ unit(query),
    "dot": lambda documents, query: documents @ query,
    "euclidean": lambda documents, query: -np.linalg.norm(documents - query, axis=1),
    "manhattan": lambda documents, query: -np.abs(documents - query).sum(1),
}
_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda scores: scores,
    "Tanh": np.tanh,
    "Sigmoid": lambda scores: np.exp(-np.logaddexp(0, -scores)),
}


class RerankBody(Struct, kw_only=True):
    query: Annotated[str, Meta(min_length=1, max_length=MAX_PROMPT_CHARACTERS)]
    documents: Annotated[list[PromptText], Meta(min_length=1, max_length=MAX_DOCUMENTS)]
    top_n: Positive | None = None
    return_documents: bool = True
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: CutSide | None = None
    model: ModelName | None = None
    rid: Rid | None = None
    cache_salt: Salt | None = None
    priority: Priority | None = None
    lora_path: AdapterName | None = None


class EncodeReply(TypedDict):
    embedding: list[float]
    meta_info: Json


class Ranked(TypedDict):
    score: float
    document: str | None
    index: int
    meta_info: Json


def pooling_job(core: Core, given: Inputs, options: JobOptions) -> Job:
    """`core.prepare`, with texts read as the checkpoint says. Token ids stay as they are."""
    recipe, inputs = core.info.recipe, listed(given)
    texts = [each.text for each in inputs if each.text is not None]
    kept, side = inputs[0].truncate_prompt_tokens, inputs[0].truncation_side
    if not texts or (recipe.uses_template is None and not kept) or not options.add_special_tokens:
        return core.prepare(given, options)
    reader = RecipeReader(core, "text", kept, side)
    all_ids = _gathered(reader.texts(texts, recipe.prompt), "text", options)
    for each, ids in zip(inputs, all_ids, strict=True):
        each.text, each.input_ids = None, ids
    with renamed({"input_ids": "text"}):
        return core.prepare(given, options)


def unit(vectors: Floats) -> Floats:
    units: Floats = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
    return units


def vector_of(result: Delta) -> NDArray[np.float32]:
    """Raises WorkerError if the choice did not get that far."""
    if not result.states:
        raise WorkerError(result.error)
    return np.frombuffer(result.states, np.float32)


def encoded(job: Job, results: list[Delta]) -> EncodeReply | list[EncodeReply]:
    """The reply of /encode and /classify."""
    replies: list[EncodeReply] = [
        {"embedding": vector_of(result).tolist(), "meta_info": _meta_info(job, result)}
        for result in results
    ]
    return replies if job.is_batch else replies[0]


class Reranking:
    """A classifier reads each document with the query. An embedder compares their vectors."""

    def __init__(
        self, core: Core, body: RerankBody, tenant: str, *, is_trusted: bool = False
    ) -> None:
        self._body, query, documents = body, body.query, body.documents
        self._compares = core.info.task == "embed"
        self._recipe = recipe = core.info.recipe
        if core.info.task == "generate":
            raise RequestError("model", "generates text: start it with --is-embedding to embed")
        if len(core.info.labels) > 2:
            raise RequestError("model", "has over two labels, so no one score ranks: use /classify")
        next(core.encode("query", [query]))  # so that a huge one is refused before it is copied
        if len(query) * len(documents) > 1 << 28:
            raise RequestError("documents", "are too many for so long a query: split them")
        options = JobOptions(tenant=tenant, is_trusted=is_trusted, pools=True)
        adapter = core.adapters.named_in(body.model, body.lora_path)
        reader = RecipeReader(core, "documents", body.truncate_prompt_tokens, body.truncation_side)
        if self._compares:
            prompts: Iterable[list[int]] = chain(
                reader.texts(documents, recipe.document_prompt),
                reader.texts([query], recipe.query_prompt),
            )
        else:
            prompts = reader.pairs(query, documents)
        ids = _gathered(prompts, "documents", options)
        with renamed({"input_ids": "documents"}):
            inputs = inputs_of(body, is_trusted=is_trusted, input_ids=ids, lora_path=adapter)
            self.job = core.prepare(inputs, options)

    def whole(self, results: list[Delta]) -> list[Ranked]:
        vectors = np.stack([vector_of(result) for result in results])
        if self._compares:
            scores = _SIMILARITIES[self._recipe.similarity](vectors[:-1], vectors[-1])
        else:  # of two labels, the second means relevant
            scores = vectors[:, -1] - vectors[:, :-1].sum(1)
        shown = _ACTIVATIONS[self._recipe.score_activation](scores)  # which may round to ties
        return [
            {
                "score": float(shown[index]),
                "document": self._body.documents[index] if self._body.return_documents else None,
                "index": index,
                "meta_info": _meta_info(self.job, results[index]),
            }
            for index in np.argsort(-scores, kind="stable")[: self._body.top_n].tolist()
        ]


def _gathered(prompts: Iterable[list[int]], field: str, options: JobOptions) -> list[TokenIds]:
    arrays, num_tokens = [], 0
    for ids in prompts:
        arrays.append(np.array(ids, np.int32))
        num_tokens += len(ids)
        if num_tokens > MAX_TOTAL_PROMPT_TOKENS and not options.is_trusted:
            raise RequestError(field, f"has over {MAX_TOTAL_PROMPT_TOKENS} tokens in all: split it")
    return arrays


def _meta_info(job: Job, result: Delta) -> dict[str, Any]:
    return {
        "id": job.rid_of(result.index),
        "prompt_tokens": result.prompt_tokens,
        "cached_tokens": result.cached_tokens,
        "finish_reason": {"type": "length", "length": 0},
        "e2e_latency": result.latency_s,
    }
