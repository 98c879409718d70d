"""Has each new constraint vetted in another process, and remembers those that pass."""

import socket
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import Future

from sapwood.engine.environment import child_environment
from sapwood.grammar.constraint import COMPILE_BUDGET_S, COMPILE_MEMORY_BYTES, Constraint, Verdict
from sapwood.protocol.channel import Channel
from sapwood.protocol.errors import RequestError, StartupError, WorkerError
from sapwood.protocol.messages import Vocabulary
from sapwood.text.tokenizer import Tokenizer

MAX_CACHED = 1024
MAX_CACHED_CHARACTERS = 1 << 25
MAX_AT_ONCE = 8


class Grammars:
    """Any thread may use it. The vetting process starts with the first constraint."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_ids: frozenset[int],
        whitespace_pattern: str | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._whitespace_pattern = whitespace_pattern and _checked(whitespace_pattern)
        self.vocabulary: Vocabulary | None = None  # for the worker, once a constraint has passed
        self._cache: OrderedDict[Constraint, Future[str]] = OrderedDict()  # oldest use first
        self._num_characters = 0
        self._cache_lock = threading.Lock()
        self._turns = threading.Semaphore(MAX_AT_ONCE)
        self._vetter: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._vetter_lock = threading.Lock()

    def compile(self, constraint: Constraint) -> str:
        """Blocks. Requests that bring the same new constraint together share one trial."""
        ours: Future[str] = Future()
        with self._cache_lock:
            future = self._cache.setdefault(constraint, ours)
            self._cache.move_to_end(constraint)
            if future is ours:
                self._num_characters += constraint.num_characters
            while len(self._cache) > MAX_CACHED or self._num_characters > MAX_CACHED_CHARACTERS:
                self._forget(next(iter(self._cache)))
        if future is ours:
            try:
                ours.set_result(self._vet(constraint))
            except BaseException as error:
                ours.set_exception(error)
                with self._cache_lock:
                    self._forget(constraint)
        return future.result()

    def close(self) -> None:
        if vetter := self._vetter:
            self._vetter = None
            process, control = vetter
            control.close()
            process.kill()
            process.wait()

    def _forget(self, constraint: Constraint) -> None:
        if self._cache.pop(constraint, None):
            self._num_characters -= constraint.num_characters

    def _vet(self, constraint: Constraint) -> str:
        with self._turns, self._connect(constraint.kind) as connection:
            channel = Channel(connection)
            try:
                channel.send(constraint)
                verdict: Verdict = channel.receive(Verdict)
            except (EOFError, OSError):
                budget = f"{COMPILE_BUDGET_S:g} s and {COMPILE_MEMORY_BYTES >> 20} MiB"
                problem = f"is too complex or too deeply nested to compile within {budget}"
                verdict = Verdict(problem=f"{problem}: simplify it")
        if verdict.problem:
            raise RequestError(constraint.kind, verdict.problem)
        return verdict.grammar

    def _connect(self, field: str) -> socket.socket:
        """To a new child of the vetting process."""
        with self._vetter_lock:
            try:
                if self._vetter is None or self._vetter[0].poll() is not None:
                    self.close()
                    self._vetter = self._start(field)
                ours, theirs = socket.socketpair()
                with theirs:
                    socket.send_fds(self._vetter[1], [b"."], [theirs.fileno()])
                    self._vetter[1].recv(1)  # macOS may drop one that is closed on its way
            except (EOFError, OSError) as error:
                raise WorkerError(f"cannot compile grammars just now ({error})") from error
        ours.settimeout(None)
        return ours

    def _start(self, field: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sapwood.grammar", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=child_environment()
                | {"OMP_NUM_THREADS": "1"},  # it forks, so it has no threads
                start_new_session=True,
            )
        ours.settimeout(None)
        channel = Channel(ours)
        # An EOS that is also ordinary text stays text for llguidance, and the worker masks it.
        eos_ids = sorted(self._eos_ids & self._tokenizer.special_ids or self._eos_ids)
        try:
            vocabulary = Vocabulary(self._tokenizer.to_json(), self._vocab_size, eos_ids)
            channel.send((vocabulary, self._whitespace_pattern))
            if isinstance(reply := channel.receive(Vocabulary | str), str):
                raise RequestError(field, f"cannot be used with this tokenizer ({reply})")
            self.vocabulary = reply
        except BaseException:
            channel.connection.close()
            process.wait()
            raise
        return process, channel.connection


def _checked(whitespace_pattern: str) -> str:
    from sapwood.grammar.patterns import gap_pattern  # few starts need llguidance

    try:
        return gap_pattern(whitespace_pattern)
    except ValueError as error:
        raise StartupError(f"--constrained-json-whitespace-pattern: {error}") from None
