"""Continuations: a request's prompt may go on from an earlier request's prompt and output."""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sapwood.engine.inputs import fields
from sapwood.engine.inputs.context import Context
from sapwood.protocol.errors import RequestError
from sapwood.protocol.settings import Settings
from sapwood.protocol.tenants import ANONYMOUS, tenant_of

MAX_SESSIONS = 1 << 16
MAX_STORED_BYTES = 1 << 29
_MIN_SHARE_BYTES = 1 << 24
_MAX_ID_CHARACTERS = 512
_TURN_BYTES = 1024  # its objects and names
_OUTPUT_TOKEN_BYTES = 40  # in a list


class Continuation(NamedTuple):
    """A request's `session_params`."""

    id: str
    rid: str | None
    offset: int
    replace: bool
    drop_previous_output: bool


@dataclass(eq=False, slots=True)
class Turn:
    """One choice in a session. Its `Choice` fills in the output."""

    continuation: Continuation
    rid: str
    context: Context
    max_new_tokens: int
    output_ids: list[int] = field(default_factory=list)
    is_finished: bool = False
    is_replaced: bool = False  # which ends it at its next token

    @property
    def num_bytes(self) -> int:
        positions = self.context.rope_positions
        num_bytes = self.context.token_ids.nbytes + (0 if positions is None else positions.nbytes)
        output_bytes = _OUTPUT_TOKEN_BYTES * (
            len(self.output_ids) if self.is_finished else self.max_new_tokens
        )
        return _TURN_BYTES + num_bytes + self.context.span_bytes + output_bytes


class NoSuchTurnError(LookupError):
    """The request was well formed, so it is not refused, but finishes as aborted."""


class Sessions:
    """One tenant's, for any thread. Beyond its limits it forgets what was used longest ago."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._sessions: OrderedDict[str, dict[str, Turn]] = OrderedDict()  # turns: oldest first
        self._charges: OrderedDict[Turn, int] = OrderedDict()  # in bytes
        self._num_bytes = 0

    def open(self, session_id: object = None) -> str:
        name = secrets.token_hex(16) if session_id is None else _id("session_id", session_id)
        with self._lock:
            if name in self._sessions:
                raise RequestError("session_id", "is open already: close it, or choose another")
            self._sessions[name] = {}
            if len(self._sessions) > MAX_SESSIONS:
                self._close(next(iter(self._sessions)))
        return name

    def close(self, session_id: object) -> None:
        """Its running requests go on. Closing a session that is not open does nothing."""
        name = _id("session_id", session_id)
        with self._lock:
            self._close(name)

    def history(self, continuation: Continuation) -> Context | None:
        """What precedes the request's own prompt, or None if it starts a new root."""
        with self._lock:
            turns = self._sessions.get(continuation.id)
            if turns is None:
                raise NoSuchTurnError("session_params.id: no such session is open")
            self._sessions.move_to_end(continuation.id)
            if continuation.rid is None:
                return None
            if (parent := turns.get(continuation.rid)) is None:
                raise NoSuchTurnError("session_params.rid: the session holds no such request")
            self._charges.move_to_end(parent)
            if parent.is_finished:
                self._charge(parent)  # for its output, rather than for the most that it could be
        if not (parent.is_finished or continuation.replace):
            raise NoSuchTurnError("session_params.rid: has not finished; wait, or set replace")
        context = parent.context
        if not continuation.drop_previous_output:
            context += Context(np.array(parent.output_ids.copy(), np.int32))
        offset = continuation.offset
        return context.cut(offset, "session_params.offset") if offset else context

    def add(self, turns: list[Turn]) -> None:
        """Records a submitted job's turns, and removes those that they replace."""
        with self._lock:
            for continuation in {turn.continuation for turn in turns if turn.continuation.replace}:
                self._replace(continuation)
            for turn in turns:
                if (session := self._sessions.get(turn.continuation.id)) is not None:
                    if namesake := session.get(turn.rid):
                        self._forget(namesake)
                    session[turn.rid] = turn
                    self._charge(turn)
            while self._num_bytes > self._max_bytes:
                self._forget(next(iter(self._charges)))

    def _replace(self, continuation: Continuation) -> None:
        ancestors = {continuation.rid}
        for turn in list(self._sessions.get(continuation.id, {}).values()):
            if continuation.rid is None or turn.continuation.rid in ancestors:
                ancestors.add(turn.rid)
                self._forget(turn)
            turn.is_replaced |= turn.rid in ancestors

    def _close(self, session_id: str) -> None:
        for turn in self._sessions.pop(session_id, {}).values():
            self._num_bytes -= self._charges.pop(turn)

    def _charge(self, turn: Turn) -> None:
        before = self._charges.get(turn, 0)
        self._charges[turn] = turn.num_bytes
        self._num_bytes += self._charges[turn] - before

    def _forget(self, turn: Turn) -> None:
        del self._sessions[turn.continuation.id][turn.rid]
        self._num_bytes -= self._charges.pop(turn)


def sessions_by_tenant(settings: Settings) -> dict[str, Sessions]:
    """Each has an equal share of the memory, so that none can push out another's."""
    max_bytes = max(MAX_STORED_BYTES // max(len(settings.api_key), 1), _MIN_SHARE_BYTES)
    keys = filter(None, (*settings.api_key, settings.admin_api_key))
    return {tenant: Sessions(max_bytes) for tenant in (ANONYMOUS, *map(tenant_of, keys))}


def check_continuation(given: object) -> Continuation | None:
    if given is None or (isinstance(given, Mapping) and not given):
        return None
    if not isinstance(given, Mapping) or given.keys() - set(Continuation._fields):
        problem = f"must be an object of {', '.join(Continuation._fields)}"
        raise RequestError("session_params", problem)
    rid = given.get("rid")
    return Continuation(
        _id("session_params.id", given.get("id")),
        None if rid is None else _id("session_params.rid", rid),
        fields.integer("session_params.offset", given.get("offset"), -(2**31), 2**31, 0),
        fields.flag("session_params.replace", given.get("replace")),
        fields.flag("session_params.drop_previous_output", given.get("drop_previous_output")),
    )


def _id(name: str, value: object) -> str:
    return fields.string(name, value, _MAX_ID_CHARACTERS)
