"""The vocabulary in a GGUF file, as a tokenizer that gives llama.cpp's ids."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from sapwood.text.vocabularies.character_map import character_map_steps
from sapwood.text.vocabularies.pieces import merges_of
from sapwood.text.vocabularies.word_splits import WORD_SPLITS, WordSplit

_SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # of a token's types
_NAMED = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",  # as the format spells it
    "mask_token": "mask",
}
# For a file that does not name them, by the kind of its vocabulary: the usual text, or else id.
_USUAL = {
    "llama": {"unknown": ("<unk>", 0), "bos": ("<s>", 1), "eos": ("</s>", 2)},
    "bert": {"unknown": ("[UNK]", 100), "bos": ("[CLS]", 101), "seperator": ("[SEP]", 102)},
    "t5": {"unknown": ("<unk>", 2), "eos": ("</s>", 1)},
}
# Of the kind gpt2, yet they join characters as Gemma does. The last does so word by word.
_OF_CHARACTERS = ("gemma4", "granite-embed-multi-311m", "mmbert")
_MASKS_TAKE_SPACES = ("mmbert", "jina-v2-de", "jina-v2-es", "jina-v2-code")
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")  # Phi-3's other tokens take those that follow

Keys = Mapping[str, Any]  # those under tokenizer.ggml, and the model's `name`


def from_gguf(keys: Keys) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and the names of its special tokens."""
    kind = keys.get("model")
    if kind not in _KINDS or not keys.get("tokens"):
        raise ValueError(f"only GGUF vocabularies of the kinds {', '.join(_KINDS)} are read")
    texts, types = keys["tokens"], keys.get("token_type") or [_NORMAL] * len(keys["tokens"])
    if len(types) != len(texts):
        raise ValueError("its tokens and their types differ in number")
    if kind == "bert":
        texts = list(map(_word_piece, texts, types))
    for name, (text, id_) in _USUAL.get(kind, {}).items():
        keys = {f"{name}_token_id": texts.index(text) if text in texts else id_, **keys}
    backend = _KINDS[kind](keys, texts, types)

    is_phi3 = any(mark in str(keys.get("name")).lower() for mark in ("phi-3", "phi3"))
    backend.add_tokens(
        [
            AddedToken(
                text,
                normalized=False,
                special=type != _USER_DEFINED,
                lstrip=text == "<mask>" and keys.get("pre") in _MASKS_TAKE_SPACES,
                rstrip=is_phi3 and text not in _KEEP_SPACES,
            )
            for text, type in zip(texts, types, strict=True)
            if type in (_UNKNOWN, _CONTROL, _USER_DEFINED) and text
        ]
    )
    stated = {name: keys.get(f"{key}_token_id", -1) for name, key in _NAMED.items()}
    ids = {name: id_ for name, id_ in stated.items() if 0 <= id_ < len(texts)}
    backend.post_processor = _framing(keys, ids, texts)
    return backend, {name: texts[id_] for name, id_ in ids.items()}


def _framing(keys: Keys, ids: dict[str, int], texts: list[str]) -> processors.TemplateProcessing:
    kind = keys["model"]
    if kind == "bert":
        single, pair = "bos_token $A sep_token", "bos_token $A sep_token $B:1 sep_token:1"
    else:
        usually = kind == "llama" or (_joins_bytes(keys) and _word_split(keys).adds_bos)
        start = "bos_token" * (kind == "gemma4" or keys.get("add_bos_token", usually))
        end = "eos_token" * keys.get("add_eos_token", kind == "t5")
        between = "sep_token" * keys.get("add_sep_token", kind == "t5")
        single, pair = f"{start} $A {end}", f"{start} $A {end} {between} $B {end}"
    one, two = (
        [x for x in each.split() if x[0] == "$" or x.partition(":")[0] in ids]
        for each in (single, pair)
    )
    special = [{"id": name, "ids": [id_], "tokens": [texts[id_]]} for name, id_ in ids.items()]
    return processors.TemplateProcessing(one, two, special_tokens=special)


def _ids_of(texts: list[str]) -> dict[str, int]:
    return dict(zip(texts, range(len(texts)), strict=True))


def _merges(keys: Keys, ids: dict[str, int]) -> list[tuple[str, str]]:
    """A merge's first piece may itself be a space."""
    pairs = ((each[:at], each[at + 1 :]) for each in keys["merges"] for at in [each.find(" ", 1)])
    return [(a, b) for a, b in pairs if a + b in ids and a in ids and b in ids]


def _joins_bytes(keys: Keys) -> bool:
    return keys["model"] == "gpt2" and keys.get("pre") not in _OF_CHARACTERS


def _word_split(keys: Keys) -> WordSplit:
    if (name := keys.get("pre") or "default") not in WORD_SPLITS:
        raise ValueError(f"its way to split words, {name!r:.40}, is not known")
    return WORD_SPLITS[name]


def _byte_pairs(keys: Keys, texts: list[str], types: list[int]) -> tokenizers.Tokenizer:
    if not _joins_bytes(keys):
        return _character_pairs(keys, texts, types)
    split, ids = _word_split(keys), _ids_of(texts)
    model = models.BPE(ids, _merges(keys, ids), ignore_merges=split.keeps_words)
    backend = tokenizers.Tokenizer(model)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _character_pairs(keys: Keys, texts: list[str], types: list[int]) -> tokenizers.Tokenizer:
    """SentencePiece's, by scores or, in Gemma 4, by a list of merges."""
    ids, has_merges = _ids_of(texts), keys["model"] != "llama"
    if has_merges:
        merges = _merges(keys, ids)
    else:
        scored = zip(texts, keys.get("scores") or [0.0] * len(texts), types, strict=True)
        merges = merges_of({text: -score for text, score, type in scored if type == _NORMAL})
    unknown = texts[keys["unknown_token_id"]] if "unknown_token_id" in keys else None
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    _set_spacing(backend, [], keys.get("add_space_prefix", not has_merges))
    if keys.get("pre") == "mmbert":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE)
    return backend


def _unigram(keys: Keys, texts: list[str], types: list[int]) -> tokenizers.Tokenizer:
    scored = list(zip(texts, keys["scores"], strict=True))
    backend = tokenizers.Tokenizer(models.Unigram(scored, keys["unknown_token_id"], False))
    steps: list[Any] = []
    if character_map := keys.get("precompiled_charsmap"):
        steps += character_map_steps(bytes(each & 255 for each in character_map))
    if keys.get("remove_extra_whitespaces"):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    _set_spacing(backend, steps, keys.get("add_space_prefix", False))
    return backend


def _set_spacing(backend: tokenizers.Tokenizer, steps: list[Any], adds_space: bool) -> None:
    spacing = [*[normalizers.Prepend(_SPACE)] * adds_space, normalizers.Replace(" ", _SPACE)]
    backend.normalizer = normalizers.Sequence([*steps, *spacing])
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*decoding, *[decoders.Strip(" ", left=1)] * adds_space])


def _word_piece(text: str, type: int) -> str:
    """A file marks the pieces that start a word, where BERT marks the others."""
    if text.startswith(_SPACE):
        return text.removeprefix(_SPACE)
    return f"##{text}" if type == _NORMAL else text


def _word_pieces(keys: Keys, texts: list[str], types: list[int]) -> tokenizers.Tokenizer:
    model = models.WordPiece(_ids_of(texts), unk_token=texts[keys["unknown_token_id"]])
    backend, lowers = tokenizers.Tokenizer(model), keys.get("normalizer.lowercase", True)
    strips = keys.get("normalizer.strip_accents", lowers)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowers, strip_accents=strips)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


_KINDS = {
    "gpt2": _byte_pairs,
    "llama": _character_pairs,
    "gemma4": _character_pairs,
    "t5": _unigram,
    "bert": _word_pieces,
}
