import json
import random

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from sapwood.models.checkpoint import TOKENIZER_FILES, Checkpoint
from sapwood.protocol.errors import StartupError
from sapwood.text.detokenizer import Detokenizer
from sapwood.text.tokenizer import Tokenizer
from tests.text import samples


def load(folder):
    return Tokenizer.load(folder, Checkpoint(str(folder)).tokenizer_files().config)


@pytest.fixture(scope="module")
def smollm_folder(smollm):
    return Checkpoint(smollm).fetch(TOKENIZER_FILES)


def streamed(tokenizer, chunks, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip_special_tokens)
    return [*map(detokenizer.add, chunks), detokenizer.flush()]


def test_ids_follow_the_file(smollm_folder):
    rng = random.Random(0)
    texts = ["", "    42", "<|im_start|>user", *(samples.random_text(rng, 30) for _ in range(50))]
    expected = PreTrainedTokenizerFast.from_pretrained(smollm_folder)(texts).input_ids
    assert load(smollm_folder).encode(texts) == expected


@pytest.mark.parametrize("skip", [True, False])
def test_any_byte_level_ids_stream_as_they_decode_whole(smollm_folder, skip):
    rng = random.Random(1)
    small = samples.wrapped(samples.byte_level())
    for tokenizer, vocab_size in (small, 330), (load(smollm_folder), 49152):
        for _ in range(300):
            ids = [rng.randrange(rng.choice([300, vocab_size])) for _ in range(20)]
            pieces = streamed(tokenizer, samples.random_chunks(rng, ids), skip)
            assert "".join(pieces) == tokenizer.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("backend", [samples.byte_level, samples.byte_fallback])
@pytest.mark.parametrize("skip", [True, False])
def test_an_output_continues_its_prompt_in_whole_characters(backend, skip):
    rng = random.Random(2)
    tokenizer = samples.wrapped(backend())
    (prompt,) = tokenizer.encode(["the"])
    for _ in range(300):
        (ids,) = tokenizer.encode([samples.random_text(rng, 12)], add_special_tokens=False)
        ids.append(samples.EOS)
        text = "".join(streamed(tokenizer, samples.random_chunks(rng, ids), skip))
        before = tokenizer.decode(prompt, skip_special_tokens=skip)
        assert before + text == tokenizer.decode(prompt + ids, skip_special_tokens=skip)
        assert "\ufffd" not in text


def test_broken_fallback_bytes_do_not_depend_on_chunking():
    rng = random.Random(3)
    tokenizer = samples.wrapped(samples.byte_fallback())
    for _ in range(300):
        data = rng.randbytes(12)
        ids = [3 + byte for byte in data]
        pieces = streamed(tokenizer, samples.random_chunks(rng, ids))
        assert "".join(pieces) == data.decode(errors="replace")


@pytest.mark.parametrize("backend", [samples.byte_level, samples.byte_fallback])
def test_a_token_that_is_part_of_a_character_has_its_true_bytes(backend):
    tokenizer = samples.wrapped(backend())
    (ids,) = tokenizer.encode(["🦉"], add_special_tokens=False)
    assert [tokenizer.token_bytes(each) for each in ids[-4:]] == [
        b"\xf0",
        b"\x9f",
        b"\xa6",
        b"\x89",
    ]
    assert tokenizer.token_text(ids[-1]) == "\ufffd"


def test_words_keep_their_spaces_without_a_decoder():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "oak": 1, "ash": 2}, "?"))
    assert "".join(streamed(Tokenizer(backend, {}), [[1], [2, 1]])) == " oak ash oak"


def test_the_files_own_truncation_is_turned_off(tmp_path):
    backend = tokenizers.Tokenizer.from_str(samples.byte_level().to_str())
    backend.enable_truncation(3)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert len(load(tmp_path).encode(["🦉🦉"])[0]) == 8


def test_tokens_listed_only_in_the_config_are_added(tmp_path):
    samples.byte_level().save(str(tmp_path / "tokenizer.json"))
    new_id = samples.byte_level().get_vocab_size()
    config = {
        "eos_token": {"content": "</s>"},
        "added_tokens_decoder": {new_id: {"content": "<|eom_id|>", "special": True}},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load(tmp_path)
    assert tokenizer.encode(["<|eom_id|>"]) == [[new_id]]
    assert tokenizer.eos_ids == {samples.EOS, new_id}
    assert new_id in tokenizer.special_ids


def test_older_files_load_through_transformers(tmp_path):
    samples.byte_level().model.save(str(tmp_path))
    config = {"tokenizer_class": "GPT2Tokenizer", "unk_token": "<unk>", **samples.CONFIG}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load(tmp_path)
    (ids,) = tokenizer.encode(["red 森🌲"])
    assert ids == samples.byte_level().encode("red 森🌲").ids
    assert "".join(streamed(tokenizer, [[*ids, samples.EOS]])) == "red 森🌲"


@pytest.mark.parametrize("file", ["README.md", "tokenizer.json", "tokenizer_config.json"])
def test_a_missing_or_broken_tokenizer_is_one_line(tmp_path, file):
    (tmp_path / file).write_text("{")
    with pytest.raises(StartupError, match=r"\Acannot [^\n]*\Z"):
        load(tmp_path)
