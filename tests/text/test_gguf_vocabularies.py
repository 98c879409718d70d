"""Vocabularies as GGUF files hold them, against the tokenizers that they were made from."""

import json

import pytest
from tokenizers import Regex
from transformers import AutoTokenizer

from sapwood.engine.inputs.text_files import load_text
from sapwood.models.config import read_config
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.text.vocabularies.word_splits import WORD_SPLITS
from tests.checkpoints import tiny_checkpoint
from tests.models.gguf.writing import VOCABULARY, converted, write

TEXTS = [
    "Hello, world! It's 1234567 o'clock.\n\n\tIndented   text  ",
    " naïve café 日本語 한국어 🌳‍🌲 Ünïcödé",
    "def f(x):\r\n    return x**2  # <|im_end|> [SEP] done",
]


def text_of(folder, **keys):
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return load_text(ModelSettings(write(folder / "v.gguf", keys)))[0]


def listed(tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    return tokens, [3 if id_ in tokenizer.added_tokens_decoder else 1 for id_ in range(len(tokens))]


def test_byte_pairs(tmp_path, smollm):
    theirs = AutoTokenizer.from_pretrained(smollm)
    merges = [" ".join(x) for x in json.loads(theirs.backend_tokenizer.to_str())["model"]["merges"]]
    tokens, types = listed(theirs)
    ours = text_of(
        tmp_path, model="gpt2", pre="smollm", tokens=tokens, token_type=types, merges=merges
    )
    assert ours.encode(TEXTS) == theirs(TEXTS).input_ids
    assert [ours.decode(x, skip_special_tokens=False) for x in ours.encode(TEXTS)] == TEXTS


def test_word_pieces(tmp_path):
    tokens = ["[UNK]", "[CLS]", "[SEP]", "▁oak", "s", "▁!"]
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2}
    ours = text_of(tmp_path, model="bert", tokens=tokens, token_type=[3, 3, 3, 1, 1, 1], **ids)
    assert ours.encode(["Óaks! s"]) == [[1, 3, 4, 5, 0, 2]]


def test_tokens_that_the_file_does_not_name_are_found_by_their_text(tmp_path):
    """XLM-RoBERTa has its </s> where T5 has its <unk>."""
    keys = {"tokens": ["<s>", "<pad>", "</s>", "<unk>", "a"], "token_type": [3, 3, 3, 2, 1]}
    assert text_of(tmp_path, model="t5", scores=[-1.0] * 5, **keys).encode(["a?"]) == [[4, 3, 2]]


def test_deepseek_takes_no_space_before_the_letters_that_it_does_not_list(tmp_path):
    keys = {"tokens": ["Ġ", "ĠĠ"], "merges": ["Ġ Ġ"]}  # so only the spaces get ids
    ours = text_of(tmp_path, model="gpt2", pre="deepseek-llm", **keys)
    assert ours.encode(["  é", "  ж"]) == [[0, 0]] * 2
    assert ours.encode(["  \u0565", "  \u10d4", "  \U0001d465"]) == [[1]] * 3


def test_pairs_by_score_fall_back_to_bytes_and_start_anew_after_a_special_token(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "ab", "▁a"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 6, 6, 1, 1, 1, 1, 1]}
    ours = text_of(tmp_path, **keys, scores=[0.0] * 8 + [-2.0, -1.0])
    assert ours.encode(["abé</s>bab"]) == [[1, 9, 7, 3, 4, 2, 5, 7, 8]]
    assert ours.decode([9, 7, 3, 4]) == "abé"


@pytest.mark.parametrize(
    ("pre", "ids"), [("granite-embed-multi-311m", [5, 4]), ("mmbert", [3, 0, 4])]
)
def test_pairs_of_characters_that_are_listed_as_pairs_of_bytes(tmp_path, pre, ids):
    tokens, merges = ["▁", "a", "b", "▁a", "<0x21>", "a▁"], ["▁ a", "a ▁"]
    ours = text_of(tmp_path, model="gpt2", pre=pre, tokens=tokens, merges=merges)
    assert ours.encode(["a !"]) == [ids]


def test_every_way_to_split_words_compiles_and_another_is_refused(tmp_path):
    assert all(Regex(pattern) for split in WORD_SPLITS.values() for pattern in split.patterns)
    with pytest.raises(StartupError, match=r"'novel', is not known.*--tokenizer-path"):
        text_of(tmp_path, model="gpt2", pre="novel", tokens=["a"], merges=["a a"])


def test_the_template_stops_and_sampling_come_from_the_file_alone(tmp_path):
    metadata, tensors = converted(tiny_checkpoint(tmp_path), "llama")
    (tmp_path / "chat_template.jinja").write_text("{{ another }}")
    file = write(tmp_path / "m.gguf", metadata | {"general.sampling.temp": 0.6}, tensors)
    config, (_, template) = read_config(ModelSettings(file)), load_text(ModelSettings(file))
    assert template.source == VOCABULARY["tokenizer.chat_template"]
    assert (config.eos_token_ids, config.generation_config) == ([255], {"temperature": 0.6})


def test_its_template_runs_in_the_sandbox(tmp_path):
    source = "{{ messages[0].content }}{{ messages.__class__.__mro__[1].__subclasses__() }}"
    file = write(tmp_path / "m.gguf", VOCABULARY | {"tokenizer.chat_template": source})
    with pytest.raises(RequestError, match="unsafe"):
        load_text(ModelSettings(file))[1].render([{"role": "user", "content": "a"}])
