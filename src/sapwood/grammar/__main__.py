"""`python -m sapwood.grammar FD`: vets grammars for the engine at the other end of that socket.

llguidance bounds its work, but not its time, memory or stack, and a thread cannot be killed. So a
new grammar is first tried in a child of this process, forked with the tokenizer already loaded.
The worker only ever compiles what has survived that.
"""

import gc
import os
import random
import resource
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

import psutil
from llguidance import LLMatcher
from msgspec.structs import replace

from sapwood.grammar.constraint import COMPILE_BUDGET_S, COMPILE_MEMORY_BYTES, Constraint, Verdict
from sapwood.grammar.matchers import (
    TOO_MUCH_FORCED,
    TOO_SLOW,
    load_tokenizer,
    new_matcher,
    problem_of,
)
from sapwood.grammar.spelling import exact_tokenizer
from sapwood.grammar.translate import Translator
from sapwood.protocol.channel import Channel
from sapwood.protocol.messages import Vocabulary

_STACK_BYTES = 1 << 21  # no more than any thread that compiles or matches in the worker has
_MAX_CALL_DEPTH = 4000  # for rules that refer to each other in a long chain
_TRIAL_TOKENS = 64
_TRIAL_BUDGET_S = 1.0
_MAX_FORCED_TOKENS = 1 << 14


class _Vetter:
    def __init__(self, vocabulary: Vocabulary, whitespace_pattern: str | None) -> None:
        tokenizer_json, special_ids = exact_tokenizer(vocabulary.tokenizer_json)
        self.vocabulary = replace(vocabulary, tokenizer_json=tokenizer_json)
        self._tokenizer = load_tokenizer(self.vocabulary)
        self._translator = Translator(self._tokenizer, special_ids, whitespace_pattern)

    def answer(self, channel: Channel) -> None:
        with suppress(EOFError, OSError):  # the engine has gone
            channel.send(self._verdict(channel.receive(Constraint)))

    def _verdict(self, constraint: Constraint) -> Verdict:
        try:
            grammar = self._translator.grammar(constraint)
        except RecursionError:
            return Verdict(problem="is nested too deeply")
        except ValueError as error:
            return Verdict(problem=str(error)[:300])
        problem = _try_out(new_matcher(self._tokenizer, grammar))
        return Verdict(problem=problem) if problem else Verdict(grammar)


def _try_out(matcher: LLMatcher) -> str | None:
    """Some faults show only in use, so this writes a little at random."""
    num_forced = 0
    while forced := matcher.compute_ff_tokens():
        if (num_forced := num_forced + len(forced)) > _MAX_FORCED_TOKENS:
            return TOO_MUCH_FORCED
        matcher.consume_tokens(forced)
    if not matcher.is_stopped():
        matcher.compute_bitmask()
    if problem := problem_of(matcher):
        return problem
    rng, deadline_s = random.Random(0), time.process_time() + _TRIAL_BUDGET_S
    for _ in range(_TRIAL_TOKENS):
        if matcher.is_stopped():  # a dead end here may be one that no model would find
            break
        biases = matcher.compute_logit_bias()  # 200 for each token that is allowed
        after = biases.find(200, rng.randrange(len(biases)))
        matcher.consume_token(after if after >= 0 else max(0, biases.rfind(200)))
        if time.process_time() > deadline_s:
            return TOO_SLOW
    return None


def _limit_this_process() -> None:
    os.nice(5)
    gc.disable()  # it would take half the time of a large grammar, in a process about to end
    signal.setitimer(signal.ITIMER_PROF, COMPILE_BUDGET_S)  # its signal kills
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError):  # already lower
        limit = psutil.Process().memory_info().vms + COMPILE_MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash is a verdict, and no news for the log
    threading.stack_size(_STACK_BYTES)
    sys.setrecursionlimit(_MAX_CALL_DEPTH)


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    channel = Channel(control)
    try:
        vetter = _Vetter(*channel.receive(tuple[Vocabulary, str | None]))
    except ValueError as error:
        return channel.send(str(error)[:300])
    channel.send(vetter.vocabulary)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # children are reaped as they end
    # Each grammar comes on a socket of its own, which closes if its child is killed.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        control.sendall(b".")
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _limit_this_process()
                    thread = threading.Thread(target=vetter.answer, args=[Channel(connection)])
                    thread.start()
                    thread.join()
                finally:
                    os._exit(0)
    return None


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main()
