"""Makes a tokenizer spell forced text exactly.

llguidance tokenizes forced text with the model's tokenizer, and fails if the tokens stand for
other bytes. They would where it normalises, adds a space, or finds a special token's name.
"""

import json
import re

from sapwood.protocol.json import Json


def exact_tokenizer(tokenizer_json: str) -> tuple[str, dict[str, int]]:
    """The new tokenizer.json, with the same ids, and the tokens that are never matched as text."""
    file = json.loads(tokenizer_json)
    spaces = [
        step
        for step in _steps(file["normalizer"], "normalizers")
        if step["type"] == "Replace" and step["pattern"] == {"String": " "}
    ]
    file["normalizer"] = spaces[0] if spaces else None
    file["post_processor"] = None
    for step in _steps(file["pre_tokenizer"], "pretokenizers"):
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = False

    special = [token for token in file["added_tokens"] if _is_special(token)]
    special_ids = {token["content"]: token["id"] for token in special}
    hidden = {name: f"<\0{token_id}>" for name, token_id in special_ids.items()}
    for token in special:
        token["content"] = hidden[token["content"]]
    _rename(file["model"], hidden)
    return json.dumps(file), special_ids


def cut_at_special_tokens(text: str, special_ids: dict[str, int]) -> list[str]:
    """Plain text and special tokens by turns, starting and ending with text."""
    present = sorted((token for token in special_ids if token in text), key=len, reverse=True)
    return re.split("({})".format("|".join(map(re.escape, present))), text) if present else [text]


def _steps(step: Json | None, members: str) -> list[Json]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [inner for each in step[members] for inner in _steps(each, members)]


def _is_special(token: Json) -> bool:
    """By llguidance's rule, which takes in tags such as <think>."""
    name = token["content"]
    return bool(token["special"] or (name.startswith("<") and name.endswith(">")))


def _rename(model: Json, names: dict[str, str]) -> None:
    vocab = model["vocab"]
    if isinstance(vocab, list):  # a unigram model's pieces and scores
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in vocab]
        return
    for name in names.keys() & vocab.keys():
        vocab[names[name]] = vocab.pop(name)
    if unknown := model.get("unk_token"):
        model["unk_token"] = names.get(unknown, unknown)
    if merges := model.get("merges"):
        model["merges"] = [
            [a, b] for a, b in merges if a not in names and b not in names and a + b not in names
        ]
