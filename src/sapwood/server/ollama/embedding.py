"""/api/embed, and the older /api/embeddings."""

from typing import Annotated, TypedDict

from starlette.responses import Response

from sapwood.engine.api.pooling import pooling_job, unit, vector_of
from sapwood.engine.api.recipe import HOW_TO_CUT
from sapwood.engine.core import Core
from sapwood.engine.inputs.generate_input import PromptText, inputs_of
from sapwood.engine.inputs.job import Job, JobOptions
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import ContextOverflowError, RequestError, renamed
from sapwood.protocol.schema import Count, doc
from sapwood.server.common.running import Unstreamed, respond
from sapwood.server.http.call import HttpCall
from sapwood.server.http.responses import json_response
from sapwood.server.http.routing import Routes
from sapwood.server.ollama.residing import ResidingBody, Stay

routes = Routes()


class OllamaEmbedBody(ResidingBody, kw_only=True):
    """Without an input it only loads the model."""

    input: PromptText | list[PromptText] = ""
    truncate: Annotated[bool, doc("False refuses an input that is too long.")] = True
    dimensions: Count = 0


class OllamaEmbeddingBody(ResidingBody, kw_only=True):
    prompt: PromptText = ""


class OllamaVectors(TypedDict):
    model: str
    embeddings: list[list[float]]
    prompt_eval_count: int
    total_duration: int
    load_duration: int


class OllamaVector(TypedDict):
    embedding: list[float]


@routes.add("POST", "/api/embed", example={"input": "Oaks grow"}, reply=OllamaVectors)
async def ollama_embed(call: HttpCall, body: OllamaEmbedBody) -> Response:
    """Embeds, in Ollama's format. Each vector has a length of 1."""
    stay = Stay(call, body, "embed")

    def whole(results: list[Delta]) -> object:
        return {
            "model": stay.name,
            "embeddings": [unit(vector_of(x)[: body.dimensions or None]).tolist() for x in results],
            "prompt_eval_count": sum(each.prompt_tokens for each in results),
            **stay.durations(),
        }

    def prepare(core: Core, body: OllamaEmbedBody, tenant: str) -> Unstreamed:
        if body.dimensions > (size := core.info.recipe.pooling.width(core.info.hidden_size)):
            raise RequestError("dimensions", f"must be at most {size}, not {body.dimensions}")
        return Unstreamed(_job(core, body, "input", body.input, body.truncate, tenant), whole)

    if not body.input:
        await stay.without_prompt()
        return json_response(whole([]))
    return await respond(call, await stay.core(), prepare, body)


@routes.add("POST", "/api/embeddings", example={"prompt": "Oaks grow"}, reply=OllamaVector)
async def ollama_embedding(call: HttpCall, body: OllamaEmbeddingBody) -> Response:
    """Embeds one text, in Ollama's older format."""
    stay = Stay(call, body, "embed")

    def prepare(core: Core, body: OllamaEmbeddingBody, tenant: str) -> Unstreamed:
        job = _job(core, body, "prompt", body.prompt, False, tenant)
        return Unstreamed(job, lambda results: {"embedding": vector_of(results[0]).tolist()})

    if not body.prompt:
        await stay.without_prompt()
        return json_response({"embedding": []})
    return await respond(call, await stay.core(), prepare, body)


def _job(
    core: Core, body: ResidingBody, field: str, texts: str | list[str], cuts: bool, tenant: str
) -> Job:
    if core.info.task == "classify":
        raise RequestError("model", "cannot embed, only classify: use /v1/classify or /rerank")
    adapter = core.adapters.named_in(body.model)
    try:
        with renamed({"text": field}):
            kept = -1 if cuts else None
            inputs = inputs_of(body, text=texts, lora_path=adapter, truncate_prompt_tokens=kept)
            return pooling_job(core, inputs, JobOptions(tenant=tenant, pools=True))
    except ContextOverflowError as error:
        problem = error.problem.replace(HOW_TO_CUT, "/api/embed, with truncate left true")
        raise error.reworded(field, problem) from None
