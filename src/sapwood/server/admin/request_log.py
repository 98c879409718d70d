"""--log-requests: a line as each request arrives, and one as it ends."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Annotated, Any

from msgspec import Meta, Struct

from sapwood.engine.core import Core
from sapwood.engine.inputs.job import Job
from sapwood.protocol.errors import RequestError
from sapwood.protocol.messages import Event, FinishReason
from sapwood.protocol.schema import HIDDEN
from sapwood.server.http.call import HttpCall, ServerState
from sapwood.server.http.routing import Routes

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)  # these lines are asked for by name, whatever --log-level says

_CLIPPED_TOKENS = 64  # at each end of a text

routes = Routes(management=True)


class LoggingBody(Struct):
    log_requests: bool | None = None
    log_requests_level: Annotated[int, Meta(ge=0, le=3)] | None = None
    dump_requests_folder: Annotated[Any, HIDDEN] = None


@routes.add("GET POST", "/configure_logging", example={"log_requests": False}, may_be_empty=True)
async def configure_logging(call: HttpCall, body: LoggingBody) -> None:
    """Changes what is logged about requests."""
    if body.dump_requests_folder:
        problem = "Sapwood writes no dumps of requests: set log_requests_level to 2"
        raise RequestError("dump_requests_folder", problem)
    asked = {"log_requests": body.log_requests, "log_requests_level": body.log_requests_level}
    changes = {name: value for name, value in asked.items() if value is not None}
    call.server.settings = call.server.settings.replace(**changes)


@dataclass(slots=True)
class _Logged:
    rid: str
    began_s: float
    num_cached: int = 0
    token_ids: list[int] = field(default_factory=list)


class RequestLog:
    """An `Observer`. Whatever a client wrote is quoted, so it cannot forge a line."""

    def __init__(self, server: ServerState, core: Core) -> None:
        self._server = server
        self._tokenizer = core.tokenizer
        self._unfinished: dict[int, _Logged] = {}

    def began(self, request_id: int, job: Job, index: int, replica: int) -> None:
        if not self._server.settings.log_requests:
            return
        prompt, rid = job.prompt_of(index), job.rid_of(index)
        sampling = prompt.request.sampling
        self._unfinished[request_id] = _Logged(rid, time.monotonic())
        logger.info(
            "Request %r: %d prompt tokens, up to %d new, temperature %g, top_p %g%s",
            rid,
            len(prompt.token_ids),
            prompt.request.max_new_tokens,
            sampling.temperature,
            sampling.top_p,
            "" if index % job.n else self._text(prompt.token_ids.tolist()),  # once for n samples
        )

    def stepped(self, gains: Iterable[list[Event]]) -> None:
        for event in chain(*gains) if self._unfinished else ():
            if logged := self._unfinished.get(event.request_id):
                logged.num_cached = event.num_cached
                logged.token_ids += event.token_ids

    def ended(self, request_id: int, finish: FinishReason) -> None:
        if logged := self._unfinished.pop(request_id, None):
            logger.info(
                "Finished %r: %s after %.2f s, %d new tokens, %d cached%s",
                logged.rid,
                finish,
                time.monotonic() - logged.began_s,
                len(logged.token_ids),
                logged.num_cached,
                self._text(logged.token_ids),
            )

    def _text(self, token_ids: list[int]) -> str:
        level = self._server.settings.log_requests_level
        if level == 0:
            return ""
        parts = [token_ids]
        if level == 1 and len(token_ids) > 2 * _CLIPPED_TOKENS:
            parts = [token_ids[:_CLIPPED_TOKENS], token_ids[-_CLIPPED_TOKENS:]]
        if self._tokenizer is None:
            return ": " + " ... ".join(map(str, parts))
        texts = [self._tokenizer.decode(part, skip_special_tokens=False) for part in parts]
        return ": " + " ... ".join(map(repr, texts))
