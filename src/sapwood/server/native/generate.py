"""/generate and its kin. The engine checks a request and shapes its reply, as it does offline."""

import asyncio
import os
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response

from sapwood.engine.api.replies import NativeReplies
from sapwood.engine.core import Core
from sapwood.engine.inputs.checks import NATIVE_FIELDS
from sapwood.engine.inputs.job import NATIVE, Job
from sapwood.engine.outputs.delta import Delta
from sapwood.grammar.constraint import KINDS
from sapwood.protocol.errors import RequestError
from sapwood.server.common.sampling import DECISIVE, SAMPLING_FIELDS, sampling_of
from sapwood.server.common.spellings import constraint_of, without_constraints
from sapwood.server.common.unknown import check_unknown
from sapwood.server.http.body import Body, read_body
from sapwood.server.http.description import described, noted
from sapwood.server.http.guard import caller_of
from sapwood.server.http.responses import encode, respond
from sapwood.server.native.shapes import CHOICE, GENERATE_BODY

_INSTANCE = {"text": str, "input_ids": [int], "input_embeds": [[float]], "image_data": object}
_SAMPLING = SAMPLING_FIELDS | dict.fromkeys(
    ("max_tokens", "max_completion_tokens"), "max_new_tokens"
)
_DECISIVE = {
    **DECISIVE,
    **{name: name for name in (*_SAMPLING, "lora_path", "cache_salt", "image_data")},
    **dict.fromkeys(("return_logprob", "logprobs", "top_logprobs"), "return_logprob"),
    **dict.fromkeys(("messages", "tools", "tool_choice"), "to /v1/chat/completions"),
    "echo": "to /v1/completions",
}


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    async def prepare(request: Request, body: Body) -> Job:
        return await asyncio.to_thread(_prepare, core, body, caller_of(request).tenant)

    @router.api_route("/generate", methods=["POST", "PUT"])
    @described(
        "Generates, in SGLang's format. A batch, or n above 1, gets a list.",
        body=GENERATE_BODY,
        example={"text": "Oaks grow", "sampling_params": {"max_new_tokens": 8}},
        reply=(CHOICE, [CHOICE]),
        events=CHOICE,
    )
    async def generate(request: Request) -> Response:
        job = await prepare(request, await read_body(request))
        return await respond(request, core, _GenerateReplies(core, job))

    @router.post("/" + os.environ.get("AIP_PREDICT_ROUTE", "vertex_generate").removeprefix("/"))
    @described(
        "Generates, in Vertex AI's format.",
        body={"instances!": [_INSTANCE], "parameters": noted(dict, "Other fields of /generate.")},
        example={
            "instances": [{"text": "Oaks grow"}],
            "parameters": {"sampling_params": {"max_new_tokens": 8}},
        },
        reply={"predictions!": [CHOICE]},
    )
    async def vertex_generate(request: Request) -> Response:
        job = await prepare(request, _from_vertex(await read_body(request)))
        return await respond(request, core, _Predictions(core, job))

    @router.post("/concate_and_append_request")
    @described("Does nothing. SGLang's client calls it after a join, which the cache makes cheap.")
    async def concate_and_append_request() -> Response:
        return Response()

    return router


def _prepare(core: Core, body: Body, tenant: str) -> Job:
    """Sampling parameters beside `sampling_params` hold for every item of a batch."""
    idle = {name for name in ("echo", "logprobs") if body.get(name) is False}
    check_unknown(without_constraints(body), {*NATIVE_FIELDS, *_SAMPLING, *idle}, _DECISIVE)
    stray, names = sampling_of(body, _SAMPLING), {}
    if constraint := constraint_of(body):
        stray |= constraint.params
        names = {constraint.parameter: constraint.origin}
    if stray:
        given = body.get("sampling_params")
        if isinstance(given, list):
            body = body | {"sampling_params": [_joined(each, stray) for each in given]}
        else:
            body = body | {"sampling_params": _joined(given, stray)}
    return core.prepare(body, replace(NATIVE, names=names), tenant)


def _joined(params: object, stray: Body) -> object:
    if not isinstance(params := {} if params is None else params, dict):
        return params  # the engine refuses it
    for name in stray.keys() & params.keys():
        if params[name] not in (None, stray[name]) and (params[name] or name not in KINDS):
            problem = "disagrees with a field beside sampling_params: give it in one place"
            raise RequestError(f"sampling_params.{name}", problem)
    return params | stray


def _from_vertex(body: Body) -> Body:
    instances, parameters = body.get("instances"), body.get("parameters")
    if not isinstance(instances, list) or {type(each) for each in instances} != {dict}:
        raise RequestError("instances", "must be a list of one or more objects")
    if not isinstance(parameters, dict | None):
        raise RequestError("parameters", "must be an object")
    if parameters and parameters.get("stream"):
        raise RequestError("stream", "this route cannot stream: use /generate")
    names = set().union(*instances)
    merged = {
        name: value for each in instances for name, value in each.items() if value is not None
    }
    check_unknown(merged, _INSTANCE.keys(), {name: f"parameters.{name}" for name in _DECISIVE})
    columns = {name: [each.get(name) for each in instances] for name in names & _INSTANCE.keys()}
    given = {name: column for name, column in columns.items() if column.count(None) < len(column)}
    if not given.keys() - {"image_data"}:
        raise RequestError("instances", "each needs text, input_ids or input_embeds")
    return (parameters or {}) | given


class _GenerateReplies(NativeReplies):
    def __init__(self, core: Core, job: Job) -> None:
        super().__init__(core, job)
        self.job = job

    def events(self, delta: Delta) -> tuple[bytes]:
        return (encode(self.reply(delta)),)


class _Predictions(_GenerateReplies):
    def whole(self, results: Any) -> dict[str, Any]:
        return {"predictions": [self.reply(delta) for delta in results]}
