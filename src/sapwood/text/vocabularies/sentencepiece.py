"""A SentencePiece `.model` file, as a tokenizer of the `tokenizers` library."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from sapwood.text.vocabularies.character_map import character_map_steps
from sapwood.text.vocabularies.pieces import merges_of

_SPACE = "▁"


def from_sentencepiece(
    data: bytes, config: Mapping[str, Any]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and the names of its special tokens. `config` is tokenizer_config.json."""
    from google.protobuf.message import DecodeError  # few checkpoints need these
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(data)
        kinds, ids_of_kind = ModelProto.SentencePiece, defaultdict(list)
        for token_id, piece in enumerate(model.pieces):
            ids_of_kind[piece.type].append(token_id)
        (unknown_id,) = ids_of_kind[kinds.UNKNOWN]
    except (DecodeError, ValueError):
        raise ValueError("it is no SentencePiece model") from None
    texts = [piece.piece for piece in model.pieces]
    scores = [piece.score for piece in model.pieces]
    control_ids = ids_of_kind[kinds.CONTROL]
    symbols = [texts[each] for each in ids_of_kind[kinds.USER_DEFINED]]

    trainer = model.trainer_spec
    if (
        trainer.model_type not in (trainer.UNIGRAM, trainer.BPE)
        or trainer.treat_whitespace_as_suffix
    ):
        raise ValueError("only unigram and BPE models that put spaces before words are read")
    if trainer.model_type == trainer.UNIGRAM:
        scored = list(zip(texts, scores, strict=True))
        backend = tokenizers.Tokenizer(models.Unigram(scored, unknown_id, trainer.byte_fallback))
    else:
        bpe = models.BPE(
            {text: token_id for token_id, text in enumerate(texts)},
            merges_of({texts[each]: -scores[each] for each in ids_of_kind[kinds.NORMAL]}),
            unk_token=texts[unknown_id],
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=bool(symbols),  # which no merge makes
        )
        backend = tokenizers.Tokenizer(bpe)
    _set_spacing(backend, model.normalizer_spec, symbols, config)
    backend.add_special_tokens([texts[each] for each in (unknown_id, *control_ids)])

    ends = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id}
    ends = {name: each for name, each in ends.items() if each in control_ids}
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
    backend: tokenizers.Tokenizer, normalizer: Any, symbols: list[str], config: Mapping[str, Any]
) -> None:
    """`symbols` are never split, nor joined to their neighbours."""
    steps: list[Any] = []
    splits: list[Any] = []
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if character_map := normalizer.precompiled_charsmap:
        steps += character_map_steps(character_map)
    if normalizer.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if normalizer.add_dummy_prefix:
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
