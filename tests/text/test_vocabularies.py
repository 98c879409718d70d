"""SentencePiece and tiktoken files, against those libraries."""

import json
import random
from pathlib import Path

import pytest
import sentencepiece
import tiktoken

from sapwood.engine.inputs.text_files import load_text
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.text.vocabularies.pieces import BYTE_OF_CHARACTER
from tests.text import samples

CORPUS = Path(json.__file__).with_name("decoder.py").read_text().splitlines()
LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}


def load(path):
    return load_text(ModelSettings("model", tokenizer_path=str(path)))[0]


def texts():
    rng = random.Random(0)
    made = [samples.random_text(rng, 9) for _ in range(50)]
    return [*CORPUS[::5], *made, "", " ", "ﬁve ２  ", "a<sep>b <sep> c"]


def train(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=str(folder / "tokenizer"),
        vocab_size=500,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


@pytest.mark.parametrize(
    "options",
    [
        LLAMA,
        LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["<sep>"]},
        {"model_type": "unigram", "user_defined_symbols": ["<sep>"]},
    ],
)
def test_sentencepiece(tmp_path, options):
    oracle = train(tmp_path, **options)
    tokenizer = load(tmp_path / "tokenizer.model")
    assert tokenizer.encode(texts()) == oracle.encode(texts(), add_bos=True)
    assert tokenizer.eos_ids == {oracle.eos_id()}
    if options.get("byte_fallback"):
        assert [tokenizer.decode(ids) for ids in tokenizer.encode(texts())] == texts()


def test_a_folder_with_a_sentencepiece_model_follows_its_config(tmp_path):
    oracle = train(tmp_path, **LLAMA)
    config = {"add_bos_token": False, "add_eos_token": True, "legacy": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<image>": len(oracle)}))
    expected = [*oracle.encode("def"), len(oracle), *oracle.encode("self"), oracle.eos_id()]
    assert load(tmp_path).encode(["def<image> self"]) == [expected]


def test_tiktoken(tmp_path):
    special = {"<unk>": 0, "<|pad|>": 1, "<|eos|>": 2}
    ranks = {
        bytes(map(BYTE_OF_CHARACTER.get, piece)): rank
        for piece, rank in samples.byte_level().get_vocab().items()
        if rank >= len(special)
    }
    file = {
        "regular_tokens": [{"bytes": [*piece], "token": rank} for piece, rank in ranks.items()],
        "special_tokens": [{"bytes": [*s.encode()], "token": i} for s, i in special.items()],
        "pat_str": r" ?\p{L}+|\p{N}|\s+(?!\S)|[^\p{L}\p{N}]",
    }
    (tmp_path / "grove.tok.json").write_text(json.dumps(file))
    oracle = tiktoken.Encoding(
        "grove", pat_str=file["pat_str"], mergeable_ranks=ranks, special_tokens=special
    )
    given = [*texts(), "red<|eos|>"]
    for tokenizer in load(tmp_path / "grove.tok.json"), load(tmp_path):
        all_ids = tokenizer.encode(given)
        assert all_ids == [oracle.encode(text, allowed_special="all") for text in given]
        assert [tokenizer.decode(ids, skip_special_tokens=False) for ids in all_ids] == given
        assert tokenizer.eos_ids == {2}


def test_a_tokenizer_json_may_have_any_name(tmp_path):
    samples.byte_level().save(str(tmp_path / "mine.json"))
    assert load(tmp_path / "mine.json").encode(["red"]) == [samples.byte_level().encode("red").ids]


@pytest.mark.parametrize("name", ["a.model", "a.json"])
@pytest.mark.parametrize("content", [b"", b"IQ== 0\nIg== 1\n", b"7", b'{"regular_tokens": []}'])
def test_another_kind_of_file_is_refused_in_one_line(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StartupError, match=rf"\Acannot [^\n]*{name}[^\n]*\Z"):
        load(tmp_path / name)
