"""What `@function` makes."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from sapwood.global_config import global_config
from sapwood.lang.backend.resolve import resolve_backend
from sapwood.lang.batch import run_in_order, thread_count
from sapwood.lang.compiler import describe_graph, replay
from sapwood.lang.executor import Options
from sapwood.lang.expressions import Placeholder
from sapwood.lang.interpreter import ProgramState, run_body
from sapwood.lang.sampling import RUN_DEFAULTS, GenOptions
from sapwood.lang.state import BaseState, Body
from sapwood.lang.tracer import TracedState, constant_prefix, current_graph, trace_body, trace_call
from sapwood.lang.transcript import Transcript

MIN_CACHED_CHARACTERS = 64  # a prefix no longer than this is not worth a request

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Program:
    def __init__(
        self,
        func: Body,
        num_api_spec_tokens: int | None = None,
        bind_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self.num_api_spec_tokens = num_api_spec_tokens
        self.bind_arguments = {**(bind_arguments or {})}
        self._signature = inspect.signature(func)
        parameters = [*self._signature.parameters.values()]
        if not parameters or parameters[0].name != "s":
            raise TypeError("a program's first parameter must be named s")
        if num_api_spec_tokens is not None and num_api_spec_tokens < 1:
            raise ValueError(f"num_api_spec_tokens: must be at least 1, not {num_api_spec_tokens}")
        self.arg_names = [each.name for each in parameters[1:] if each.kind not in _VARIADIC]

    def run(
        self,
        *args: Any,
        stream: bool = False,
        backend: object = None,
        use_thread: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Returns the state.

        Keywords such as `temperature` are defaults for every gen, unless the body requires them.
        """
        unfilled = [name for name in self.arg_names if name not in self.bind_arguments][len(args) :]
        parameters = self._signature.parameters
        required = {
            name for name in unfilled if parameters[name].default is inspect.Parameter.empty
        }
        defaults = {name: kwargs.pop(name) for name in (RUN_DEFAULTS & kwargs.keys()) - required}
        body = self._body(args, kwargs)
        if (graph := current_graph.get()) is not None:
            keywords = {"backend": backend, "num_api_spec_tokens": self.num_api_spec_tokens}
            return trace_call(graph, body, keywords | defaults)
        if stream and self.num_api_spec_tokens:
            raise ValueError("stream: cannot be used with num_api_spec_tokens")
        options = self._options(backend, defaults)
        return run_body(body, replace(options, stream=stream, use_thread=use_thread))

    __call__ = run

    def run_batch(
        self,
        batch_kwargs: Iterable[Mapping[str, Any] | Sequence[Any]],
        *,
        backend: object = None,
        num_threads: int | str = "auto",
        progress_bar: bool = False,
        generator_style: bool = False,
        **defaults: Any,
    ) -> Any:
        """Finished states, in order. An item is a dict of keywords or a list of arguments."""
        if unknown := defaults.keys() - RUN_DEFAULTS:
            raise TypeError(f"run_batch takes no {min(unknown)}: put arguments in the items")
        items = [*batch_kwargs]
        if not items:
            return []
        if current_graph.get() is not None:
            calls = map(_arguments_of, items)
            return [
                self.run(*args, **kwargs, **defaults, backend=backend) for args, kwargs in calls
            ]

        for index, item in enumerate(items):
            try:
                self._body(*_arguments_of(item))
            except TypeError as error:
                raise TypeError(f"item {index} of the batch: {error}") from None
        options = self._options(backend, defaults)
        num_threads = thread_count(num_threads, len(items))
        if len(items) > 1 and global_config.enable_precache_with_tracing:
            with suppress(Exception):  # if the backend fails, each state will say how
                self.cache(options.backend)

        def run(item: Mapping[str, Any] | Sequence[Any]) -> ProgramState:
            return run_body(self._body(*_arguments_of(item)), options)

        states = run_in_order(run, items, num_threads, progress_bar)
        return states if generator_style else [*states]

    def bind(self, **kwargs: Any) -> Self:
        """A program with these arguments fixed."""
        if unknown := kwargs.keys() - self.arg_names:
            raise TypeError(f"cannot bind {min(unknown)}: the parameters are {self.arg_names}")
        return type(self)(self.func, self.num_api_spec_tokens, self.bind_arguments | kwargs)

    def cache(self, backend: object = None) -> None:
        """Computes the text that every run starts with, so that runs find it in the cache."""
        resolved = resolve_backend(backend)
        transcript = Transcript(resolved.get_chat_template())
        for entry in constant_prefix(self._body_to_trace({})):
            transcript.add(entry)
        if len(transcript.text) > MIN_CACHED_CHARACTERS:
            resolved.prefill(transcript)

    pin = cache

    def unpin(self, backend: object = None) -> None:
        """Does nothing: the cache drops what has gone unused for longest."""

    def trace(self, *, backend: object = None, **kwargs: Any) -> TracedState:
        """Runs the body with no model. Arguments that are not given are placeholders."""
        return trace_body(self._body_to_trace(kwargs))

    def compile(self, *, backend: object = None) -> "CompiledProgram":
        return CompiledProgram(self, backend)

    def _options(self, backend: object, defaults: Mapping[str, Any]) -> Options:
        return Options(
            resolve_backend(backend).with_adapter(defaults.get("lora_path")),
            GenOptions().updated(defaults),
            num_api_spec_tokens=self.num_api_spec_tokens,
        )

    def _body(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[BaseState], Any]:
        """Raises TypeError if the arguments do not fit. Positional ones skip bound parameters."""
        if self.bind_arguments and args:
            free = [name for name in self.arg_names if name not in self.bind_arguments]
            names = free if len(args) <= len(free) else self.arg_names
            if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
                raise TypeError("too many positional arguments")
            args, kwargs = (), {**dict(zip(names, args, strict=False)), **kwargs}
        keywords = {**kwargs, **self.bind_arguments}
        self._signature.bind(None, *args, **keywords)
        return lambda state: self.func(state, *args, **keywords)

    def _body_to_trace(self, kwargs: Mapping[str, Any]) -> Callable[[BaseState], Any]:
        return self._body((), {**{name: Placeholder(name) for name in self.arg_names}, **kwargs})


class CompiledProgram:
    """A program that was traced once. Running it replays the graph, and not the Python."""

    def __init__(self, program: Program, backend: object) -> None:
        self._program = program
        self._backend = backend
        self._trace = program.trace()

    def run(self, *, backend: object = None, **kwargs: Any) -> Any:
        backend = backend or self._backend
        return self._replaying(backend).run(backend=backend, **kwargs)

    def run_batch(
        self, batch_kwargs: Iterable[Any], *, backend: object = None, **kwargs: Any
    ) -> Any:
        backend = backend or self._backend
        return self._replaying(backend).run_batch(batch_kwargs, backend=backend, **kwargs)

    def print_graph(self) -> None:
        print(describe_graph(self._trace))

    def _replaying(self, backend: object) -> Program:
        original = self._program

        def start(keywords: dict[str, Any]) -> Any:
            empty = Program(lambda s: None, keywords.pop("num_api_spec_tokens"))
            return empty.run(backend=keywords.pop("backend") or backend, **keywords)

        @functools.wraps(original.func)  # which gives it the same signature
        def body(s: BaseState, *args: Any, **kwargs: Any) -> Any:
            bound = original._signature.bind(s, *args, **kwargs)
            bound.apply_defaults()
            return replay(self._trace, s, bound.arguments, start)

        return Program(body, original.num_api_spec_tokens, original.bind_arguments)


def _arguments_of(item: object) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(item, Mapping):
        return (), item
    if isinstance(item, list | tuple):
        return item, {}
    raise TypeError(f"must be a dict, a list or a tuple, not a {type(item).__name__}")
