"""Gives a state's expressions their meaning.

The program's body calls the public methods. The private `_run...` ones are steps of the queue.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from sapwood.lang.backend.base_backend import BaseBackend, Completion
from sapwood.lang.expressions import (
    Expr,
    Gen,
    MediaExpr,
    Picture,
    RoleBegin,
    RoleEnd,
    ScopeBegin,
    ScopeEnd,
    Select,
    Text,
)
from sapwood.lang.media import read_picture
from sapwood.lang.sampling import GenOptions
from sapwood.lang.serial_executor import SerialExecutor
from sapwood.lang.speculation import Lookahead, speculate_turn
from sapwood.lang.transcript import Entry, Transcript
from sapwood.lang.variables import Variable
from sapwood.text.reasoning import split_reasoning


@dataclass(frozen=True, slots=True)
class Options:
    """What all the states of one run share."""

    backend: BaseBackend
    defaults: GenOptions
    stream: bool = False
    use_thread: bool = True
    num_api_spec_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class _OutputStep:
    """A gen or a select, and the variables that it fills."""

    expr: Gen | Select
    answer: Variable
    reasoning: Variable | None


class ProgramExecutor:
    def __init__(self, options: Options, parent: "ProgramExecutor | None" = None) -> None:
        """A parent must be idle."""
        self.options = options
        self.queue: SerialExecutor = SerialExecutor(
            options.use_thread, parent.queue.error if parent else None
        )
        self.transcript: Transcript = (
            parent.transcript.copy() if parent else Transcript(options.backend.get_chat_template())
        )
        self.variables: dict[str, Variable] = {**parent.variables} if parent else {}
        self.ret_value: Any = None
        self.is_finished = False  # whether the body has returned
        self._num_inherited = len(self.transcript.entries)
        self._forks: list[ProgramExecutor] = []
        self._scope_starts: list[int] = []
        self._role: str | None = parent._role if parent else None  # once the queue has run

        num_tokens = options.num_api_spec_tokens if options.backend.speculates else None
        is_chat = options.backend.is_chat_model
        self._lookahead = Lookahead(num_tokens) if num_tokens and not is_chat else None
        self._turn_tokens = num_tokens if is_chat else None
        self._held: list[Text | _OutputStep] = []  # a turn that will be one speculative call

    def submit(self, expr: Expr) -> None:
        """Raises for a mistake in the program. A backend's failure goes to the queue."""
        step = self._declared(expr) if isinstance(expr, Gen | Select) else expr
        if self._turn_tokens and self._role == "assistant" and isinstance(expr, Text | Gen):
            assert isinstance(step, Text | _OutputStep)
            self._held.append(step)
            return
        self.release()
        match step:
            case _OutputStep():
                self.queue.submit(partial(self._run_output, step), is_quick=False)
            case RoleBegin() | RoleEnd():
                self._role = _role_after(self._role, step)
                self._append(step)
            case Text() | MediaExpr():
                self._append(step)
            case Picture():
                self._append(read_picture(step))
            case ScopeBegin():
                self.queue.submit(self._run_scope_begin, is_quick=True)
            case ScopeEnd():
                variable = self.variables[step.name] = Variable()
                self.queue.submit(partial(self._run_scope_end, variable), is_quick=True)
            case _:
                raise TypeError(f"{expr!r} belongs to a trace, and cannot be run")

    def release(self) -> None:
        """Queues what was held back for speculation. The body must, before it waits."""
        held, self._held = self._held, []
        if held:
            self.queue.submit(partial(self._run_turn, held), is_quick=False)

    def fork(self, size: int) -> list[Self]:
        self.release()
        if size > 1:
            self.queue.submit(self._run_prefill, is_quick=False)
        self.queue.join()
        forks = [type(self)(self.options, self) for _ in range(size)]
        self._forks += forks
        return forks

    def gather(self, forks: Sequence["ProgramExecutor"]) -> None:
        """Each variable that only forks have becomes a list of their values."""
        gathered: dict[str, Variable] = {}
        for fork in forks:
            fork.sync()
            for name, variable in fork.variables.items():
                if name not in self.variables:
                    listed = gathered.setdefault(name, Variable([], is_final=True))
                    listed.value.append(variable.value)
                    if not variable.is_produced:
                        listed.error = listed.error or variable.error or fork.queue.error
        self.variables.update(gathered)
        self.queue.notify()

    def concatenate(self, forks: Sequence["ProgramExecutor"]) -> None:
        for fork in forks:
            fork.sync()
            if fork.queue.error:
                self.queue.join()  # what was queued before the join still counts
                self.queue.fail(fork.queue.error, warns=False)
            for entry in fork.transcript.entries[fork._num_inherited :]:
                self.submit(entry)

    def sync(self) -> None:
        """Waits for the queue. Once the body has returned, waits for every fork too."""
        self.release()
        self.queue.join()
        if self.is_finished:
            for fork in self._forks:
                fork.sync()
            self._forks = []

    def cancel(self, error: BaseException) -> None:
        self.queue.fail(error, warns=False)
        for fork in self._forks:
            fork.cancel(error)

    def finish(self) -> None:
        self.release()
        for fork in self._forks:
            fork.finish()
        self.is_finished = True
        self.queue.notify()

    def _declared(self, expr: Gen | Select) -> _OutputStep:
        splits = expr.reasoning_parser and not self.options.stream
        output = _OutputStep(expr, Variable(), Variable() if splits else None)
        if expr.name is not None:
            self.variables[expr.name] = output.answer
        if output.reasoning:
            self.variables[f"{expr.name}_reasoning_content"] = output.reasoning
        return output

    def _append(self, entry: Entry) -> None:
        self.queue.submit(partial(self._run_entry, entry), is_quick=True)

    def _run_entry(self, entry: Entry) -> None:
        if self._lookahead:
            self._lookahead.skip(entry.value if isinstance(entry, Text) else None)
        self.transcript.add(entry)

    def _run_scope_begin(self) -> None:
        self._scope_starts.append(len(self.transcript.text))

    def _run_scope_end(self, variable: Variable) -> None:
        variable.finish(self.transcript.text[self._scope_starts.pop() :])

    def _run_prefill(self) -> None:
        if self.transcript.text:
            self.options.backend.prefill(self.transcript)

    def _run_output(self, output: _OutputStep) -> None:
        backend, expr = self.options.backend, output.expr
        if isinstance(expr, Select):
            chosen = backend.select(
                self.transcript, expr.choices, expr.temperature, expr.choices_method
            )
            if self._lookahead:
                self._lookahead.skip(chosen.decision)
            self._keep(output, Completion([chosen.decision], chosen.meta_info or {}))
            return
        params = self._params(expr)
        if output.reasoning:  # some models mark their reasoning with special tokens
            params = replace(params, skip_special_tokens=False)
        if self._lookahead:
            self._keep(output, self._lookahead.generate(backend, self.transcript, params))
        elif self.options.stream and params.n == 1:
            self._stream(output.answer, params)
        else:
            self._keep(output, backend.generate(self.transcript, params))

    def _run_turn(self, steps: list[Text | _OutputStep]) -> None:
        assert self._turn_tokens
        pattern = [
            step.value if isinstance(step, Text) else self._params(step.expr) for step in steps
        ]
        texts = speculate_turn(self.options.backend, self.transcript, pattern, self._turn_tokens)
        for step, text in zip(steps, texts, strict=True):
            if isinstance(step, Text):
                self.transcript.add(step)
            else:
                self._keep(step, Completion([text]))

    def _params(self, expr: Gen | Select) -> GenOptions:
        assert isinstance(expr, Gen)
        params = self.options.defaults.updated(expr.overrides)
        return params.with_stops(self.transcript.template.stop_str)

    def _stream(self, variable: Variable, params: GenOptions) -> None:
        with closing(self.options.backend.generate_stream(self.transcript, params)) as deltas:
            for delta, meta_info in deltas:
                if self.queue.error:  # the body has raised
                    return
                self.transcript.add(Text(delta, is_generated=True))
                variable.value, variable.meta_info = variable.value + delta, meta_info
                self.queue.notify()
        variable.finish(variable.value, variable.meta_info or {})

    def _keep(self, output: _OutputStep, completion: Completion) -> None:
        """With several samples a variable is a list, and the first goes into the text."""
        answers = completion.texts
        if output.reasoning:
            assert output.expr.reasoning_parser
            prompt = self.transcript.text
            splits = [split_reasoning(t, output.expr.reasoning_parser, prompt) for t in answers]
            reasonings, answers = [each[0] for each in splits], [each[1] for each in splits]
            output.reasoning.finish(_one_or_all(reasonings))
        self.transcript.add(Text(answers[0], is_generated=True))
        output.answer.finish(_one_or_all(answers), completion.meta_info)


def _one_or_all(texts: list[str]) -> str | list[str]:
    return texts[0] if len(texts) == 1 else texts


def _role_after(role: str | None, marker: RoleBegin | RoleEnd) -> str | None:
    if isinstance(marker, RoleBegin):
        if role:
            raise ValueError(f"roles do not nest: end the {role} turn before the {marker.role} one")
        return marker.role
    if role != marker.role:
        raise ValueError(f"there is no {marker.role} turn to end")
    return None
