"""Serves several gens from one call to a hosted API, which charges for the prompt at each call."""

from dataclasses import replace

from sapwood.lang.backend.base_backend import BaseBackend, Completion
from sapwood.lang.sampling import GenOptions
from sapwood.lang.transcript import Transcript

NUM_TRIES = 3


class Lookahead:
    """For a completion model: what it wrote past the end of the last gen."""

    def __init__(self, num_tokens: int) -> None:
        self._num_tokens = num_tokens
        self._text = ""
        self._sampling = GenOptions()  # of that text. A gen that differs cannot use it.
        self._is_cut = False  # by the token limit, so that the last value may be incomplete

    def skip(self, text: str | None) -> None:
        """The program has added `text`, or with None something else. The model may have too."""
        matches = text is not None and self._text.startswith(text)
        self._text = self._text.removeprefix(text or "") if matches else ""

    def generate(
        self, backend: BaseBackend, transcript: Transcript, params: GenOptions
    ) -> Completion:
        if params.stop and params.n == 1 and not params.dtype:
            sampling = replace(params, max_new_tokens=0, stop=())
            if (
                self._text
                and sampling == self._sampling
                and (value := self._take(params)) is not None
            ):
                return Completion([value])
            num_tokens = max(params.max_new_tokens, self._num_tokens)
            ahead = backend.generate(
                transcript, replace(params, max_new_tokens=num_tokens, stop=())
            )
            self._text, self._sampling = ahead.texts[0], sampling
            self._is_cut = ahead.is_cut and num_tokens > params.max_new_tokens
            value = self._take(params)
            self._is_cut = ahead.is_cut
            if value is not None:
                return Completion([value])
        self._text = ""
        return backend.generate(transcript, params)

    def _take(self, params: GenOptions) -> str | None:
        end = _earliest(self._text, [*params.stop])
        if end is None and self._is_cut:
            return None
        value = self._text[:end]
        self._text = self._text.removeprefix(value)
        return value


def speculate_turn(
    backend: BaseBackend,
    transcript: Transcript,
    pattern: list[str | GenOptions],
    num_tokens: int,
) -> list[str]:
    """For a chat model: the text of each term of an assistant turn, of constants and gens."""
    gens = [term for term in pattern if isinstance(term, GenOptions)]
    if not gens:
        return [*map(str, pattern)]
    shared = {replace(params, max_new_tokens=num_tokens, stop=()) for params in gens}
    params = shared.pop()
    if shared or params.n > 1:
        raise ValueError("num_api_spec_tokens: the gens of one turn must sample alike, with n=1")
    for _ in range(NUM_TRIES):
        reply = backend.generate(transcript, params).texts[0]
        if (texts := _match(reply, pattern)) is not None:
            return texts
    raise RuntimeError(
        f"in {NUM_TRIES} tries, the model's reply did not follow the turn's constant text: "
        f"show it the format in an earlier turn. Its last reply began {reply[:200]!r}"
    )


def _match(reply: str, pattern: list[str | GenOptions]) -> list[str] | None:
    """The constants after the last gen need not be there, since no value depends on them."""
    last = max(place for place, term in enumerate(pattern) if not isinstance(term, str))
    texts = []
    for place, term in enumerate(pattern):
        if isinstance(term, str):
            if place < last and not reply.startswith(term):
                return None
            texts.append(term)
        else:
            following = [each for each in pattern[place + 1 : place + 2] if isinstance(each, str)]
            end = _earliest(reply, [*term.stop] or following)
            if end is None and place < last:
                return None
            texts.append(reply[:end])
        reply = reply.removeprefix(texts[-1])
    return texts


def _earliest(text: str, stops: list[str]) -> int | None:
    return min((text.index(stop) for stop in stops if stop and stop in text), default=None)
