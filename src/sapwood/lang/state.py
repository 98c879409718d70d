"""What a program's `s` offers, whether the program is run or traced."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

from sapwood.lang.expressions import Expr, RoleBegin, RoleEnd, ScopeBegin, ScopeEnd, steps_of

Body = Callable[..., Any]
JOIN_MODES = ("gather_variable", "concate_and_append")


class BaseState(ABC):
    @abstractmethod
    def get_var(self, name: str) -> Any: ...

    @abstractmethod
    def set_var(self, name: str, value: Any) -> None: ...

    @abstractmethod
    def _append(self, step: Expr) -> None: ...

    @abstractmethod
    def _fork(self, size: int) -> list[Self]: ...

    @abstractmethod
    def _join(self, forks: Sequence[Self], mode: str) -> None: ...

    def __iadd__(self, expr: Expr | str) -> Self:
        for step in steps_of(expr):
            self._append(step)
        return self

    def __getitem__(self, name: str) -> Any:
        return self.get_var(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self.set_var(name, value)

    def system(self, expr: Expr | str | None = None) -> Any:
        """Appends `expr` as a turn. Without it, gives a context manager that encloses one."""
        return self._turn("system", expr)

    def user(self, expr: Expr | str | None = None) -> Any:
        return self._turn("user", expr)

    def assistant(self, expr: Expr | str | None = None) -> Any:
        return self._turn("assistant", expr)

    def var_scope(self, name: str) -> Any:
        """A context manager that keeps, under `name`, the text added inside it."""
        return self._between(ScopeBegin(name), ScopeEnd(name))

    def fork(
        self, size: int = 1, position_ids_offset: object = None, *, number: int | None = None
    ) -> "StateGroup[Self]":
        """Copies of this state, which run side by side. `position_ids_offset` has no effect."""
        size = size if number is None else number
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"size: must be an integer of at least 1, not {size!r}")
        return StateGroup(self._fork(size), self)

    @contextmanager
    def copy(self, position_ids_offset: object = None) -> Iterator[Self]:
        """One fork, which is joined on leaving."""
        group = self.fork()
        yield group[0]
        group.join()

    def _turn(self, role: str, expr: Expr | str | None) -> Any:
        if expr is None:
            return self._between(RoleBegin(role), RoleEnd(role))
        turn = RoleBegin(role) + expr + RoleEnd(role)
        self.__iadd__(turn)
        return turn

    @contextmanager
    def _between(self, begin: Expr, end: Expr) -> Iterator[None]:
        self._append(begin)
        yield
        self._append(end)


S = TypeVar("S", bound=BaseState)


class StateGroup(Generic[S]):
    """The result of a fork."""

    def __init__(self, states: list[S], parent: S) -> None:
        self.states = states
        self._parent = parent

    def join(self, mode: str = "gather_variable") -> None:
        """Gives the parent lists of the forks' variables, or with the other mode their text."""
        if mode not in JOIN_MODES:
            raise ValueError(f"mode: must be one of {', '.join(JOIN_MODES)}, not {mode!r}")
        self._parent._join(self.states, mode)

    def __iadd__(
        self, added: Expr | str | Sequence[Expr | str] | Callable[[int], Expr | str]
    ) -> Self:
        """Takes one expression for all, a list of one for each, or a function of the index."""
        exprs: list[Any]
        if callable(added):
            exprs = [*map(added, range(len(self)))]
        else:
            exprs = [*added] if isinstance(added, list | tuple) else [added] * len(self)
        if len(exprs) != len(self):
            raise ValueError(f"cannot append {len(exprs)} expressions to {len(self)} forks")
        for state, expr in zip(self.states, exprs, strict=True):
            state += expr
        return self

    def __len__(self) -> int:
        return len(self.states)

    def __iter__(self) -> Iterator[S]:
        return iter(self.states)

    def __getitem__(self, index: int) -> S:
        return self.states[index]

    def __setitem__(self, index: int, state: S) -> None:
        """Only so that `forks[i] += ...` works."""
        if state is not self.states[index]:
            raise TypeError("a fork cannot be replaced")
