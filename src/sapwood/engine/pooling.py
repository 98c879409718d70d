"""Jobs for a model that embeds or classifies: each prompt is read, and gives one vector."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.engine import fields
from sapwood.engine.core import Core
from sapwood.engine.delta import Delta
from sapwood.engine.job import Dialect, Job
from sapwood.protocol.errors import RequestError, WorkerError
from sapwood.protocol.json import Json

MAX_DOCUMENTS = 16_384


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
    """A classifier reads each document after the query. An embedder compares their vectors."""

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
        if len(core.info.labels) > 2:
            raise RequestError("model", "has over two labels, so no one score ranks: use /classify")
        next(core.encode("query", [query]))  # so that a huge one is refused before it is copied
        if len(query) * len(documents) > 1 << 28:
            raise RequestError("documents", "are too many for so long a query: split them")
        texts = [*documents, query] if self._compares else [query + each for each in documents]
        dialect = Dialect({"text": "documents"}, is_trusted=is_trusted, pools=True)
        shared = {name: body.get(name) for name in ("rid", "cache_salt", "priority")}
        shared["lora_path"] = core.adapters.named_in(body)
        if listed := [name for name, value in shared.items() if fields.is_list(value)]:
            raise RequestError(listed[0], "must be one value, for all the documents")
        self.job = core.prepare(shared | {"text": texts}, dialect, tenant)

    def whole(self, results: list[Delta]) -> list[Json]:
        vectors = np.stack([vector_of(result) for result in results])
        if self._compares:
            scores = vectors[:-1] @ vectors[-1]
        else:  # of two labels, the second means relevant
            scores = vectors[:, -1] - vectors[:, :-1].sum(1)
        return [
            {
                "score": float(scores[index]),
                "document": self._documents[index] if self._returns_documents else None,
                "index": index,
                "meta_info": _meta_info(self.job, results[index]),
            }
            for index in np.argsort(-scores, kind="stable")[: self._top_n].tolist()
        ]


def _meta_info(job: Job, result: Delta) -> dict[str, Any]:
    return {
        "id": job.rid_of(result.index),
        "prompt_tokens": result.prompt_tokens,
        "cached_tokens": result.cached_tokens,
        "finish_reason": {"type": "length", "length": 0},
        "e2e_latency": result.latency_s,
    }
