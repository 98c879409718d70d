"""Jobs for a model that embeds or classifies: each prompt is read, and gives one vector."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.engine.api.recipe import RecipeReader
from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.engine.inputs.checks import MAX_CHOICES, MAX_TOTAL_PROMPT_TOKENS
from sapwood.engine.inputs.context import TokenIds
from sapwood.engine.inputs.items import inputs_of
from sapwood.engine.inputs.job import Dialect, Job
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError, WorkerError
from sapwood.protocol.json import Json
from sapwood.protocol.recipe import Similarity
from sapwood.protocol.tenants import ANONYMOUS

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


def pooling_job(
    core: Core, body: Mapping[str, Any], dialect: Dialect, tenant: str = ANONYMOUS
) -> Job:
    """`core.prepare`, with texts read as the checkpoint says. Token ids stay as they are."""
    recipe, field = core.info.recipe, dialect.names.get("text", "text")
    is_plain = recipe.uses_template is None or body.get("add_special_tokens") is False
    if is_plain or body.get("text") is None:
        return core.prepare(body, dialect, tenant)
    _, texts, is_list = inputs_of(body)
    if len(texts) > MAX_CHOICES and not dialect.is_trusted:
        raise RequestError(field, f"has over {MAX_CHOICES} inputs: split the request")
    ids = _gathered(RecipeReader(core, field).texts(texts, recipe.prompt), field, dialect)
    body = {**body, "text": None, "input_ids": ids if is_list else ids[0]}
    return core.prepare(body, replace(dialect, names={"input_ids": field}), tenant)


def unit(vectors: Floats) -> Floats:
    units: Floats = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
    return units


def vector_of(result: Delta) -> NDArray[np.float32]:
    """Raises WorkerError if the choice did not get that far."""
    if not result.states:
        raise WorkerError(result.finish and result.finish.message)
    return np.frombuffer(result.states, np.float32)


def encoded(job: Job, results: list[Delta]) -> Json | list[Json]:
    """The reply of /encode and /classify."""
    replies = [
        {"embedding": vector_of(result).tolist(), "meta_info": _meta_info(job, result)}
        for result in results
    ]
    return replies if job.is_batch else replies[0]


class Reranking:
    """A classifier reads each document with the query. An embedder compares their vectors."""

    def __init__(
        self, core: Core, body: Mapping[str, Any], tenant: str, *, is_trusted: bool = False
    ) -> None:
        query, documents = body.get("query"), body.get("documents")
        if not isinstance(documents, list | tuple) or not 0 < len(documents) <= MAX_DOCUMENTS:
            raise RequestError("documents", f"must be a list of 1 to {MAX_DOCUMENTS} strings")
        if not isinstance(query, str) or not query:
            raise RequestError("query", "must be a string, and not empty")
        if not all(isinstance(each, str) for each in documents):
            raise RequestError("documents", "must hold only strings")
        self._documents = documents
        self._top_n = fields.integer(
            "top_n", body.get("top_n"), 1, fields.INT64_MAX, len(documents)
        )
        self._returns_documents = fields.flag(
            "return_documents", body.get("return_documents"), True
        )
        self._compares = core.info.task == "embed"
        self._recipe = recipe = core.info.recipe
        if core.info.task == "generate":
            raise RequestError("model", "generates text: start it with --is-embedding to embed")
        if len(core.info.labels) > 2:
            raise RequestError("model", "has over two labels, so no one score ranks: use /classify")
        next(core.encode("query", [query]))  # so that a huge one is refused before it is copied
        if len(query) * len(documents) > 1 << 28:
            raise RequestError("documents", "are too many for so long a query: split them")
        dialect = Dialect({"input_ids": "documents"}, is_trusted=is_trusted, pools=True)
        shared = {name: body.get(name) for name in ("rid", "cache_salt", "priority")}
        shared["lora_path"] = core.adapters.named_in(body)
        if listed := [name for name, value in shared.items() if fields.is_list(value)]:
            raise RequestError(listed[0], "must be one value, for all the documents")
        reader = RecipeReader(core, "documents")
        if self._compares:
            prompts: Iterable[list[int]] = chain(
                reader.texts([*documents], recipe.document_prompt),
                reader.texts([query], recipe.query_prompt),
            )
        else:
            prompts = reader.pairs(query, [*documents])
        ids = _gathered(prompts, "documents", dialect)
        self.job = core.prepare(shared | {"input_ids": ids}, dialect, tenant)

    def whole(self, results: list[Delta]) -> list[Json]:
        vectors = np.stack([vector_of(result) for result in results])
        if self._compares:
            scores = _SIMILARITIES[self._recipe.similarity](vectors[:-1], vectors[-1])
        else:  # of two labels, the second means relevant
            scores = vectors[:, -1] - vectors[:, :-1].sum(1)
        shown = _ACTIVATIONS[self._recipe.score_activation](scores)  # which may round to ties
        return [
            {
                "score": float(shown[index]),
                "document": self._documents[index] if self._returns_documents else None,
                "index": index,
                "meta_info": _meta_info(self.job, results[index]),
            }
            for index in np.argsort(-scores, kind="stable")[: self._top_n].tolist()
        ]


def _gathered(prompts: Iterable[list[int]], field: str, dialect: Dialect) -> list[TokenIds]:
    arrays, num_tokens = [], 0
    for ids in prompts:
        arrays.append(np.array(ids, np.int32))
        num_tokens += len(ids)
        if num_tokens > MAX_TOTAL_PROMPT_TOKENS and not dialect.is_trusted:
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
