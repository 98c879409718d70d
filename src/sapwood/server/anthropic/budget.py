"""Enforces `thinking.budget_tokens`.

Reasoning that reaches the budget is cut at that token and closed. A second job writes the answer,
and finds all but the closing marker in the cache. So the worker knows nothing of budgets.
"""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.engine.outputs.delta import Delta
from sapwood.engine.outputs.generation import Generation
from sapwood.server.http.body import Body
from sapwood.server.openai.chat import prepare_chat
from sapwood.server.openai.chat_replies import ChatReplies
from sapwood.server.openai.fields import tokenizer_of
from sapwood.text.detokenizer import Detokenizer
from sapwood.text.reasoning import ReasoningCounter

Deltas = AsyncGenerator[Delta, None]


def budget_of(thinking: object) -> int | None:
    given = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    name = "thinking.budget_tokens"
    return None if given is None else fields.integer(name, given, 1, fields.INT64_MAX)


def start(
    core: Core, chat: ChatReplies, body: Body, budget: int | None
) -> tuple[Generation, Deltas]:
    """Submits the job that was prepared from the chat request `body`. The deltas begin with its."""
    layout = chat.layout
    if budget is None or layout.reasoning is None or layout.phase == "past":
        generation = core.submit(chat.job)
        return generation, _relayed(generation)
    generation = core.submit(dataclasses.replace(chat.job, stream=True))
    return generation, _Budgeted(core, chat, body, budget).deltas(generation)


async def _relayed(generation: Generation) -> Deltas:
    with generation:
        async for delta in generation:
            yield delta


class _Budgeted:
    def __init__(self, core: Core, chat: ChatReplies, body: Body, budget: int) -> None:
        reasoning = chat.layout.reasoning
        assert reasoning
        self._core, self._body, self._budget = core, body, budget
        self._tokenizer = tokenizer_of(core)
        (self._prompt,) = chat.job.prompts
        self._counter = ReasoningCounter(reasoning, chat.layout.phase)
        closing = reasoning.closing + reasoning.after_closing
        closing += reasoning.answer_opening if self._prompt.grammar else ""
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
        skips = self._prompt.params.skip_special_tokens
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
        room = self._prompt.max_new_tokens - len(self._closing_ids)
        for count, token_id in enumerate(delta.token_ids, 1):
            self._token_ids.append(token_id)
            self._counter.add([self._tokenizer.token_bytes(token_id)])
            if self._counter.phase == "inside" and self._budget <= len(self._token_ids) < room:
                return not (delta.finish and count == len(delta.token_ids))
        return False

    async def _answer(self, thought: Sequence[int]) -> Deltas:
        limits = {
            "max_completion_tokens": self._prompt.max_new_tokens - len(thought),
            "min_tokens": max(0, self._prompt.min_new_tokens - len(thought)),
        }
        body = self._body | limits
        chat = await asyncio.to_thread(
            prepare_chat, self._core, body, self._prompt.tenant, thought_ids=thought
        )
        return _relayed(self._core.submit(chat.job))
