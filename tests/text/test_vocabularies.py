"""SentencePiece and tiktoken files, against those libraries."""

import base64
import json
import random
from pathlib import Path

import pytest
import sentencepiece
import tiktoken

from sapwood.engine.inputs.text_files import load_text
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.srt.utils.hf_transformers_utils import get_tokenizer
from sapwood.text.vocabularies.pieces import BYTE_OF_CHARACTER
from sapwood.text.vocabularies.tiktoken import KIMI_PATTERN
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


def pieces_by_rank():
    vocabulary = samples.byte_level().get_vocab()
    pieces = sorted(vocabulary, key=vocabulary.get)[3:]
    return [bytes(map(BYTE_OF_CHARACTER.get, piece)) for piece in pieces]


def test_tekken(tmp_path):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    spelled = [base64.b64encode(piece).decode() for piece in pieces_by_rank()]
    sizes = {"default_num_special_tokens": 30, "default_vocab_size": len(spelled) + 20}
    file = {
        "config": {"pattern": r" ?\p{L}+|\p{N}|\s+(?!\S)|[^\p{L}\p{N}]", **sizes},
        "vocab": [{"rank": rank, "token_bytes": each} for rank, each in enumerate(spelled)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(file))
    assert load(tmp_path).encode(["[INST][TOOL_CALLS][SYSTEM_PROMPT]"]) == [[1, 3, 9, 17]]
    listed = ["<unk>", "<s>", "</s>", "[THINK]"]
    file["special_tokens"] = [{"rank": i, "token_str": x} for i, x in enumerate(listed)]
    (tmp_path / "tekken.json").write_text(json.dumps(file))
    oracle = MistralConverter(str(tmp_path / "tekken.json")).converted()
    given, tokenizer = [*texts(), "[INST]red[TOOL_CONTENT][THINK]<SPECIAL_25></s>"], load(tmp_path)
    expected = [[1, *oracle.encode(text, add_special_tokens=False).ids] for text in given]
    assert tokenizer.encode(given) == expected
    assert tokenizer.eos_ids == {2}


def test_kimis_tiktoken_model(tmp_path):
    ranks = {piece: rank for rank, piece in enumerate(pieces_by_rank())}
    lines = [b"%s %d\n" % (base64.b64encode(piece), rank) for piece, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    with pytest.raises(StartupError, match="split words"):
        load(tmp_path)
    added = {"[EOS]": len(ranks) + 1, "<think>": len(ranks) + 7}
    config = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    listed = {id_: {"content": text, "special": text == "[EOS]"} for text, id_ in added.items()}
    config |= {"eos_token": "[EOS]", "added_tokens_decoder": listed}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    oracle = tiktoken.Encoding(
        "kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=added
    )
    given, tokenizer = [*texts(), "<think>red森林Green's 12345[EOS]"], load(tmp_path)
    all_ids = tokenizer.encode(given)
    assert all_ids == [oracle.encode(text, allowed_special="all") for text in given]
    assert tokenizer.decode(all_ids[-1]) == given[-1].removesuffix("[EOS]")


def test_sglangs_get_tokenizer(smollm):
    assert get_tokenizer(str(smollm)).encode("Oaks grow") == load(smollm).encode(["Oaks grow"])[0]


def test_a_tokenizer_json_may_have_any_name(tmp_path):
    samples.byte_level().save(str(tmp_path / "mine.json"))
    assert load(tmp_path / "mine.json").encode(["red"]) == [samples.byte_level().encode("red").ids]


@pytest.mark.parametrize("name", ["a.model", "a.json"])
@pytest.mark.parametrize("content", [b"", b"IQ== 0\nIg== 1\n", b"7", b'{"regular_tokens": []}'])
def test_another_kind_of_file_is_refused_in_one_line(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StartupError, match=rf"\Acannot [^\n]*{name}[^\n]*\Z"):
        load(tmp_path / name)
