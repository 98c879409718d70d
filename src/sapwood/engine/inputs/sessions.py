"""Continuations: a request's prompt may go on from an earlier request's prompt and output."""

import secrets
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, structs

from sapwood.engine.inputs.context import Context, span_bytes
from sapwood.protocol.errors import RequestError

MAX_SESSIONS = 1 << 16
MAX_STORED_BYTES = 1 << 29
_MIN_SHARE_BYTES = 1 << 24
_TURN_BYTES = 1024  # its objects and names
_OUTPUT_TOKEN_BYTES = 40  # in a list


SessionId = Annotated[str, Meta(max_length=512)]


class SessionParams(Struct, frozen=True, forbid_unknown_fields=True):
    """Continues an earlier request of a session."""

    id: SessionId | None = None
    rid: SessionId | None = None
    offset: Annotated[int, Meta(ge=-(2**31), le=2**31)] | None = None
    replace: bool | None = None
    drop_previous_output: bool | None = None

    def __post_init__(self) -> None:
        if self.id is None and any(each is not None for each in structs.astuple(self)):
            raise RequestError("session_params.id", "is required")


@dataclass(eq=False, slots=True)
class SessionTurn:
    """One choice in a session. Its `Choice` fills in the output."""

    continuation: SessionParams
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
        return _TURN_BYTES + num_bytes + span_bytes(self.context.spans) + output_bytes


class NoSuchTurnError(LookupError):
    """The request was well formed, so it is not refused, but finishes as aborted."""


class Sessions:
    """One tenant's, for any thread. Beyond its limits it forgets what was used longest ago."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        # A session's turns are in the order that they came.
        self._sessions: OrderedDict[str | None, dict[str, SessionTurn]] = OrderedDict()
        self._charges: OrderedDict[SessionTurn, int] = OrderedDict()  # in bytes
        self._num_bytes = 0

    def open(self, session_id: str | None = None) -> str:
        name = secrets.token_hex(16) if session_id is None else session_id
        with self._lock:
            if name in self._sessions:
                raise RequestError("session_id", "is open already: close it, or choose another")
            self._sessions[name] = {}
            if len(self._sessions) > MAX_SESSIONS:
                self._close(next(iter(self._sessions)))
        return name

    def close(self, session_id: str) -> None:
        """Its running requests go on. Closing a session that is not open does nothing."""
        with self._lock:
            self._close(session_id)

    def history(self, continuation: SessionParams) -> Context | None:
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

    def add(self, turns: list[SessionTurn]) -> None:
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

    def _replace(self, continuation: SessionParams) -> None:
        ancestors = {continuation.rid}
        for turn in list(self._sessions.get(continuation.id, {}).values()):
            if continuation.rid is None or turn.continuation.rid in ancestors:
                ancestors.add(turn.rid)
                self._forget(turn)
            turn.is_replaced |= turn.rid in ancestors

    def _close(self, session_id: str | None) -> None:
        for turn in self._sessions.pop(session_id, {}).values():
            self._num_bytes -= self._charges.pop(turn)

    def _charge(self, turn: SessionTurn) -> None:
        before = self._charges.get(turn, 0)
        self._charges[turn] = turn.num_bytes
        self._num_bytes += self._charges[turn] - before

    def _forget(self, turn: SessionTurn) -> None:
        del self._sessions[turn.continuation.id][turn.rid]
        self._num_bytes -= self._charges.pop(turn)


class SessionsByTenant(dict[str, Sessions]):
    """Each has an equal share of the memory, so that none can push out another's."""

    def __init__(self, num_tenants: int) -> None:
        self._max_bytes = max(MAX_STORED_BYTES // max(num_tenants, 1), _MIN_SHARE_BYTES)

    def __missing__(self, tenant: str) -> Sessions:
        return self.setdefault(tenant, Sessions(self._max_bytes))
