"""Runs a program's body, and lets it and its caller read the state."""

import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from sapwood.global_config import global_config
from sapwood.lang.chat_template import Message
from sapwood.lang.executor import Options, ProgramExecutor
from sapwood.lang.expressions import Expr
from sapwood.lang.state import BaseState, StateGroup
from sapwood.lang.variables import Variable, missing

ProgramStateGroup = StateGroup


@dataclass(frozen=True, slots=True)
class _News:
    """A value so far. With `is_last`, the whole of it."""

    value: Any
    meta_info: dict[str, Any] | None
    is_last: bool


class ProgramState(BaseState):
    """A prompt that grows, and its variables. Appending returns at once, and reading waits."""

    def __init__(
        self, executor: ProgramExecutor, body_thread: threading.Thread | None = None
    ) -> None:
        """With `body_thread`, this is the caller's view of a body that may yet append more."""
        self._executor = executor
        self._body_thread = body_thread

    @property
    def ret_value(self) -> Any:
        """What the body returned."""
        if self._body_thread:
            self._body_thread.join()
        return self._executor.ret_value

    def get_var(self, name: str) -> Any:
        """Raises KeyError if it is never produced, with the cause if something failed."""
        return self._checked(name, self._settled(name)).value

    def set_var(self, name: str, value: Any) -> None:
        self._executor.variables[name] = Variable(value, is_final=True)
        self._executor.queue.notify()

    def get_meta_info(self, name: str) -> dict[str, Any] | None:
        variable = self._settled(name)
        return variable.meta_info if variable and variable.is_produced else None

    def __contains__(self, name: str) -> bool:
        variable = self._settled(name)
        return variable is not None and variable.is_produced

    def sync(self) -> None:
        """Waits for all that was appended. After the body's end, its forks are included."""
        if self._body_thread:
            self._body_thread.join()
        self._executor.sync()

    def text(self) -> str:
        self.sync()
        return self._executor.transcript.text

    def messages(self) -> list[Message]:
        self.sync()
        return self._executor.transcript.messages()

    def error(self) -> BaseException | None:
        """Why the state stopped early, if it did."""
        self.sync()
        return self._executor.queue.error

    def text_iter(self, var_name: str | None = None) -> Iterator[Any]:
        """Pieces of the whole text, or of one variable. Without streaming, there is one piece."""
        reader = _StreamCursor(self, var_name)
        while not reader.is_done:
            yield from reader.pieces(self._executor.queue.wait_for(reader.poll), False)
        if var_name is None:
            self.sync()

    async def text_async_iter(
        self, var_name: str | None = None, return_meta_data: bool = False
    ) -> AsyncIterator[Any]:
        """As `text_iter`. With a variable and the flag, each piece comes with its meta_info."""
        reader = _StreamCursor(self, var_name)
        while not reader.is_done:
            news = await self._executor.queue.async_wait_for(reader.poll)
            for piece in reader.pieces(news, return_meta_data and var_name is not None):
                yield piece

    def __repr__(self) -> str:
        return f"ProgramState({self.text()})"

    def _append(self, step: Expr) -> None:
        self._executor.submit(step)

    def _fork(self, size: int) -> list[Self]:
        self.sync()
        return [type(self)(executor) for executor in self._executor.fork(size)]

    def _join(self, forks: Sequence[Self], mode: str) -> None:
        join = self._executor.gather if mode == "gather_variable" else self._executor.concatenate
        join([fork._executor for fork in forks])

    @property
    def _may_grow(self) -> bool:
        return self._body_thread is not None and not self._executor.is_finished

    @property
    def _is_at_rest(self) -> bool:
        return not self._may_grow and self._executor.queue.is_idle

    def _settled(self, name: str) -> Variable | None:
        variables = self._executor.variables
        if (variable := variables.get(name)) and not variable.is_final:
            self._executor.release()

        def poll() -> tuple[Variable | None] | None:
            may_grow = self._may_grow  # read first, or the body could add the name and then end
            variable = variables.get(name)
            if variable is None:
                return None if may_grow else (None,)
            return (variable,) if variable.is_final or self._is_at_rest else None

        return self._executor.queue.wait_for(poll)[0]

    def _checked(self, name: str, variable: Variable | None) -> Variable:
        if variable is None or not variable.is_produced:
            raise missing(name, (variable and variable.error) or self._executor.queue.error)
        return variable


class _StreamCursor:
    """Follows the text, or one variable, and remembers how much of it was given out."""

    def __init__(self, state: ProgramState, name: str | None) -> None:
        self.is_done = False
        self._state, self._name = state, name
        self._executor = state._executor
        self._variable: Variable | None = None
        self._num_given = 0
        self._executor.release()

    def poll(self) -> _News | None:
        # Whether it has ended is read before its value, so that the last piece is never lost.
        is_last = self._state._is_at_rest
        if self._name is None:
            value, meta_info = self._executor.transcript.text, None
        else:
            variable = self._variable = self._variable or self._executor.variables.get(self._name)
            if is_last := is_last or bool(variable and variable.is_final):
                self._state._checked(self._name, variable)
            value, meta_info = (variable.value, variable.meta_info) if variable else ("", None)
        has_grown = self._executor.options.stream and not is_last and len(value) > self._num_given
        return _News(value, meta_info, is_last) if is_last or has_grown else None

    def pieces(self, news: _News, with_meta_info: bool) -> Iterator[Any]:
        self.is_done = news.is_last
        piece = news.value
        if isinstance(piece, str) and self._executor.options.stream:
            piece, self._num_given = piece[self._num_given :], len(piece)
            if not piece and not with_meta_info:
                return
        yield (piece, news.meta_info) if with_meta_info else piece


def run_body(body: Callable[[ProgramState], Any], options: Options) -> ProgramState:
    """Returns when the body does, or at once when streaming. Its steps may still be running."""
    executor = ProgramExecutor(options)
    if not options.stream:
        _run(body, executor)
        return ProgramState(executor)

    def run_aside() -> None:
        try:
            _run(body, executor)
        except Exception:
            return  # `error()` has it

    thread = threading.Thread(target=run_aside, name="sapwood-program", daemon=True)
    thread.start()
    return ProgramState(executor, thread)


def _run(body: Callable[[ProgramState], Any], executor: ProgramExecutor) -> None:
    try:
        executor.ret_value = body(ProgramState(executor))
    except BaseException as error:
        executor.queue.fail(error, warns=executor.options.stream)  # or else the caller gets it
        executor.cancel(error)
        executor.finish()
        if isinstance(error, Exception):  # Ctrl-C should not wait for a request
            executor.sync()
        raise
    executor.finish()
    if global_config.verbosity >= 2:
        print(ProgramState(executor).text())
