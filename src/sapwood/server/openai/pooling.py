"""The routes that embed, classify and score."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, Generic, Literal, TypedDict, TypeVar

import numpy as np
from msgspec import Struct
from starlette.responses import Response

from sapwood.engine.api.bodies import PromptLabels
from sapwood.engine.api.pooling import pooling_job, unit, vector_of
from sapwood.engine.api.score import ScoreBody, Scoring
from sapwood.engine.core import Core
from sapwood.engine.inputs.generate_input import (
    CutSide,
    KeptTokens,
    ModelName,
    PromptName,
    inputs_of,
)
from sapwood.engine.inputs.job import JobOptions
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError, renamed
from sapwood.protocol.messages import Task
from sapwood.protocol.recipe import Normalize
from sapwood.protocol.schema import Positive, doc, shaped
from sapwood.server.common.generating import prompt_fields
from sapwood.server.common.running import Unstreamed, respond
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes
from sapwood.server.openai.completions import TextsOrIds

T = TypeVar("T")

# For a model that was asked for this task, and has the other.
_ROUTES = {"embed": "/v1/classify, /rerank or /encode", "classify": "/v1/embeddings or /encode"}

routes = Routes()


class ClassifyBody(PromptLabels, kw_only=True):
    input: TextsOrIds
    model: ModelName | None = None
    user: Any = None
    prompt_name: PromptName | None = None
    truncate: Annotated[Any, shaped(bool), doc("True: truncate_prompt_tokens of -1.")] = None
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: CutSide | None = None


class EmbeddingsBody(ClassifyBody, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None


class EmbeddingEntry(Struct):
    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class ClassEntry(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Listing(Struct, Generic[T]):
    model: str
    data: list[T]
    usage: dict[str, int]
    object: Literal["list"] = "list"


class ScoreReply(TypedDict):
    object: Literal["scoring"]
    model: str
    scores: list[list[float]]
    usage: dict[str, int]


@routes.add("POST", "/v1/embeddings", example={"input": "Oaks grow"}, reply=Listing[EmbeddingEntry])
async def embeddings(call: HttpCall, body: EmbeddingsBody) -> Response:
    """Embeds, in OpenAI's format."""
    return await respond(call, await call.model(body.model, "embed"), prepare_embeddings, body)


@routes.add("POST", "/v1/classify", example={"input": "Oaks grow"}, reply=Listing[ClassEntry])
async def classify(call: HttpCall, body: ClassifyBody) -> Response:
    """Each input's likeliest label, and the probabilities of all."""
    return await respond(call, await call.model(body.model, "classify"), _prepare_classes, body)


@routes.add(
    "POST",
    "/v1/score",
    example={"query": "A tree: ", "items": ["oak", "owl"], "label_token_ids": [5, 6]},
    reply=ScoreReply,
)
async def score(call: HttpCall, body: ScoreBody) -> Response:
    """Gives, for each item, the probability of each label as the token after query and item."""
    return await respond(call, await call.model(body.model), _prepare_scores, body)


def prepare_embeddings(core: Core, body: EmbeddingsBody, tenant: str) -> Unstreamed:
    pooling = core.info.recipe.pooling
    size = pooling.width(core.info.hidden_size)
    if (dimensions := body.dimensions or size) > size:
        raise RequestError("dimensions", f"must be at most {size}, not {dimensions}")

    def entry(result: Delta) -> EmbeddingEntry:
        vector = vector_of(result)[:dimensions]
        if dimensions < size and Normalize() in pooling.stages[-1:]:
            vector = unit(vector)
        if body.encoding_format == "base64":
            return EmbeddingEntry(result.index, base64.b64encode(vector.tobytes()).decode())
        return EmbeddingEntry(result.index, vector.tolist())

    return _prepare_listing(core, body, tenant, "embed", entry)


def _prepare_classes(core: Core, body: ClassifyBody, tenant: str) -> Unstreamed:
    def entry(result: Delta) -> ClassEntry:
        scores = vector_of(result).astype(float)
        # A lone score is set against 0, which gives its sigmoid.
        probs = np.exp(scores - np.logaddexp.reduce(scores if len(scores) > 1 else [*scores, 0]))
        label = core.info.labels[int(scores.argmax())]
        return ClassEntry(result.index, label, probs.tolist(), len(probs))

    return _prepare_listing(core, body, tenant, "classify", entry)


def _prepare_listing(
    core: Core, body: ClassifyBody, tenant: str, task: Task, entry: Callable[[Delta], T]
) -> Unstreamed:
    if core.info.task not in (task, "generate"):  # the engine says what to do about the latter
        raise RequestError("model", f"cannot {task}, only {core.info.task}: use {_ROUTES[task]}")
    if body.input == "":
        raise RequestError("input", "is empty: give a text")
    model = core.adapters.name_of(body.model, body.lora_path)
    adapter = core.adapters.named_in(body.model, body.lora_path)
    with renamed({"text": "input", "input_ids": "input"}):
        kept = body.truncate_prompt_tokens or (-1 if body.truncate is True else None)
        prompts = prompt_fields("input", body.input)
        inputs = inputs_of(body, lora_path=adapter, truncate_prompt_tokens=kept, **prompts)
        job = pooling_job(core, inputs, JobOptions(tenant=tenant, pools=True), body.prompt_name)
    return Unstreamed(job, lambda results: Listing(model, [*map(entry, results)], _usage(results)))


def _prepare_scores(core: Core, body: ScoreBody, tenant: str) -> Unstreamed:
    scoring, model = Scoring(core, body, tenant), core.adapters.name_of(body.model, body.lora_path)

    def whole(results: list[Delta]) -> ScoreReply:
        scores, usage = scoring.scores(results), _usage(results) | {"completion_tokens": 0}
        return {"object": "scoring", "model": model, "scores": scores, "usage": usage}

    return Unstreamed(scoring.job, whole)


def _usage(results: list[Delta]) -> dict[str, int]:
    num_tokens = sum(result.prompt_tokens for result in results)
    return {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
