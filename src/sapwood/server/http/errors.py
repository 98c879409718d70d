"""Errors as HTTP replies, in the shape that the route's clients read."""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal, NotRequired, Self, TypedDict

from starlette.exceptions import HTTPException

from sapwood.engine.replicas.supervisor import QueueFullError
from sapwood.protocol.errors import ContextOverflowError, RequestError, WorkerError

ANSWERED_ERRORS = (RequestError, WorkerError, HTTPException)
OVERFLOW_CODE = "context_length_exceeded"


@dataclass(frozen=True)
class Problem:
    status: HTTPStatus
    message: str
    param: str | None = None
    overflow: tuple[int, int] | None = None  # a prompt's tokens, and the most of a request

    @classmethod
    def of(cls, error: Exception) -> Self:
        """Takes one of `ANSWERED_ERRORS`."""
        if isinstance(error, ContextOverflowError):
            counts = error.num_tokens, error.max_tokens
            return cls(HTTPStatus.BAD_REQUEST, str(error), error.field, counts)
        if isinstance(error, RequestError):
            return cls(HTTPStatus.BAD_REQUEST, str(error), error.field)
        if isinstance(error, HTTPException):
            return cls(HTTPStatus(error.status_code), error.detail)
        if isinstance(error, QueueFullError):
            return cls(HTTPStatus.TOO_MANY_REQUESTS, str(error))
        return cls(HTTPStatus.SERVICE_UNAVAILABLE, str(error))

    @classmethod
    def fault(cls) -> Self:
        return cls(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed: its log has the cause")

    def body(self, path: str) -> dict[str, Any]:
        if is_anthropic(path):
            other = "api_error" if self.status >= 500 else "invalid_request_error"
            message = self._worded(_ANTHROPIC_OVERFLOW)
            error = {"type": _ANTHROPIC_TYPES.get(self.status, other), "message": message}
            return {"type": "error", "error": error}
        if is_ollama(path):
            return {"error": self.message}
        if not _is_openai(path):
            return {"error": {"message": self.message}}
        fields = {
            "message": self._worded(_OPENAI_OVERFLOW),
            "type": _TYPES.get(self.status, "BadRequestError"),
            "param": self.param,
            "code": self.status.value,
        }
        # SGLang's clients read the flat keys, and OpenAI's the nested ones.
        nested = fields | {"code": OVERFLOW_CODE} if self.overflow else fields
        return {"object": "error", **fields, "error": nested}

    def _worded(self, overflow_words: str) -> str:
        if not self.overflow:
            return self.message
        count, limit = self.overflow
        words = overflow_words.format(count=count, limit=limit, longest=min(count - 1, limit))
        return f"{self.message}. {words}"


def is_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")


def is_ollama(path: str) -> bool:
    return path.startswith("/api/")


def _is_openai(path: str) -> bool:
    return path.startswith("/v1/") or path == "/invocations"


class ErrorDetail(TypedDict):
    message: str
    type: NotRequired[str]  # under /v1, as are the next two, but for Anthropic's routes
    param: NotRequired[str | None]
    code: NotRequired[int | Literal["context_length_exceeded"]]


class ErrorReply(TypedDict):
    error: ErrorDetail | str  # the latter without a key, and for Ollama's routes


# Clients know an overflow by these very words, each by its own: LiteLLM by the first clause of
# OpenAI's, and LangChain by the second in a stream and by the third outside one.
_ANTHROPIC_OVERFLOW = "The prompt is too long: {count} tokens > {longest} maximum"
_OPENAI_OVERFLOW = (
    "This model's maximum context length is {limit} tokens, "
    "and the input exceeds the context window: the prompt is too long."
)
_ANTHROPIC_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}
_TYPES = {
    HTTPStatus.TOO_MANY_REQUESTS: "RateLimitError",
    HTTPStatus.NOT_FOUND: "NotFoundError",
    HTTPStatus.INTERNAL_SERVER_ERROR: "InternalServerError",
    HTTPStatus.SERVICE_UNAVAILABLE: "ServiceUnavailableError",
}
