"""Enforces `thinking.budget_tokens`.

Reasoning that reaches the budget is cut at that token and closed. A second job writes the answer,
and finds all but the closing marker in the cache. So the worker knows nothing of budgets.
"""

import dataclasses
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from sapwood.engine.core import Core
from sapwood.engine.outputs.delta import Delta
from sapwood.engine.outputs.generation import Generation
from sapwood.server.common.answer import Answer
from sapwood.server.common.conversation import Conversation, prepare_answer
from sapwood.server.http.call import HttpCall
from sapwood.text.detokenizer import Detokenizer
from sapwood.text.reasoning import ReasoningCounter

Deltas = AsyncGenerator[Delta, None]


def start(
    call: HttpCall, core: Core, asked: Conversation, answer: Answer, budget: int | None
) -> tuple[Generation, Deltas]:
    """Submits the job that was prepared from `asked`. The deltas begin with its."""
    job, layout = answer.job, answer.layout
    if budget is None or layout.reasoning is None or layout.phase == "past":
        generation = core.submit(job)
        return generation, _relayed(generation)
    generation = core.submit(dataclasses.replace(job, options=replace(job.options, stream=True)))
    return generation, _Budgeted(call, core, asked, answer, budget).deltas(generation)


async def _relayed(generation: Generation) -> Deltas:
    with generation:
        async for delta in generation:
            yield delta


class _Budgeted:
    def __init__(
        self, call: HttpCall, core: Core, asked: Conversation, answer: Answer, budget: int
    ) -> None:
        reasoning = answer.layout.reasoning
        assert reasoning
        self._call, self._core, self._asked, self._budget = call, core, asked, budget
        self._tokenizer = answer.tokenizer
        self._request, self._params = answer.job.prompts[0].request, answer.job.prompts[0].params
        self._counter = ReasoningCounter(reasoning, answer.layout.phase)
        closing = reasoning.closing + reasoning.after_closing
        (self._closing_ids,) = self._tokenizer.encode([closing], add_special_tokens=False)
        self._token_ids: list[int] = []

    async def deltas(self, generation: Generation) -> Deltas:
        num_characters = 0
        with generation:
            async for delta in generation:
                num_sent = len(self._token_ids)
                if self._is_spent_by(delta):
                    break
                num_characters += len(delta.text)
                yield delta
            else:
                return

        thought = self._token_ids + self._closing_ids
        skips = self._params.skips_special_tokens
        text = Detokenizer(self._tokenizer, skip_special_tokens=skips).add(thought)
        yield replace(
            delta,
            text=text[num_characters:],
            token_ids=thought[num_sent:],
            finish=None,
            completion_tokens=len(thought),
        )
        async with aclosing(await self._answer(thought)) as answer:
            async for each in answer:
                yield replace(
                    each,
                    prompt_tokens=delta.prompt_tokens,
                    cached_tokens=delta.cached_tokens,
                    completion_tokens=len(thought) + each.completion_tokens,
                )

    def _is_spent_by(self, delta: Delta) -> bool:
        """Takes its tokens up to the cut, which so does not depend on how they were grouped."""
        room = self._request.max_new_tokens - len(self._closing_ids)
        for count, token_id in enumerate(delta.token_ids, 1):
            self._token_ids.append(token_id)
            self._counter.add([self._tokenizer.token_bytes(token_id)])
            if self._counter.phase == "inside" and self._budget <= len(self._token_ids) < room:
                return not (delta.finish and count == len(delta.token_ids))
        return False

    async def _answer(self, thought: Sequence[int]) -> Deltas:
        options = replace(
            self._asked.options,
            max_new_tokens=self._request.max_new_tokens - len(thought),
            min_new_tokens=max(0, self._request.min_new_tokens - len(thought)),
        )
        asked, call = replace(self._asked, options=options), self._call
        rest = await call.run(
            prepare_answer, self._core, asked, call.tenant, thought, slow=asked.slow
        )
        return _relayed(self._core.submit(rest.job))
