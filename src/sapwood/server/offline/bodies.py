"""Completes a line of requests, as a spreadsheet wrote it, with what the command line asks."""

from contextlib import suppress

import msgspec

from sapwood.engine.inputs.params import SamplingParams
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import json_schema
from sapwood.server.common.spellings import CONSTRAINT_FIELDS, SAMPLING_FIELDS
from sapwood.server.offline.task import RowTask
from sapwood.server.stored.lines import Line
from sapwood.text.messages import INSTRUCTORS

_LIMITS = ("max_tokens", "max_completion_tokens")
_SAMPLING = SAMPLING_FIELDS | dict.fromkeys(_LIMITS, "max_new_tokens")
_TYPES = json_schema(SamplingParams)["properties"]
_NEVER_TEXT = {name for name, own in _SAMPLING.items() if "'string'" not in str(_TYPES[own])}
_NEVER_TEXT |= {"logprobs", "top_logprobs"}
# What tells a request that has a `prompt` from a table's row.
REQUEST_FIELDS = frozenset({"messages", "lora_path", "image_data", *_SAMPLING, *CONSTRAINT_FIELDS})


def completed(line: Line, task: RowTask) -> Line:
    if line.error or line.url == "/v1/embeddings":
        return line
    line.body = body = _with_numbers(line.body)
    if isinstance(params := body.get("sampling_params"), dict):
        body["sampling_params"] = _with_numbers(params)
    own = body | (body["sampling_params"] if isinstance(params, dict) else {})
    given = {_SAMPLING.get(name, name) for name, value in own.items() if value is not None}
    if task.max_tokens is not None and "max_new_tokens" not in given:
        body["max_new_tokens"] = task.max_tokens
    if task.temperature is not None and not given & {"temperature", "do_sample"}:
        body["temperature"] = task.temperature
    has_format = isinstance(text := body.get("text"), dict) and "format" in text  # of Responses
    if task.schema is not None and not (given & CONSTRAINT_FIELDS or has_format):
        body["json_schema"] = task.schema
    if task.system is not None:
        _instruct(line, task.system)
    return line


def _instruct(line: Line, system: str) -> None:
    match line.url, line.body.get("messages"):
        case "/v1/chat/completions", [{"role": str(role)}, *_] as messages:
            if role not in INSTRUCTORS:
                line.body["messages"] = [{"role": "system", "content": system}, *messages]
        case "/v1/responses", _:
            line.body["instructions"] = line.body.get("instructions") or system
        case "/v1/completions" | "/generate", _:
            problem = "needs a chat: give `messages`, or read the file as a table (--prompt-column)"
            line.error = RequestError("--system", problem)


def _with_numbers(body: Json) -> Json:
    """A spreadsheet saves 3 as "3", true as "TRUE", and nothing as ""."""
    body = body.copy()
    for name in _NEVER_TEXT & body.keys():
        if isinstance(text := body[name], str):
            with suppress(msgspec.DecodeError, RecursionError):  # the route will refuse it
                body[name] = msgspec.json.decode(text.lower()) if text.strip() else None
    return body
