"""A table of replacements, against SentencePiece's own reading of it."""

import random
import unicodedata

import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import normalizers

from sapwood.text.vocabularies.character_map import character_map_steps
from tests.text.test_vocabularies import train

TEXT = "Việt được ёЖ がパ 한국어 ㅋㅋㅠㅠ কোনো ज़रूरी น้ำ آمين مُحَمَّد שָׁלוֹם ﬁ ™️ ｶﾞｲﾄﾞ"
# Marks out of their canonical order, after a composed letter or a replaced one, and after none.
ODD = ["a\u0308\u0323", "\xea\u0323", "\xaa\u0300", "a\xa0\u0301", "\xb2\u200d", "\u0301"]


@pytest.mark.parametrize(
    ("rule", "more"), [("nmt_nfkc", "İ ᾄ"), ("nfkc", "İ ᾄ"), ("nmt_nfkc_cf", "")]
)
def test_it_replaces_as_sentencepiece_does(tmp_path, rule, more):
    theirs, rng = train(tmp_path, normalization_rule_name=rule), random.Random(0)
    spec = ModelProto.FromString(theirs.serialized_model_proto()).normalizer_spec
    ours = normalizers.Sequence(character_map_steps(spec.precompiled_charsmap))
    composed = f"{TEXT} {more}"
    words = [*composed.split(), *unicodedata.normalize("NFD", composed).split(), *ODD]
    for text in *words, *("-".join(rng.choices(words, k=4)) for _ in range(100)):
        assert f"▁{ours.normalize_str(text)}".replace(" ", "▁") == theirs.normalize(text)
