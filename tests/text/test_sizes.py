"""A text is refused for its size without being tokenized whole, and only if it cannot fit."""

import random
from types import SimpleNamespace

import pytest
import tokenizers

from sapwood.engine.inputs import encoding, reading
from sapwood.engine.inputs.encoding import overlong_start
from sapwood.models.checkpoint import TOKENIZER_FILES, Checkpoint
from sapwood.protocol.errors import RequestError
from tests.text import samples
from tests.text.prompting import core_of

UNITS = [" ", "a", "é1", "🌲", "\n", "-", "<|im_end|>", "the oak ", "12"]


@pytest.fixture(scope="module")
def real(smollm):
    folder = Checkpoint(smollm).fetch(TOKENIZER_FILES)
    return samples.wrapped(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))


@pytest.mark.parametrize("unit", UNITS)
def test_little_of_a_huge_text_is_read(real, unit):
    sizes = []

    def encode(texts, **options):
        sizes.extend(map(len, texts))
        return real.encode(texts, **options)

    assert overlong_start(SimpleNamespace(encode=encode), unit * (8_000_000 // len(unit)), 100_000)
    assert sum(sizes) < 100_000


def test_a_text_that_just_fits_is_not_refused(real, monkeypatch):
    monkeypatch.setattr(encoding, "_PIECE_CHARACTERS", 301)
    rng = random.Random(0)
    for tokenizer in real, samples.wrapped(samples.byte_fallback()):
        for _ in range(30):
            units = rng.sample(UNITS, rng.randint(1, 3))
            text = "".join(rng.choice(units) * rng.randint(1, 200) for _ in range(30))
            (token_ids,) = tokenizer.encode([text], add_special_tokens=False)
            assert overlong_start(tokenizer, text, len(token_ids)) is None


def test_texts_that_are_only_counted_share_a_limit(monkeypatch):
    monkeypatch.setattr(reading, "MAX_COUNTED_TOKENS", 30_000)
    core, text = core_of(samples.byte_level(), context=100), "é1" * 5000
    assert len(next(core.encode("prompt", [text], only_counts=True))) == 15_000
    with pytest.raises(RequestError, match="prompt: has over 30000 tokens"):
        core.encode("prompt", [text] * 4, only_counts=True)
