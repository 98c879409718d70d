import json
import random

import msgspec
import pytest

from sapwood.protocol.errors import RequestError
from sapwood.server.http import json_pieces
from sapwood.server.http.body import parse


def drawn(rng, depth=0):
    """JSON in which keys repeat, and how many strings, lists and objects it holds."""
    kind = rng.randrange(5 if depth < 4 else 2)
    if kind == 0:
        return rng.choice(["7", "-1.5e3", "null"]), 0
    if kind == 1:
        return json.dumps(
            "".join(rng.choices('\\"[{],é', k=rng.randrange(9))), ensure_ascii=False
        ), 1
    members = [drawn(rng, depth + 1) for _ in range(rng.randrange(5))]
    texts, count = [text for text, _ in members], 1 + sum(count for _, count in members)
    if kind < 4:
        return f"[{', '.join(texts)}]", count
    pairs = [f'"{rng.choice("ab,")}":{text}' for text in texts]
    return f"{{{','.join(pairs)}}}", count + len(texts)


def drawn_bodies(monkeypatch, count):
    rng = random.Random(0)
    for _ in range(count):
        text, num_parts = drawn(rng)
        monkeypatch.setattr(json_pieces, "_PIECE_BYTES", rng.choice([1, 2, 3, 5, 8, 30]))
        yield rng, f'{{"a": {text}}}'.encode().ljust(40), num_parts + 2


def test_values_and_counts_are_exact_wherever_a_piece_ends(monkeypatch):
    for _, raw, num_parts in drawn_bodies(monkeypatch, 400):
        monkeypatch.setattr(json_pieces, "MAX_PARTS", num_parts)
        assert json.dumps(parse(raw)) == json.dumps(json.loads(raw))  # in order, too
        monkeypatch.setattr(json_pieces, "MAX_PARTS", num_parts - 1)
        with pytest.raises(RequestError, match="strings, lists and objects"):
            parse(raw)


def outcome(decode, raw):
    try:
        return decode(raw)
    except ValueError:
        return "refused"


def test_pieces_refuse_just_what_the_whole_would(monkeypatch):
    for rng, raw, _ in drawn_bodies(monkeypatch, 1500):
        for _ in range(rng.randint(1, 2)):
            place = rng.randrange(len(raw.rstrip()) + 1)
            junk = rng.choice([b"", b",", b"]", b"}", b"[", b"{", b'"', b"\\", b":", b",[1,2"])
            raw = raw[:place] + junk + raw[place + rng.randrange(2) :]
        assert outcome(json_pieces.decode, raw) == outcome(msgspec.json.decode, raw), raw


def test_no_one_call_decodes_much_and_an_error_has_its_true_place(monkeypatch):
    sizes, decode = [], msgspec.json.decode
    monkeypatch.setattr(
        msgspec.json, "decode", lambda text: sizes.append(len(text)) or decode(text)
    )
    raw = json.dumps({"input_ids": [list(range(200_000))] * 2}).encode()
    assert parse(raw) == json.loads(raw)
    assert max(sizes) < len(raw) / 10
    with pytest.raises(RequestError, match=rf"byte {len(raw) - 3}\)"):
        parse(raw[:-3] + b"?]]}")


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (rb"a\ud83c", "a\ufffd"),
        (rb"\uDF32\ud83c\ud83c\udf32 \\ud83c", "\ufffd\ufffd🌲 \\ud83c"),
    ],
)
def test_half_of_a_surrogate_pair_is_replaced(written, text):
    assert json_pieces.decode(b'["%b"]' % written) == [text]
