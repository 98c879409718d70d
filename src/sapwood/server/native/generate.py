"""/generate and its kin. The engine checks a request and shapes its reply, as it does offline."""

import os
from typing import Annotated, Any, Self, TypedDict

from msgspec import Meta, Struct
from starlette.responses import Response

from sapwood.engine.adapters import LATEST
from sapwood.engine.api.bodies import EncodeBody, GenerateBody, bare_names
from sapwood.engine.api.pooling import EncodeReply, PoolingBody, encoded
from sapwood.engine.api.replies import GenerateReply, NativeReplies
from sapwood.engine.core import Core
from sapwood.engine.inputs.generate_input import ModelName, inputs_of
from sapwood.engine.inputs.token_ids import is_one_prompt
from sapwood.engine.outputs.delta import Delta
from sapwood.grammar.constraint import KINDS
from sapwood.protocol.errors import RequestError, renamed
from sapwood.protocol.footprint import Purpose
from sapwood.protocol.json import Json
from sapwood.protocol.schema import HIDDEN, convert, doc
from sapwood.server.common.running import Unstreamed, respond
from sapwood.server.common.spellings import SAMPLING_FIELDS, constraint_of, sampling_of
from sapwood.server.common.unknown import DECISIVE, check_unknown
from sapwood.server.http.body import Respelled, typed
from sapwood.server.http.call import HttpCall
from sapwood.server.http.intake import Slow
from sapwood.server.http.responses import encode
from sapwood.server.http.routing import Routes

_IN_INSTANCES = frozenset({"text", "input_ids", "input_embeds", "image_data"})
_SAMPLING = SAMPLING_FIELDS | dict.fromkeys(
    ("max_tokens", "max_completion_tokens"), "max_new_tokens"
)
_KNOWN = frozenset({*GenerateBody.__struct_fields__, "model", *_SAMPLING})
_DECISIVE = {
    **DECISIVE,
    **{name: name for name in (*_SAMPLING, "lora_path", "cache_salt", "image_data")},
    **dict.fromkeys(("return_logprob", "logprobs", "top_logprobs"), "return_logprob"),
    **dict.fromkeys(("messages", "tools", "tool_choice"), "to /v1/chat/completions"),
    "echo": "to /v1/completions",
}
_EIGHT_TOKENS = {"sampling_params": {"max_new_tokens": 8}}

routes = Routes()

_Chosen = Annotated[ModelName | None, doc("Which of several models, or of their adapters.")]


class NativeBody(GenerateBody, Respelled, kw_only=True):
    """Give text, input_ids or input_embeds: one prompt, or a list of them for a batch.

    A sampling parameter beside `sampling_params` holds for every prompt.
    """

    model: _Chosen = None
    client_names: Annotated[Any, HIDDEN] = None

    @classmethod
    def read(cls, given: Json) -> Self:
        idle = {name for name in ("echo", "logprobs") if given.get(name) is False}
        check_unknown(given, _KNOWN | idle, _DECISIVE)
        stray, names = sampling_of(given, _SAMPLING), {}
        if constraint := constraint_of(given):
            stray, names = stray | constraint.params, constraint.names
        if isinstance(params := given.get("sampling_params"), list) and stray:
            params = [_joined(each, stray) for each in params]
        elif stray:
            params = _joined(params, stray)
        with renamed(names), bare_names():
            body: Self = convert(given | {"sampling_params": params, "client_names": names}, cls)
        return body

    @property
    def slow(self) -> Slow | None:
        given = self.sampling_params
        all_params = filter(None, given if isinstance(given, list) else [given])
        has_grammar = any(each.constraint_kinds for each in all_params)
        return _slow_media(self) or ("grammar" if has_grammar else None)

    @property
    def is_plain(self) -> bool:
        params = self.sampling_params
        has_patterns = isinstance(params, list) or (params and params.stop_regex)
        return is_one_prompt(self.input_ids) and not (has_patterns or self.session_params)


class NativePoolingBody(PoolingBody, kw_only=True):
    """Give text, input_ids or input_embeds: one prompt, or a list of them for a batch."""

    model: _Chosen = None


class VertexBody(Struct):
    instances: Annotated[
        list[Json], Meta(min_length=1), doc("Each has text, input_ids or input_embeds; image_data.")
    ]
    parameters: Annotated[Json, doc("Other fields of /generate.")] = {}


class Predictions(TypedDict):
    predictions: list[GenerateReply]


class GenerateReplies(NativeReplies):
    def __init__(self, core: Core, body: NativeBody, tenant: str) -> None:
        """Checks and tokenizes the body. Blocks."""
        body.lora_path = _adapter_of(core, body)
        with renamed(body.client_names):
            super().__init__(core, core.prepare(inputs_of(body), body.options(tenant=tenant)))

    def events(self, delta: Delta) -> tuple[bytes]:
        return (encode(self.reply(delta)),)


@routes.add(
    "POST PUT",
    "/generate",
    example={"text": "Oaks grow", **_EIGHT_TOKENS},
    reply=GenerateReply | list[GenerateReply],
    events=GenerateReply,
)
async def generate(call: HttpCall, body: NativeBody) -> Response:
    """Generates, in SGLang's format. A batch, or n above 1, gets a list."""
    slow = await call.read(lambda: body.slow)
    core = await call.model(body.model)
    return await respond(call, core, GenerateReplies, body, slow, is_plain=body.is_plain)


@routes.add(
    "POST",
    "/" + os.environ.get("AIP_PREDICT_ROUTE", "vertex_generate").removeprefix("/"),
    example={"instances": [{"text": "Oaks grow"}], "parameters": _EIGHT_TOKENS},
    reply=Predictions,
)
async def vertex_generate(call: HttpCall, body: VertexBody) -> Response:
    """Generates, in Vertex AI's format."""
    batch = await call.read(_from_vertex, body)
    core = await call.model(batch.model)
    return await respond(call, core, _prepare_predictions, batch, batch.slow)


@routes.add(
    "POST PUT",
    "/encode",
    "/classify",
    example={"text": "Oaks grow"},
    reply=EncodeReply | list[EncodeReply],
)
async def encode_prompts(call: HttpCall, body: NativePoolingBody) -> Response:
    """Each prompt's embedding, or a classifier's raw scores."""
    purpose: Purpose = "classify" if call.request.scope["path"] == "/classify" else "embed"
    core = await call.model(body.model, purpose)
    body.lora_path = _adapter_of(core, body)
    return await respond(call, core, _prepare_encoding, body, _slow_media(body))


@routes.add("POST", "/concate_and_append_request")
async def concate_and_append_request(call: HttpCall) -> None:
    """Does nothing. SGLang's client calls it after a join, which the cache makes cheap."""


def _adapter_of(core: Core, body: NativeBody | NativePoolingBody) -> Any:
    """SGLang's clients send any `model`, so here only an adapter's name counts."""
    name = (body.model or "").removesuffix(LATEST)
    is_adapter = {name, name.rpartition(":")[2]} & core.adapters.names
    return core.adapters.named_in(body.model, body.lora_path) if is_adapter else body.lora_path


def _prepare_predictions(core: Core, body: NativeBody, tenant: str) -> Unstreamed:
    replies = GenerateReplies(core, body, tenant)
    return Unstreamed(replies.job, lambda x: Predictions(predictions=[*map(replies.reply, x)]))


def _prepare_encoding(core: Core, body: PoolingBody, tenant: str) -> Unstreamed:
    job = body.job(core, tenant=tenant)
    return Unstreamed(job, lambda results: encoded(job, results))


def _slow_media(body: EncodeBody) -> Slow | None:
    return "media" if body.image_data or body.video_data else None


def _joined(params: object, stray: Json) -> object:
    if not isinstance(params := {} if params is None else params, dict):
        return params  # its declaration refuses it
    for name in stray.keys() & params.keys():
        if params[name] not in (None, stray[name]) and (params[name] or name not in KINDS):
            problem = "disagrees with a field beside sampling_params: give it in one place"
            raise RequestError(f"sampling_params.{name}", problem)
    return params | stray


def _from_vertex(body: VertexBody) -> NativeBody:
    if body.parameters.get("stream"):
        raise RequestError("stream", "this route cannot stream: use /generate")
    merged = {name: x for each in body.instances for name, x in each.items() if x is not None}
    advice = {name: f"parameters.{name}" for name in _DECISIVE}
    check_unknown(merged, _IN_INSTANCES, advice, is_respelled=False)
    columns = {n: [each.get(n) for each in body.instances] for n in merged.keys() & _IN_INSTANCES}
    if not columns.keys() - {"image_data"}:
        raise RequestError("instances", "each needs text, input_ids or input_embeds")
    return typed(body.parameters | columns, NativeBody)
