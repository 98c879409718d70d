"""Turns texts, and pairs of them, into the ids that an embedder or a classifier was trained on."""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile

from sapwood.engine.api.chat import templated_ids
from sapwood.engine.core import Core
from sapwood.engine.inputs.encoding import encode_lazily, overlong_start
from sapwood.engine.inputs.generate_input import CutSide
from sapwood.protocol.errors import RequestError

_PAIR_ROLES = "query", "document"
_NAMES_PAIR_ROLES = re.compile(r"""["']document["']""")


class RecipeReader:
    """Follows sentence-transformers. `field` is the one that errors blame."""

    def __init__(
        self, core: Core, field: str, kept: int | None = None, side: CutSide | None = None
    ) -> None:
        """`kept` and `side` are a request's truncation, which keeps the tokenizer's own tokens."""
        next(core.encode(field, [""]))  # which refuses if there is no tokenizer
        assert core.tokenizer is not None
        self._core, self._field = core, field
        self._recipe, self._tokenizer = core.info.recipe, core.tokenizer
        # Beyond the context nothing is cut: that text is refused, as it is for any model.
        limit = self._recipe.max_tokens
        self._max_tokens = limit if limit and limit <= core.info.max_request_tokens else None
        if kept:
            most = self._max_tokens or core.info.max_request_tokens
            self._max_tokens = most if kept == -1 else min(kept, most)
        self._cuts_start = side == "left" if side else self._recipe.cuts_start

    def texts(self, texts: list[str], prompt: str) -> Iterator[list[int]]:
        if self._recipe.uses_template and self._core.info.task == "embed":
            return (self._templated(prompt, [("user", text)]) for text in texts)
        before, after = self._tokenizer.frame(1)
        room = self._room(before, after)
        encoded = self._encoded(prompt + text for text in texts)
        return ([*before, *self._cut(ids, room), *after] for ids in encoded)

    def pairs(self, query: str, documents: list[str]) -> Iterator[list[int]]:
        """In the first form that the model has, of those that docs/pooling.md lists."""
        recipe, template = self._recipe, self._core.chat_template
        before, between, after = self._tokenizer.frame(2)
        is_given = bool(self._core.settings.chat_template)
        if template and (is_given or recipe.uses_template is not False) and self._takes_pairs():
            is_meant = is_given or recipe.uses_template or _NAMES_PAIR_ROLES.search(template.source)
            if is_meant or not between:
                said = ([("query", query), ("document", each)] for each in documents)
                return (self._templated(recipe.prompt, each) for each in said)
        if not between and recipe.uses_template is None:
            return self.texts([_apart(query, each) for each in documents], recipe.prompt)

        (first,) = self._encoded([recipe.prompt + query])
        room = self._room(before, between, after)

        def framed(second: list[int]) -> list[int]:
            shares = _shares(len(first), len(second), room) if room else (None, None)
            ids = map(self._cut, (first, second), shares)
            return [*before, *next(ids), *between, *next(ids), *after]

        return map(framed, self._encoded(documents))

    def _cased(self, text: str) -> str:
        """A tokenizer lowers letter by letter, and so knows no final sigma."""
        return text.replace("\u03a3", "\u03c3").lower() if self._recipe.lowers_case else text

    def _encoded(self, texts: Iterable[str]) -> Iterator[list[int]]:
        cased, limit = map(self._cased, texts), self._max_tokens
        if limit is None or self._cuts_start:
            return self._core.encode(
                self._field, list(cased), add_special_tokens=False, only_counts=limit is not None
            )
        starts = (overlong_start(self._tokenizer, text, limit) or text for text in cased)
        return encode_lazily(self._tokenizer, starts, add_special_tokens=False)

    def _room(self, *frame: list[int]) -> int | None:
        return self._max_tokens and max(1, self._max_tokens - sum(map(len, frame)))

    def _cut(self, ids: list[int], length: int | None) -> list[int]:
        if length is None or len(ids) <= length:
            return ids
        return ids[len(ids) - length :] if self._cuts_start else ids[:length]

    def _templated(self, prompt: str, said: list[tuple[str, str]]) -> list[int]:
        def ids_of(said: list[tuple[str, str]]) -> list[int]:
            turns = [("system", prompt), *said] if prompt else said
            return templated_ids(
                self._core,
                self._field,
                [(role, self._cased(text)) for role, text in turns],
                add_generation_prompt=self._recipe.add_generation_prompt,
            )

        ids, limit = ids_of(said), self._max_tokens
        if limit is None or len(ids) <= limit or self._cuts_start:
            return self._cut(ids, limit)
        # What the template writes after the last text stays, since the model reads its end.
        one, other = (ids_of([(role, filler) for role, _ in said]) for filler in "0a")
        backwards = zip(reversed(one), reversed(other), strict=False)
        ending = [each for each, _ in takewhile(lambda both: both[0] == both[1], backwards)]
        return ids[: max(0, limit - len(ending))] + ending[::-1]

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
