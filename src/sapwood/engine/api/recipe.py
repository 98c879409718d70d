"""Turns texts, and pairs of them, into the ids that an embedder or a classifier was trained on."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from sapwood.engine.api.chat import templated_ids
from sapwood.engine.core import Core
from sapwood.engine.inputs.encoding import encode_lazily, overlong_start
from sapwood.engine.inputs.generate_input import CutSide
from sapwood.engine.inputs.token_ids import TokenIds
from sapwood.protocol.errors import ContextOverflowError, RequestError
from sapwood.protocol.schema import valid_text

HOW_TO_CUT = "truncate_prompt_tokens of -1"
_PAIR_ROLES = "query", "document"
_WITH_QUERY = ", with the query,"
_NAMES_PAIR_ROLES = re.compile(r"""["']document["']""")


class Framed(NamedTuple):
    token_ids: list[int] | TokenIds
    second_start: int = 0  # these two as in `Request`
    pooled_start: int = 0


class RecipeReader:
    """Follows sentence-transformers, but cuts a text only on request. Errors blame `field`."""

    def __init__(
        self, core: Core, field: str, kept: int | None = None, side: CutSide | None = None
    ) -> None:
        """`kept` and `side` are a request's truncation, which keeps the tokenizer's own tokens."""
        next(core.encode(field, [""]))  # which refuses if there is no tokenizer
        assert core.tokenizer is not None
        self._core, self._field = core, field
        self._recipe, self._tokenizer = core.info.recipe, core.tokenizer
        most = core.info.max_request_tokens - (core.info.task == "generate")  # for its answer
        self._limit = self._recipe.longest(min(most, kept) if kept and kept > 0 else most)
        self._cuts = bool(kept) or core.settings.allow_auto_truncate
        self._cuts_start = self._cuts and (side == "left" if side else self._recipe.cuts_start)

    def texts(self, texts: list[str], prompt: str) -> Iterator[Framed]:
        if self._recipe.uses_template and self._core.info.task == "embed":
            return self._fitting(self._templated(prompt, [("user", text)]) for text in texts)
        before, after = self._tokenizer.frame(1)
        room = self._room(before, after)
        start = 0
        if prompt and not self._recipe.pools_prompt:
            (prompt_ids,) = self._encoded([prompt])
            start = len(before + prompt_ids + after[:-1])  # as the library counts it
        encoded = self._encoded(prompt + text for text in texts)
        framed = (before + self._cut(ids, room) + after for ids in encoded)
        return self._fitting(Framed(ids, pooled_start=min(start, len(ids) - 1)) for ids in framed)

    def pairs(self, query: str, documents: list[str], prompt: str) -> Iterator[Framed]:
        """In the first form that the model has, of those that docs/retrieval.md lists."""
        recipe, template = self._recipe, self._core.chat_template
        before, between, after = self._tokenizer.frame(2)
        is_given = bool(self._core.settings.chat_template)
        if template and (is_given or recipe.uses_template is not False) and self._takes_pairs():
            is_meant = is_given or recipe.uses_template or _NAMES_PAIR_ROLES.search(template.source)
            if is_meant or not between:
                said = ([("query", query), ("document", each)] for each in documents)
                return self._fitting(map(partial(self._templated, prompt), said), _WITH_QUERY)
        if not between and recipe.uses_template is None:
            return self.texts([_apart(query, each) for each in documents], prompt)

        (whole_query,) = self._encoded([prompt + query])
        room, type_start = self._room(before, between, after), self._tokenizer.second_type_start()

        def framed(document: list[int]) -> Framed:
            shares = _shares(len(whole_query), len(document), room)
            first, second = map(self._cut, (whole_query, document), shares)
            second_start = 0 if type_start is None else len(before) + len(first) + type_start
            return Framed(before + first + between + second + after, second_start)

        return self._fitting(map(framed, self._encoded(documents)), _WITH_QUERY)

    def starts(self, texts: list[str], num_tokens: int | None) -> list[str]:
        """Each, up to the end of so many tokens."""
        if num_tokens is None:
            return texts
        bounded = (self._bounded(text, num_tokens) for text in texts)
        return [self._tokenizer.start_of(text, num_tokens) for text in bounded]

    def _fitting(self, prompts: Iterable[Framed], whole: str = "") -> Iterator[Framed]:
        for index, prompt in enumerate(prompts):
            if len(prompt.token_ids) > self._limit and not self._cuts:
                raise ContextOverflowError(
                    self._field,
                    f"item {index}{whole} has more than the {self._limit} tokens that the model "
                    f"reads: shorten it, or have it cut by {HOW_TO_CUT}",
                    self._limit + 1,
                    self._limit,
                )
            yield prompt

    def _cased(self, text: str) -> str:
        """A tokenizer lowers letter by letter, and so knows no final sigma."""
        return text.replace("\u03a3", "\u03c3").lower() if self._recipe.lowers_case else text

    def _bounded(self, text: str, num_tokens: int) -> str:
        return overlong_start(self._tokenizer, valid_text(text, self._field), num_tokens) or text

    def _encoded(self, texts: Iterable[str]) -> Iterator[list[int]]:
        cased = map(self._cased, texts)
        if self._cuts_start:
            encode = partial(self._core.encode, add_special_tokens=False, only_counts=True)
            return (next(encode(self._field, [text])) for text in cased)
        starts = (self._bounded(text, self._limit) for text in cased)
        return encode_lazily(self._tokenizer, starts, add_special_tokens=False)

    def _room(self, *frame: list[int]) -> int:
        return max(1, self._limit - sum(map(len, frame)))

    def _cut(self, ids: list[int], length: int) -> list[int]:
        if len(ids) <= length or not self._cuts:
            return ids
        return ids[len(ids) - length :] if self._cuts_start else ids[:length]

    def _templated(self, prompt: str, said: list[tuple[str, str]]) -> Framed:
        def ids_of(said: list[tuple[str, str]]) -> list[int]:
            turns = [("system", prompt), *said] if prompt else said
            return templated_ids(
                self._core,
                self._field,
                [(role, self._cased(text)) for role, text in turns],
                add_generation_prompt=self._recipe.add_generation_prompt,
            )

        limit = self._limit
        if not self._cuts_start:
            said = [(role, self._bounded(text, limit)) for role, text in said]
        ids = ids_of(said)
        if len(ids) <= limit or self._cuts_start or not self._cuts:
            return Framed(self._cut(ids, limit))
        # What the template writes after the last text stays, since the model reads its end.
        one, other = (ids_of([(role, filler) for role, _ in said]) for filler in "0a")
        backwards = zip(reversed(one), reversed(other), strict=False)
        ending = [each for each, _ in takewhile(lambda both: both[0] == both[1], backwards)]
        return Framed(ids[: max(0, limit - len(ending))] + ending[::-1])

    def _takes_pairs(self) -> bool:
        """Many templates drop a role that they do not know, or refuse it."""
        assert self._core.chat_template is not None
        turns = [{"role": role, "content": [f"sapwood_{role}"]} for role in _PAIR_ROLES]
        try:
            text = self._core.chat_template.lay_out_as_given(turns, False)
        except RequestError:
            return False
        return all(f"sapwood_{role}" in text for role in _PAIR_ROLES)


def _apart(query: str, document: str) -> str:
    is_apart = query[-1:].isspace() or document[:1].isspace()
    return query + document if is_apart else f"{query}\n{document}"


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The longer of two texts is cut first, until they are as long as each other."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
