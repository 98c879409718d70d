import pytest

from sapwood.text.messages import call_of
from sapwood.text.tools.formats.objects import HERMES
from sapwood.text.tools.history import with_calls_as_text


def test_a_turn_keeps_the_order_of_its_keys():
    """A template may write a whole turn as JSON, and the prompt must not vary between starts."""
    extras = {f"key{place}": "" for place in range(12)}
    turn = {"role": "assistant", "content": ["Now."], **extras}
    (plain,) = with_calls_as_text([turn | {"tool_calls": [call_of("a", "plant", {})]}], HERMES)
    assert list(plain) == list(turn)
    assert "plant" in plain["content"][-1]


@pytest.mark.parametrize(
    "text", ['{"kind": "o', "[1]", '{"a": NaN}', '{"a": "\\ud800"}', '{"a":' * 99 + "1" + "}" * 99]
)
def test_arguments_that_are_no_object_are_shown_as_they_were_written(text):
    assert call_of("a", "plant", text)["function"]["arguments"] == {"INVALID_JSON": text}


def test_arguments_may_have_a_raw_line_break():
    assert call_of("a", "plant", '{"a": "b\nc"}')["function"]["arguments"] == {"a": "b\nc"}
