"""The routes of models that embed or classify."""

import asyncio
import base64
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from sapwood.engine.api.pooling import Reranking, encoded, pooling_job, unit, vector_of
from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.engine.inputs.checks import POOLING_FIELDS
from sapwood.engine.inputs.job import Dialect, Job
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError
from sapwood.protocol.messages import Task
from sapwood.protocol.recipe import Normalize
from sapwood.server.common.unknown import warn_of_unknown
from sapwood.server.http.body import Body, read_body
from sapwood.server.http.description import described, noted
from sapwood.server.http.guard import caller_of
from sapwood.server.http.responses import json_response, results_of
from sapwood.server.openai.fields import model_name

_SHARED = {"rid": (str, [str]), "cache_salt": str, "priority": int, "lora_path": str}
_INPUT = {"input!": (str, [str], [int], [[int]]), "model": str, "user": str, **_SHARED}
_EMBEDDINGS = {**_INPUT, "encoding_format": ("float", "base64"), "dimensions": int}
_RERANK = {
    "query!": str,
    "documents!": [str],
    "top_n": int,
    "return_documents": bool,
    "model": str,
    **_SHARED,
    "rid": str,
}
_ENCODED = {"embedding!": [float], "meta_info!": dict}
_LISTING = {
    "object!": "list",
    "model!": str,
    "usage!": {"prompt_tokens!": int, "total_tokens!": int},
}


@dataclass
class Pooled:
    """A job that never streams, and how to shape its reply."""

    job: Job
    whole: Callable[[list[Delta]], object]

    def events(self, delta: Delta) -> tuple[bytes, ...]:
        return ()


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    async def answer(request: Request, prepare: Callable[[Core, Body, str], Pooled]) -> Response:
        pooled = await asyncio.to_thread(
            prepare, core, await read_body(request), caller_of(request).tenant
        )
        results = await results_of(request, core.submit(pooled.job))
        return json_response(await asyncio.to_thread(pooled.whole, results))

    @router.api_route("/encode", methods=["POST", "PUT"])
    @router.api_route("/classify", methods=["POST", "PUT"])
    @described(
        "Each prompt's embedding, or a classifier's raw scores.",
        body={"text": (str, [str]), "input_ids": ([int], [[int]]), "image_data": object, **_SHARED},
        example={"text": "Oaks grow"},
        reply=(_ENCODED, [_ENCODED]),
    )
    async def encode(request: Request) -> Response:
        return await answer(request, _prepare_native)

    @router.post("/v1/embeddings")
    @described(
        "Embeds, in OpenAI's format.",
        body=_EMBEDDINGS,
        example={"input": "Oaks grow"},
        reply={
            **_LISTING,
            "data!": [{"object!": str, "index!": int, "embedding!": ([float], str)}],
        },
    )
    async def embeddings(request: Request) -> Response:
        return await answer(request, prepare_embeddings)

    @router.post("/v1/classify")
    @described(
        "Each input's likeliest label, and the probabilities of all.",
        body=_INPUT,
        example={"input": "Oaks grow"},
        reply={
            **_LISTING,
            "data!": [{"index!": int, "label!": str, "probs!": [float], "num_classes!": int}],
        },
    )
    async def classify(request: Request) -> Response:
        return await answer(request, _prepare_classes)

    @router.post("/v1/rerank")
    @described(
        "Orders documents by how well they suit a query.",
        body=_RERANK,
        example={"query": "Which tree has acorns?", "documents": ["The oak.", "The ash."]},
        reply=noted(
            [{"score!": float, "document": str, "index!": int, "meta_info!": dict}], "Best first."
        ),
    )
    async def rerank(request: Request) -> Response:
        return await answer(request, _prepare_reranking)

    return router


def prepare_embeddings(core: Core, body: Body, tenant: str) -> Pooled:
    pooling = core.info.recipe.pooling
    size = pooling.width(core.info.hidden_size)
    dimensions = fields.integer("dimensions", body.get("dimensions"), 1, size, size)
    if (encoding := body.get("encoding_format")) not in (None, "float", "base64"):
        raise RequestError("encoding_format", "must be float or base64")

    def entry(result: Delta) -> dict[str, Any]:
        vector = vector_of(result)[:dimensions]
        if dimensions < size and Normalize() in pooling.stages[-1:]:
            vector = unit(vector)
        spelled = base64.b64encode(vector.tobytes()).decode() if encoding == "base64" else None
        return {"object": "embedding", "embedding": spelled or vector.tolist()}

    return _prepare_listing(core, body, tenant, _EMBEDDINGS, "embed", entry)


def _prepare_classes(core: Core, body: Body, tenant: str) -> Pooled:
    def entry(result: Delta) -> dict[str, Any]:
        scores = vector_of(result).astype(float)
        # A lone score is set against 0, which gives its sigmoid.
        probs = np.exp(scores - np.logaddexp.reduce(scores if len(scores) > 1 else [*scores, 0]))
        label = core.info.labels[int(scores.argmax())]
        return {"label": label, "probs": probs.tolist(), "num_classes": len(probs)}

    return _prepare_listing(core, body, tenant, _INPUT, "classify", entry)


def _prepare_listing(
    core: Core,
    body: Body,
    tenant: str,
    shape: Body,
    task: Task,
    entry: Callable[[Delta], dict[str, Any]],
) -> Pooled:
    warn_of_unknown(body, {name.removesuffix("!") for name in shape})
    if core.info.task not in (task, "generate"):  # the engine says what to do about the latter
        raise RequestError("model", f"cannot {task}: use /encode")
    model = model_name(core, body)
    given = body.get("input")
    if not given:
        raise RequestError("input", "must be text or token ids, or a list of either, and not empty")
    is_text = not isinstance(given, list) or isinstance(given[0], str)
    request = {name: body.get(name) for name in _SHARED} | {
        "text" if is_text else "input_ids": given,
        "lora_path": core.adapters.named_in(body),
    }
    job = pooling_job(
        core, request, Dialect({"text": "input", "input_ids": "input"}, pools=True), tenant
    )

    def whole(results: list[Delta]) -> object:
        num_tokens = sum(result.prompt_tokens for result in results)
        return {
            "object": "list",
            "model": model,
            "data": [{"index": result.index, **entry(result)} for result in results],
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
        }

    return Pooled(job, whole)


def _prepare_native(core: Core, body: Body, tenant: str) -> Pooled:
    warn_of_unknown(body, POOLING_FIELDS)
    job = pooling_job(core, body, Dialect(pools=True), tenant)
    return Pooled(job, partial(encoded, job))


def _prepare_reranking(core: Core, body: Body, tenant: str) -> Pooled:
    warn_of_unknown(body, {name.removesuffix("!") for name in _RERANK})
    reranking = Reranking(core, body, tenant)
    return Pooled(reranking.job, reranking.whole)
