"""What a route says of itself, for /openapi.json and for the key check.

    @router.post("/plant")
    @described("Plants a tree.", body={"kind!": ("oak", "ash"), "tags": [str]}, reply={"id!": int})
    async def plant(request: Request) -> Response: ...

A shape is written as the value that it stands for:

    str, int, float, bool, None   that JSON type; `dict` is any object, `object` any value
    bytes                         an uploaded file
    "oak"                         that very string
    (a, b)                        either shape
    [a]                           a list of that shape
    {"x!": a, "y": b}             an object. x is always there; y may be absent or null.
    noted(a, "Why.", minimum=0)   with a sentence, and any keywords of JSON Schema
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

Shape = Any
Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

JSON = "application/json"
_TYPES: dict[Any, dict[str, Any]] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    None: {"type": "null"},
    dict: {"type": "object"},
    list: {"type": "array"},
    bytes: {"type": "string", "format": "binary"},
    object: {},
}


@dataclass(frozen=True)
class Description:
    summary: str
    body: Shape = None
    body_type: str = JSON
    may_be_empty: bool = False  # the body
    example: Mapping[str, Any] | None = None  # a body that works
    query: Mapping[str, Shape] = field(default_factory=dict)
    reply: Shape = None  # None: an empty reply
    reply_type: str = JSON
    events: Shape = None  # the data of each server-sent event, if the route can stream
    management: bool = False  # needs --admin-api-key, where there is one
    self_service: bool = False  # but any key may call it, and then reaches only its own tenant
    keyless: bool = False  # for probes and scrapers
    inert: bool = False  # it does no work and holds nobody's data, so any web page may call it


@dataclass(frozen=True)
class _Noted:
    shape: Shape
    keywords: dict[str, Any]


def described(summary: str, **parts: Any) -> Callable[[Endpoint], Endpoint]:
    """Takes the fields of `Description`."""

    def mark(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["description"] = Description(summary, **parts)
        return endpoint

    return mark


def description_of(endpoint: Callable[..., Any]) -> Description | None:
    return vars(endpoint).get("description")


def noted(shape: Shape, sentence: str = "", **keywords: Any) -> Shape:
    return _Noted(shape, keywords | ({"description": sentence} if sentence else {}))


def json_schema(shape: Shape) -> dict[str, Any]:
    match shape:
        case _Noted():
            return json_schema(shape.shape) | shape.keywords
        case str():
            return json_schema((shape,))
        case tuple() if all(isinstance(each, str) for each in shape):
            return {"type": "string", "enum": list(shape)}
        case tuple():
            return {"anyOf": [json_schema(each) for each in shape]}
        case [item]:
            return {"type": "array", "items": json_schema(item)}
        case dict():
            properties = {
                name.removesuffix("!"): json_schema(each if name.endswith("!") else _or_null(each))
                for name, each in shape.items()
            }
            required = [name[:-1] for name in shape if name.endswith("!")]
            schema = {"type": "object", "properties": properties}
            return schema | ({"required": required} if required else {})
    return dict(_TYPES[shape])


def _or_null(shape: Shape) -> Shape:
    if isinstance(shape, _Noted):
        return _Noted(_or_null(shape.shape), shape.keywords)
    if shape is object or shape is None:
        return shape
    if isinstance(shape, tuple) and not all(isinstance(each, str) for each in shape):
        return shape if None in shape else (*shape, None)
    return (shape, None)
