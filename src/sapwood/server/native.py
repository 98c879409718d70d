"""/generate. The engine checks its request and shapes its reply, as it does offline."""

import asyncio

from fastapi import APIRouter, Request, Response

from sapwood.engine.checks import NATIVE_FIELDS
from sapwood.engine.core import Core
from sapwood.engine.delta import Delta
from sapwood.engine.job import Job
from sapwood.engine.native import NativeReplies
from sapwood.server.body import read_body
from sapwood.server.responses import encode, respond
from sapwood.server.unknown import warn_of_unknown

_KNOWN_FIELDS = NATIVE_FIELDS | {"log_metrics"}  # which cannot change the output


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.api_route("/generate", methods=["POST", "PUT"])
    async def generate(request: Request) -> Response:
        body = await read_body(request)
        warn_of_unknown(body, _KNOWN_FIELDS)
        job = await asyncio.to_thread(core.prepare, body)
        return await respond(request, core, _GenerateReplies(core, job))

    return router


class _GenerateReplies(NativeReplies):
    def __init__(self, core: Core, job: Job) -> None:
        super().__init__(core, job)
        self.job = job

    def events(self, delta: Delta) -> tuple[bytes]:
        return (encode(self.reply(delta)),)
