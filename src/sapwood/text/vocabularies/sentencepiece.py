"""A SentencePiece `.model` file: a protocol buffer, whose few fields are read here by number."""

import re
import struct
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from sapwood.text.vocabularies.pieces import merges_of

_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3  # fields of the model
_TEXT, _SCORE, _KIND = 1, 2, 3  # of a piece
_ALGORITHM, _SPACE_IS_SUFFIX, _BYTE_FALLBACK, _BOS_ID, _EOS_ID = 3, 24, 35, 41, 42  # of the trainer
_CHARACTER_MAP, _ADDS_SPACE, _SQUEEZES_SPACES = 2, 3, 4  # of the normalizer
_UNIGRAM, _BPE = 1, 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "▁"


def from_sentencepiece(
    data: bytes, config: Mapping[str, Any]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and the names of its special tokens. `config` is tokenizer_config.json."""
    model = _message(data)
    trainer, normalizer = (_last_values(model[field][-1]) for field in (_TRAINER, _NORMALIZER))
    pieces = list(map(_last_values, model[_PIECES]))
    texts = [piece[_TEXT].decode() for piece in pieces]
    scores = [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces]
    ids_of_kind = defaultdict(list)
    for token_id, piece in enumerate(pieces):
        ids_of_kind[piece.get(_KIND, _NORMAL)].append(token_id)
    (unknown_id,) = ids_of_kind[_UNKNOWN]

    algorithm, has_bytes = trainer.get(_ALGORITHM, _UNIGRAM), bool(trainer.get(_BYTE_FALLBACK))
    if algorithm not in (_UNIGRAM, _BPE) or trainer.get(_SPACE_IS_SUFFIX):
        raise ValueError("only unigram and BPE models that put spaces before words are read")
    if algorithm == _UNIGRAM:
        scored = list(zip(texts, scores, strict=True))
        backend = tokenizers.Tokenizer(models.Unigram(scored, unknown_id, has_bytes))
    else:
        bpe = models.BPE(
            {text: token_id for token_id, text in enumerate(texts)},
            merges_of({texts[each]: -scores[each] for each in ids_of_kind[_NORMAL]}),
            unk_token=texts[unknown_id],
            fuse_unk=True,
            byte_fallback=has_bytes,
            ignore_merges=bool(ids_of_kind[_USER_DEFINED]),  # which no merge makes
        )
        backend = tokenizers.Tokenizer(bpe)
    _set_spacing(backend, normalizer, [texts[each] for each in ids_of_kind[_USER_DEFINED]], config)
    backend.add_special_tokens([texts[each] for each in (unknown_id, *ids_of_kind[_CONTROL])])

    ends = {"bos_token": trainer.get(_BOS_ID, 1), "eos_token": trainer.get(_EOS_ID, 2)}
    ends = {name: each for name, each in ends.items() if each in ids_of_kind[_CONTROL]}
    before = ["bos_token"] if "bos_token" in ends and config.get("add_bos_token", True) else []
    after = ["eos_token"] if "eos_token" in ends and config.get("add_eos_token") else []
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[
            {"id": name, "ids": [each], "tokens": [texts[each]]} for name, each in ends.items()
        ],
    )
    return backend, {name: texts[each] for name, each in ends.items()}


def _set_spacing(
    backend: tokenizers.Tokenizer,
    normalizer: Mapping[int, Any],
    symbols: list[str],
    config: Mapping[str, Any],
) -> None:
    """`symbols` are never split, nor joined to their neighbours."""
    steps: list[Any] = []
    splits: list[Any] = []
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if character_map := normalizer.get(_CHARACTER_MAP):
        steps.append(normalizers.Precompiled(character_map))
    if normalizer.get(_SQUEEZES_SPACES, True):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if normalizer.get(_ADDS_SPACE, True):
        decoding.append(decoders.Strip(" ", left=1))
        if config.get("legacy") is False:  # such a model saw no space after a special token
            splits.append(pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False))
        else:
            steps.append(normalizers.Prepend(_SPACE))
    if symbols:
        longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        splits.append(pre_tokenizers.Split(Regex(longest_first), "isolated"))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    backend.decoder = decoders.Sequence(decoding)


def _last_values(data: bytes) -> dict[int, Any]:
    return {field: values[-1] for field, values in _message(data).items()}


def _message(data: bytes) -> dict[int, list[Any]]:
    """Field number -> its values: integers, or bytes for all else."""
    fields: dict[int, list[Any]] = {}
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        field, wire_type = divmod(key, 8)
        value: int | bytes
        if wire_type == 0:
            value, at = _varint(data, at)
        else:
            size, at = _varint(data, at) if wire_type == 2 else ({1: 8, 5: 4}[wire_type], at)
            value, at = data[at : at + size], at + size
        fields.setdefault(field, []).append(value)
    return fields


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1
