import json
import random

import pytest

from sapwood.text.parts import Arguments, CallStart, Content, Message
from sapwood.text.tools.free_form import CustomCalls


def unwrapped(pieces):
    calls = CustomCalls({"patch"})
    parts = [CallStart(0, "a", "patch"), *(Arguments(0, each) for each in pieces)]
    return [x for part in parts for x in calls.unwrapped([part], is_last=part is parts[-1])]


def test_any_text_comes_out_however_it_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices('a"\\\n森🌲u}\x01', k=rng.randrange(12)))
        written = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5)
        cuts = sorted(rng.sample(range(len(written)), rng.randrange(len(written))))
        pieces = [written[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert Message.of(unwrapped(pieces)).calls[0].arguments == text


def test_the_text_is_sent_as_it_comes():
    assert [x.text for x in unwrapped(['{"input": "a', "b\\", 'n"}'])[1:]] == ["a", "b", "\n"]


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ('{"patch": "a\\nb"}', "a\nb"),
        ("bare " * 99, "bare " * 99),
        ('{"input": "cut', "cut"),
        ('{"input": "\\d \\u1 \\ud83c!\nb"}', "\\d \\u1 \ufffd!\nb"),
        ('{"a": 1}', '{"a": 1}'),
    ],
)
def test_slips_lose_nothing(written, text):
    assert Message.of(unwrapped(written)).calls[0].arguments == text


def test_other_parts_pass():
    parts = [CallStart(0, "a", "plant"), Arguments(0, '{"input": "a"}'), Content("b")]
    assert list(CustomCalls({"patch"}).unwrapped(parts, is_last=True)) == parts
