"""Renders a Jinja template that nobody has vetted, within limits on time and size."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace, missing
from jinja2.visitor import NodeTransformer

MAX_RENDER_S = 2.0  # of the rendering thread's own CPU time
MAX_RENDER_SIZE = 1 << 25  # characters in the result, and the length of any value on the way
_MAX_INTEGER_BITS = 4096
_OF_DICTS = frozenset(dir(dict))  # such an attribute outranks a key

_DEADLINES = "render deadlines"  # no template can spell a variable with a space


class Template:
    """Has the helpers and whitespace rules that checkpoints' chat templates are written for."""

    def __init__(self, source: str) -> None:
        """Raises jinja2.TemplateSyntaxError."""
        tree = _CheckInserter().visit(_SANDBOX.parse(source))
        self.variables = frozenset(node.name for node in tree.find_all(nodes.Name))
        tree.set_environment(_SANDBOX)
        self._template = _SANDBOX.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        """Raises whatever the template raises, and jinja2.TemplateError at a limit."""
        deadlines = time.monotonic() + MAX_RENDER_S, time.thread_time() + MAX_RENDER_S
        pieces, num_characters = [], 0
        for piece in self._template.generate({**variables, _DEADLINES: deadlines}):
            num_characters += len(piece)
            _check_size(num_characters)
            pieces.append(piece)
        return "".join(pieces)


def _check_size(size: int) -> None:
    if size > MAX_RENDER_SIZE:
        raise jinja2.TemplateError(f"it built a value longer than {MAX_RENDER_SIZE}")


def _check_time(context: Context) -> None:
    """The thread's own clock is a system call, and cannot run out before the wall's does."""
    wall_s, own_s = context.parent[_DEADLINES]
    if time.monotonic() > wall_s and time.thread_time() > own_s:
        raise jinja2.TemplateError(f"it ran for over {MAX_RENDER_S:g} s")


@jinja2.pass_context
def _guard_value(context: Context, value: Any) -> Any:
    _check_time(context)
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


@jinja2.pass_context
def _guard_loop(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time(context)
        yield item


class _CheckInserter(NodeTransformer):
    """Passes every loop, and every expression that can build a value, through a check."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_guard_loop")
            _end_once_idle(node)
        elif isinstance(node, nodes.CallBlock):  # its call has to stay a bare one
            assert isinstance(node.call, nodes.Filter)
            node.call = node.call.node
        elif isinstance(node, nodes.Add | nodes.Mod | nodes.Concat | nodes.Call | nodes.Filter):
            return _filtered(node, "_guard_value")
        return node


def _end_once_idle(loop: nodes.For) -> None:
    """Templates that do without `break` set a flag, and then skip each item that is left.

    Gemma 4's does so for each message, which would take quadratic time. A round that only reads
    such a flag changes nothing, so no later one would either.
    """
    if len(loop.body) != 1 or loop.else_ or loop.test or loop.recursive:
        return
    varying = {"loop", *(name.name for name in loop.find_all(nodes.Name) if name.ctx == "store")}
    match branch := loop.body[0]:
        case nodes.If(test=nodes.Getattr(node=nodes.Name(name=holder)), body=[]):
            idle = branch.body
        case nodes.If(
            test=nodes.Not(node=nodes.Getattr(node=nodes.Name(name=holder))), elif_=[], else_=[]
        ):
            idle = branch.else_
        case _:
            return
    if holder not in varying:
        idle.append(nodes.Break(lineno=loop.lineno))


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` marks the text to train on. Here it is only its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Judges beforehand the operations that make a huge value out of small ones."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            bits = bits * right if operator == "**" else bits + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise jinja2.TemplateError(f"it built a number of over {_MAX_INTEGER_BITS} bits")
        for items, count in (left, right), (right, left):
            if isinstance(items, str | list | tuple) and isinstance(count, int):
                _check_size(len(items) * count)
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Reading data needs no vetting, and is most of what a template does."""
        if type(obj) is dict and attribute in obj and attribute not in _OF_DICTS:
            return obj[attribute]
        if type(obj) is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, missing)
            if value is not missing:
                return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        pads = isinstance(obj, str) and attr in ("center", "ljust", "rjust", "zfill", "expandtabs")
        return not pads and super().is_safe_attribute(obj, attr, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_SANDBOX.filters.update(tojson=_to_json, _guard_value=_guard_value, _guard_loop=_guard_loop)
_HELPERS: dict[str, Callable[..., Any]] = {
    "raise_exception": _raise_exception,
    "strftime_now": lambda layout: datetime.now().strftime(layout),
}
_SANDBOX.globals.update(_HELPERS)
del _SANDBOX.filters["center"], _SANDBOX.globals["lipsum"]

RESERVED_NAMES = frozenset({*_SANDBOX.globals, _DEADLINES})
