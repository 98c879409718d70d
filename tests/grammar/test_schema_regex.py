import json
import random
import re
from enum import Enum
from typing import Annotated

import jsonschema
import pytest
from pydantic import BaseModel, Field

from sapwood.srt.constrained import build_regex_from_object
from tests.grammar.schemas import random_schema


class Kind(Enum):
    OAK = "oak"
    ASH = "ash"


class Tree(BaseModel):
    kind: Kind
    rings: Annotated[int, Field(gt=0)]
    note: str | None = None
    sizes: dict[str, float] = {}


def test_a_models_own_json_matches():
    regex = build_regex_from_object(Tree)
    assert regex == build_regex_from_object(json.dumps(Tree.model_json_schema()))
    assert re.fullmatch(regex, '{"kind": "oak", "rings": 120, "sizes": {"height": 3.5}}')
    assert not re.fullmatch(regex, '{"kind": "oak", "rings": 0}')
    assert not re.fullmatch(regex, '{"kind": "oak"}')
    indented = Tree(kind="ash", rings=3, note='a "b"').model_dump_json(indent=2)
    assert re.fullmatch(build_regex_from_object(Tree, r"\s{0,5}"), indented)


def test_integer_bounds_are_exact():
    rng = random.Random(0)
    for _ in range(100):
        low, high = sorted(rng.choices([0, -1, 10, 100, *rng.sample(range(-1200, 1200), 4)], k=2))
        bounds = rng.choice(
            [{"minimum": low}, {"maximum": high}, {"minimum": low, "maximum": high}]
        )
        regex = re.compile(build_regex_from_object({"type": "integer"} | bounds))
        wanted = range(bounds.get("minimum", -1300), bounds.get("maximum", 1300) + 1)
        assert [n for n in range(-1300, 1301) if regex.fullmatch(str(n))] == list(wanted)
        assert not regex.fullmatch("07")


def test_what_the_engine_writes_under_the_regex_suits_the_schema(engine):
    rng = random.Random(1)
    schemas = [random_schema(rng, for_regex=True) for _ in range(30)]
    params = [{"regex": build_regex_from_object(each), "max_new_tokens": 400} for each in schemas]
    for schema, reply in zip(schemas, engine.generate(["a"] * 30, params), strict=True):
        jsonschema.validate(json.loads(reply["text"]), schema)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "number", "minimum": 0}, "minimum"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "email"}, "format"),
        ({"type": "array", "items": {"$ref": "#"}}, r"\$ref"),
    ],
)
def test_what_no_regex_can_say_is_refused_by_name(schema, keyword):
    with pytest.raises(ValueError, match=f"^{keyword}: "):
        build_regex_from_object(schema)
