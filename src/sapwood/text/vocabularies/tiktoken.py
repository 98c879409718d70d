"""A tiktoken vocabulary in JSON, as Grok's checkpoints have it."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from sapwood.text.vocabularies.pieces import BYTE_OF_CHARACTER, merges_of

# What `word_split` names.
_PATTERNS = {
    "V1": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
}


def from_tiktoken(file: Mapping[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and the names of its special tokens."""
    pattern = file.get("pat_str") or _PATTERNS.get(file.get("word_split", ""))
    if pattern is None:
        raise ValueError("it needs a pat_str, or the word_split V1")
    characters = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
    ranks = {
        "".join(map(characters.__getitem__, token["bytes"])): token["token"]
        for token in file["regular_tokens"]
    }
    special = {bytes(token["bytes"]).decode(): token["token"] for token in file["special_tokens"]}

    backend = tokenizers.Tokenizer(
        models.BPE(ranks | special, merges_of(ranks), ignore_merges=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*special])
    names = {"eos_token": "<|eos|>", "pad_token": "<|pad|>", "sep_token": "<|separator|>"}
    return backend, {name: token for name, token in names.items() if token in special}
