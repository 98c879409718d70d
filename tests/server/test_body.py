import json
import random

import pytest

from sapwood.protocol.errors import RequestError
from sapwood.server import body


def drawn(rng, depth=0):
    """A value, and how many strings, lists and objects it holds."""
    kind = rng.randrange(4 if depth < 3 else 2)
    if kind < 2:
        return [(7, 0), ("".join(rng.choices('\\"[{a', k=rng.randrange(9))), 1)][kind]
    members = [drawn(rng, depth + 1) for _ in range(rng.randrange(4))]
    values, count = [value for value, _ in members], 1 + sum(count for _, count in members)
    return (values, count) if kind == 2 else (dict(enumerate(values)), count + len(values))


def test_parts_are_counted_exactly_wherever_a_piece_ends(monkeypatch):
    rng = random.Random(0)
    for _ in range(500):
        value, count = drawn(rng)
        raw = json.dumps({"a": value}).encode() + b" " * 200
        monkeypatch.setattr(body, "_PIECE_BYTES", rng.randint(1, 9))
        monkeypatch.setattr(body, "MAX_PARTS", count + 2)
        assert body.parse(raw) == json.loads(raw)
        monkeypatch.setattr(body, "MAX_PARTS", count + 1)
        with pytest.raises(RequestError, match="strings, lists and objects"):
            body.parse(raw)
