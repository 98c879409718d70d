"""Text to token ids, and token ids to the bytes that they stand for."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import tokenizers

from sapwood.protocol.blocks import GGUF
from sapwood.protocol.errors import StartupError
from sapwood.text.controls import Controls
from sapwood.text.vocabularies.gguf import from_gguf
from sapwood.text.vocabularies.pieces import BYTE_OF_CHARACTER
from sapwood.text.vocabularies.sentencepiece import from_sentencepiece
from sapwood.text.vocabularies.tiktoken import from_ranks, from_tekken, from_tiktoken

# Those that need no transformers, in order of preference.
_OWN_FILES = ("tokenizer.json", "*.tok.json", "tekken.json", "tokenizer.model", "tiktoken.model")
# Not every checkpoint's config lists these: Llama 3's, Harmony's, Gemma 4's and GLM's.
_TURN_ENDS = (
    "<|eom_id|>",
    "<|call|>",
    "<|return|>",
    "<turn|>",
    "<|tool_response>",
    "<|observation|>",
)
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class _Spellings(dict[int, bytes]):
    """Token id -> bytes, worked out on first use: a whole vocabulary would slow the start."""

    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self._spell = spell

    def __missing__(self, token_id: int) -> bytes:
        spelling = self[token_id] = self._spell(token_id)
        return spelling


class Tokenizer:
    """Follows the checkpoint's tokenizer.json to the letter. Any thread may use it."""

    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        """`config` is the content of tokenizer_config.json."""
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        # "bos_token" -> "<s>" and so on
        self.named_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        _add_configured_tokens(backend, config)
        self._added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(
            {token_id for token_id, token in self._added.items() if token.special}
            | self._ids_of(self.named_tokens.values())
        )
        self.eos_ids = self._ids_of([self.named_tokens.get("eos_token", ""), *_TURN_ENDS])

        self._decoders = _decoder_types(backend)
        if unknown := self._decoders & {"BPEDecoder", "CTC"}:
            raise StartupError(
                f"the tokenizer's decoder ({min(unknown)}) is not supported: "
                "pass --skip-tokenizer-init and send token ids"
            )
        self._anchor = backend.encode("a", add_special_tokens=False).ids[-1:]
        self.cut_at_added_tokens = lru_cache(self._cut_at_added_tokens)
        self._spellings = _Spellings(self._spell)
        self._plain_spellings = _Spellings(
            lambda token_id: b"" if token_id in self.special_ids else self._spellings[token_id]
        )

    @classmethod
    def load(
        cls, path: Path, config: dict[str, Any], *, through_transformers: bool = False
    ) -> Self:
        """`path` is a checkpoint's folder, or a tokenizer's own file."""
        try:
            found = (file for name in _OWN_FILES for file in sorted(path.glob(name)))
            file = path if path.is_file() else None if through_transformers else next(found, None)
            if file is None:
                return cls(*_convert(path, config))
            backend, names = _read(file, config)
            return cls(backend, names | {key: v for key, v in config.items() if v is not None})
        except StartupError:
            raise
        except Exception as error:  # tokenizers raises nothing narrower
            reason = str(error).strip().partition("\n")[0]
            raise StartupError(
                f"cannot load a tokenizer from {path} ({reason}): "
                "pass --tokenizer-path, or --skip-tokenizer-init and send token ids"
            ) from error

    @cached_property
    def controls(self) -> Controls:
        """Not to be asked for before the last `special_id`."""
        return Controls(self._backend, self.special_ids, self.frame(1))

    def encode(self, texts: list[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        """Other threads run meanwhile: unlike the library's `encode`, this releases the GIL."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def frame(self, num_texts: int) -> list[list[int]]:
        """The ids that it puts before, between and after one text or a pair."""
        encoding = self._backend.encode("a", "a" if num_texts == 2 else None)
        parts: list[list[int]] = [[] for _ in range(num_texts + 1)]
        place = 0
        for token_id, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if text is None:
                parts[place].append(token_id)
            else:
                place = text + 1
        return parts

    def second_type_start(self) -> int | None:
        """How many of the ids between a pair's texts have the first's type, if the types differ."""
        encoding = self._backend.encode("a", "a")
        if 1 not in encoding.type_ids:
            return None
        texts = encoding.sequence_ids
        return int(encoding.type_ids.index(1) - texts.index(0) - texts.count(0))

    def start_of(self, text: str, num_tokens: int) -> str:
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        return text if len(encoding) <= num_tokens else text[: encoding.offsets[num_tokens - 1][1]]

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool = True) -> str:
        """A text from its beginning, such as a prompt. `Detokenizer` continues one."""
        return self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def to_json(self) -> str:
        """The tokenizer as a tokenizer.json."""
        return str(self._backend.to_str())

    def special_id(self, text: str) -> int:
        """The id of a special token, which is added if the tokenizer lacks it. For start-up."""
        self._backend.add_special_tokens([text])
        (token_id,) = self._ids_of([text])
        self._added = self._backend.get_added_tokens_decoder()
        self.special_ids |= {token_id}
        self.cut_at_added_tokens.cache_clear()
        return token_id

    def _cut_at_added_tokens(self, text: str) -> tuple[str | int, ...]:
        """The ids of the added tokens in a format's markers, and the text between them."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        pieces: list[str | int] = []
        for token_id in encoding.ids:
            if token_id in self._added:
                before, _, text = text.partition(self._added[token_id].content)
                pieces += [before, token_id]
        return tuple(piece for piece in (*pieces, text) if piece != "")

    @property
    def vocab_size(self) -> int:
        return self._backend.get_vocab_size()

    def longest_token(self) -> int:
        """In characters. Reads the whole vocabulary."""
        return max(map(len, self._backend.get_vocab()))

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        return self._spellings[token_id]

    def spellings(self, token_ids: Iterable[int]) -> list[bytes]:
        """`token_bytes` of each."""
        return list(map(self._spellings.__getitem__, token_ids))

    def token_text(self, token_id: int) -> str:
        """The token on its own, with U+FFFD for part of a character."""
        return self._spellings[token_id].decode(errors="replace")

    def join_bytes(self, token_ids: Iterable[int], *, skip_special_tokens: bool) -> bytes:
        spellings = self._plain_spellings if skip_special_tokens else self._spellings
        return b"".join(map(spellings.__getitem__, token_ids))

    def _ids_of(self, tokens: Iterable[str]) -> frozenset[int]:
        token_ids = (self._backend.token_to_id(token) for token in tokens if token)
        return frozenset(token_id for token_id in token_ids if token_id is not None)

    def _spell(self, token_id: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token_id)
        if piece is None:  # models pad their vocabulary past the tokenizer's
            return b""
        if "ByteLevel" in self._decoders:
            if token_id in self._added or not BYTE_OF_CHARACTER.keys() >= set(piece):
                return piece.encode()
            return bytes(BYTE_OF_CHARACTER[character] for character in piece)
        if "ByteFallback" in self._decoders and (match := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # Decoders drop the space that opens a text, so the token is decoded after another.
        before = self.decode(self._anchor, skip_special_tokens=False)
        both = self.decode([*self._anchor, token_id], skip_special_tokens=False)
        return both.removeprefix(before).encode()


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Some checkpoints, Qwen2's among them, list added tokens that their tokenizer.json lacks."""
    known = backend.get_added_tokens_decoder()
    listed = {int(key): token for key, token in config.get("added_tokens_decoder", {}).items()}
    for token_id in sorted(listed.keys() - known.keys()):
        backend.add_tokens([tokenizers.AddedToken(**listed[token_id])])


def _decoder_types(backend: tokenizers.Tokenizer) -> set[str]:
    if backend.decoder is None:
        return set()
    decoder = json.loads(backend.decoder.__getstate__())
    return {step["type"] for step in decoder.get("decoders", [decoder])}


def _read(file: Path, config: dict[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and those names of special tokens that its file gives."""
    if GGUF in config:
        return from_gguf(config[GGUF])
    data = file.read_bytes()
    if file.name == "tiktoken.model":
        return from_ranks(data, config), {}
    if file.suffix != ".json":
        return from_sentencepiece(data, config)
    content = {} if file.name == "tokenizer.json" else json.loads(data)
    if "regular_tokens" in content:
        return from_tiktoken(content)
    if "vocab" in content and "config" in content:
        return from_tekken(content)
    return tokenizers.Tokenizer.from_buffer(data), {}


def _convert(folder: Path, config: dict[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Has transformers build the tokenizer. It reads older kinds of file, but takes seconds."""
    if not any(any(folder.glob(name)) for name in ("tokenizer.json", "*.model", "vocab.*")):
        raise FileNotFoundError(
            "it has no tokenizer.json, tokenizer.model, vocab.json or vocab.txt"
        )
    from transformers import AutoTokenizer

    converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return converted.backend_tokenizer, config | converted.special_tokens_map
