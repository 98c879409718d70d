"""Vocabularies of tiktoken's kind, in the files of Grok, Mistral and Kimi."""

from base64 import b64decode
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from sapwood.text.vocabularies.pieces import BYTE_OF_CHARACTER, merges_of

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
# What `word_split` names.
_PATTERNS = {"V1": rf"{_CONTRACTION}|{_BEFORE_A_WORD}\p{{L}}+|\p{{N}}|{_SIGNS_AND_SPACES}"}

# Kimi's is in its folder's code, which never runs. Han characters join no other letters.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_PATTERN = (
    rf"\p{{Han}}+|{_BEFORE_A_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}?"
    rf"|{_BEFORE_A_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|\p{{N}}{{1,3}}|{_SIGNS_AND_SPACES}"
)
_KIMI_CODE = "tokenization_kimi.", "tokenization_moonshot."
_KIMI_SPECIAL_IDS = 256

# Those of a tekken.json that lists none.
_FIRST_TEKKEN_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def from_tiktoken(file: Mapping[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Grok's JSON: the tokenizer, and the names of its special tokens."""
    pattern = file.get("pat_str") or _PATTERNS.get(file.get("word_split", ""))
    if pattern is None:
        raise ValueError("it needs a pat_str, or the word_split V1")
    ranks = {bytes(token["bytes"]): token["token"] for token in file["regular_tokens"]}
    special = {bytes(token["bytes"]).decode(): token["token"] for token in file["special_tokens"]}
    backend = _byte_pairs(pattern, ranks, special)
    backend.add_special_tokens([*special])
    names = {"eos_token": "<|eos|>", "pad_token": "<|pad|>", "sep_token": "<|separator|>"}
    return backend, {name: token for name, token in names.items() if token in special}


def from_tekken(file: Mapping[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The same of Mistral's. Special tokens come first, and the file has more than are used."""
    config = file["config"]
    first, end = config["default_num_special_tokens"], config["default_vocab_size"]
    listed = {each["rank"]: each["token_str"] for each in file.get("special_tokens") or ()}
    listed = listed or dict(enumerate(_FIRST_TEKKEN_TOKENS))
    special = {listed.get(rank, f"<SPECIAL_{rank}>"): rank for rank in range(first)}
    used = file["vocab"][: end - first]
    ranks = {b64decode(each["token_bytes"]): first + each["rank"] for each in used}
    backend = _byte_pairs(config["pattern"], ranks, special)
    backend.add_special_tokens([*special])
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", special["<s>"])]
    )
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    return backend, {name: token for name, token in names.items() if token in special}


def from_ranks(data: bytes, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Kimi's lines of base64 and a rank. The tokens that `config` lists are still to be added."""
    if not any(name in str(config.get("auto_map")) for name in _KIMI_CODE):
        raise ValueError("a tiktoken.model does not say how to split words, and it is not Kimi's")
    ranks = {b64decode(x): int(rank) for x, rank in map(bytes.split, data.strip().splitlines())}
    listed = {each["content"]: int(id_) for id_, each in config["added_tokens_decoder"].items()}
    unnamed = {*range(len(ranks), len(ranks) + _KIMI_SPECIAL_IDS)} - {*listed.values()}
    reserved = {f"<|reserved_token_{id_}|>": id_ for id_ in sorted(unnamed)}
    backend = _byte_pairs(KIMI_PATTERN, ranks, listed | reserved)
    backend.add_special_tokens([*reserved])
    return backend


def _byte_pairs(
    pattern: str, ranks: Mapping[bytes, int], added: dict[str, int]
) -> tokenizers.Tokenizer:
    """`added` are only given their ids here."""
    characters = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
    pieces = {"".join(map(characters.__getitem__, data)): rank for data, rank in ranks.items()}
    backend = tokenizers.Tokenizer(
        models.BPE(pieces | added, merges_of(pieces), ignore_merges=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend
