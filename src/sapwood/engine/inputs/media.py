"""Replaces a prompt's placeholders with the tokens of its images and videos.

A text model imports neither a decoder of images nor a vision family, and no model imports torch.
"""

import hashlib
from collections.abc import Iterable
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from sapwood.engine.inputs.token_ids import TokenIds
from sapwood.models.checkpoint import Checkpoint
from sapwood.models.vision import read_vision
from sapwood.protocol.clip import Modality
from sapwood.protocol.errors import ContextOverflowError, RequestError
from sapwood.protocol.request import Array, Span
from sapwood.protocol.schema import convert, is_set
from sapwood.protocol.settings import ModelSettings
from sapwood.text.media import MediaError
from sapwood.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from sapwood.models.vision.family import TowerInput, Vision
    from sapwood.text.media.reader import MediaReader

MAX_ITEMS = 1024  # in one prompt


class Expanded(NamedTuple):
    token_ids: TokenIds
    spans: list[Span]
    # int32 [3, tokens], where images have axes of their own. None exceeds its token's index.
    rope_positions: np.ndarray | None
    resume_hints: tuple[int, ...] = ()  # moved along with the text


class _Item(NamedTuple):
    field: str
    number: int
    content: object
    modality: Modality


class MediaExpander:
    """Any thread may use it."""

    def __init__(
        self, settings: ModelSettings, vision: "Vision", tokenizer: Tokenizer | None
    ) -> None:
        self._settings = settings
        self._vision = vision
        self._tokenizer = tokenizer
        self.placeholders = vision.placeholders  # "image", and perhaps "video" -> a token's id
        self._kinds = {token_id: kind for kind, token_id in self.placeholders.items()}
        if tokenizer and vision.image_text:
            # Such a config seldom states its id, and the default may be a word of this vocabulary.
            own_id, stated = tokenizer.special_id(vision.image_text), self.placeholders["image"]
            is_word = bool(tokenizer.join_bytes([stated], skip_special_tokens=True))
            self._kinds = dict.fromkeys([own_id] if is_word else [stated, own_id], "image")
        self.placeholder_ids = tuple(self._kinds)  # in every spelling

    @classmethod
    def load(cls, settings: ModelSettings, tokenizer: Tokenizer | None) -> Self | None:
        """None for a model that reads only text."""
        vision = read_vision(Checkpoint.of(settings).configs()[0], settings)
        return None if vision is None else cls(settings, vision, tokenizer)

    def vocab_size(self, own_size: int) -> int:
        """Above every id that a prompt may hold before `expand`, given the model's own."""
        return max(own_size, max(self._kinds) + 1)

    def reader(self, *, is_trusted: bool = False) -> "MediaReader":
        """One for each request, whose limits its prompts then share."""
        from sapwood.text.media.reader import MediaReader

        return MediaReader(self._settings, is_trusted=is_trusted)

    def expand(
        self,
        token_ids: TokenIds,
        image_data: object,
        video_data: object,
        modalities: object,
        max_tokens: int,
        reader: "MediaReader",
        resume_hints: tuple[int, ...] = (),
    ) -> Expanded:
        """Blocks. Raises RequestError, as soon as the media alone are over `max_tokens`."""
        pairs = self._paired(token_ids, self._items(image_data, video_data, modalities))
        if not pairs:
            return Expanded(token_ids, [], None, resume_hints)
        prompt, done, hints = _Expansion(), 0, {hint: hint for hint in resume_hints}
        for place, item in pairs:
            try:
                done += self._add(prompt, item, token_ids[done:], place - done, max_tokens, reader)
            except MediaError as error:
                raise RequestError(item.field, f"entry {item.number} {error}") from None
            hints |= {hint: hint - done + prompt.length for hint in hints if hint >= done}
        prompt.add_text(token_ids[done:])
        return prompt.finish()._replace(resume_hints=tuple(hints.values()))

    def _items(self, image_data: object, video_data: object, modalities: object) -> list[_Item]:
        images, videos = _entries("image_data", image_data), _entries("video_data", video_data)
        asked = _modalities(modalities, len(images))
        return [
            *(
                _Item("image_data", index, each, self._vision.modality(asked[index], len(images)))
                for index, each in enumerate(images)
            ),
            *(_Item("video_data", index, each, "video") for index, each in enumerate(videos)),
        ]

    def _paired(self, token_ids: TokenIds, items: list[_Item]) -> list[tuple[int, _Item]]:
        """Each item and its placeholder's position. Videos take an image's if they have none."""
        pairs: list[tuple[int, _Item]] = []
        for kind, token_id in self.placeholders.items():
            field = f"{kind}_data"
            own = [item for item in items if item.field == field or len(self.placeholders) == 1]
            spellings = [each for each, its_kind in self._kinds.items() if its_kind == kind]
            places = np.flatnonzero(np.isin(token_ids, spellings)).tolist()
            if len(places) != len(own):
                text = self._tokenizer and self._tokenizer.token_text(spellings[-1])
                raise RequestError(
                    own[0].field if own else field,
                    f"has {len(own)} entries, but the prompt has {len(places)} of the token "
                    f"{text or token_id}: write it once for each",
                )
            pairs += zip(places, own, strict=True)
        return sorted(pairs, key=lambda pair: pair[0])

    def _add(
        self,
        prompt: "_Expansion",
        item: _Item,
        token_ids: TokenIds,
        place: int,
        max_tokens: int,
        reader: "MediaReader",
    ) -> int:
        """The text before that place, and the item. Returns how many tokens they stand for."""
        # The original LLaVA's placeholder has no embedding, nor a logit for a penalty to act on.
        filler = int(token_ids[place]) if self._vision.image_text is None else 0
        neighbours = tuple(token_ids[place - 1 : place + 2 : 2]) if place else ()
        max_frames = self._settings.video_frames or self._vision.num_video_frames
        as_video = item.modality == "video"
        with reader.open(item.content, max_frames, as_video=as_video) as (clip, is_video):
            modality = "video" if is_video else item.modality
            margin = int(modality == "video" and neighbours == self._vision.video_brackets)
            prompt.add_text(token_ids[: place - margin])
            for piece in self._vision.lay_out(clip, modality):
                if isinstance(piece, int):
                    prompt.add_text(np.array([piece], np.int32))
                    continue
                if isinstance(piece, str):
                    prompt.add_text(self._encode(self._take_white_space(prompt) + piece))
                    continue
                reader.keep(sum(each.nbytes for each in piece.inputs.values()))
                prompt.add_features(piece, filler)
                if prompt.num_features > max_tokens:
                    problem = (
                        f"entry {item.number} brings the prompt to at least {prompt.length} "
                        f"tokens, but at most {max_tokens} fit: send fewer or smaller images, "
                        "or fewer frames"
                    )
                    raise ContextOverflowError(item.field, problem, prompt.length, max_tokens)
        end = place + 1 + margin
        if leading := self._white_space(token_ids[end:]):
            prompt.add_text(self._encode(self._take_white_space(prompt) + "".join(leading)))
        return end + len(leading)

    def _take_white_space(self, prompt: "_Expansion") -> str:
        trailing = self._white_space(prompt.last_text[::-1])
        prompt.drop_text(len(trailing))
        return "".join(reversed(trailing))

    def _white_space(self, token_ids: Iterable[int]) -> list[str]:
        """The text of each of the first tokens, for as long as a layout's would join it.

        Nothing else of a prompt is tokenized again, so no control token can arise.
        """
        tokenizer = self._tokenizer
        if tokenizer is None or not self._vision.joins_white_space:
            return []
        texts = (tokenizer.join_bytes([int(each)], skip_special_tokens=False) for each in token_ids)
        return [each.decode() for each in takewhile(bytes.isspace, texts)]

    def _encode(self, text: str) -> TokenIds:
        if self._tokenizer is None:
            raise MediaError("needs a tokenizer with this model: drop --skip-tokenizer-init")
        return np.array(self._tokenizer.encode([text], add_special_tokens=False)[0], np.int32)


class _Expansion:
    """An `Expanded` in the making."""

    def __init__(self) -> None:
        self.length = self.num_features = 0
        self._token_ids: list[TokenIds] = []
        self._spans: list[Span] = []
        self._positions: list[np.ndarray] = []
        self._has_axes = False
        self._next_position = 0
        self._text_end = self._text_end_position = 0  # from where features' positions count

    def add_text(self, token_ids: TokenIds) -> None:
        """Even an empty one parts two items."""
        self._add(token_ids)
        self._text_end, self._text_end_position = self.length, self._next_position

    @property
    def last_text(self) -> TokenIds:
        """What `add_text` added last, unless features have followed."""
        is_text = self._token_ids and self._text_end == self.length
        return self._token_ids[-1] if is_text else np.zeros(0, np.int32)

    def drop_text(self, count: int) -> None:
        """From the end of `last_text`."""
        if count:
            self._token_ids[-1] = self._token_ids[-1][:-count]
            self._positions[-1] = self._positions[-1][:, :-count]
            self.length -= count
            self._next_position -= count
            self._text_end, self._text_end_position = self.length, self._next_position

    def _add(self, token_ids: TokenIds, positions: np.ndarray | None = None) -> None:
        if not len(token_ids):
            return
        if positions is None:
            in_turn = np.arange(len(token_ids), dtype=np.int32) + self._next_position
            positions = np.tile(in_turn, (3, 1))
        self._token_ids.append(token_ids)
        self._positions.append(positions)
        self._next_position = max(self._next_position, int(positions.max()) + 1)
        self.length += len(token_ids)

    def add_features(self, features: "TowerInput", token_id: int) -> None:
        if not features.length:  # all that was left of a thin image once its padding was cropped
            return
        inputs = {name: Array.of(array) for name, array in features.inputs.items()}
        keyed, positions = dict(inputs), features.positions
        if positions is not None:
            # They shape the keys and values too, as does the place from which they count.
            keyed[f"positions at {self.length - self._text_end}"] = Array.of(positions)
            positions, self._has_axes = positions + self._text_end_position, True
        self._spans.append(Span(self.length, features.length, _digest(keyed), inputs))
        self.num_features += features.length
        self._add(np.full(features.length, token_id, np.int32), positions)

    def finish(self) -> Expanded:
        positions = np.concatenate(self._positions, axis=1) if self._has_axes else None
        return Expanded(np.concatenate(self._token_ids), self._spans, positions)


def _digest(arrays: dict[str, Array]) -> bytes:
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(repr((name, array.dtype, array.shape)).encode())
        digest.update(array.data)
    return digest.digest()


def _entries(field: str, value: object) -> list[object]:
    if not isinstance(value, list | tuple):
        value = [value]
    if len(value) > MAX_ITEMS:
        raise RequestError(field, f"has {len(value)} entries, but the limit is {MAX_ITEMS}")
    return list(value) if is_set(list(value)) else []


def _modalities(value: object, num_images: int) -> list[Modality]:
    """One for each image, from one for all or one for each."""
    given = convert(value or None, Modality | list[Modality] | None, "modalities")
    names: list[Modality] = [given or "image"] if not isinstance(given, list) else given
    if num_images and len(names) not in (1, num_images):
        raise RequestError("modalities", f"has {len(names)} values for {num_images} images")
    return names * (num_images if len(names) == 1 else 1)
