import pytest

from sapwood.server.stored.responses.items import items_of, turns_of

PARTS = [{"type": "input_text", "text": "12"}, {"type": "input_text", "text": "34"}]
CALL = {"type": "function_call", "call_id": "a", "name": "plant", "arguments": '{"kind": "o'}


def messages(*items):
    return turns_of(None, items_of(list(items)))


@pytest.mark.parametrize("role", ["system", "developer", "assistant"])
def test_texts_that_become_one_are_kept_apart(role):
    apart = ({"role": role, "content": text} for text in ("12", "34"))
    assert [each["content"] for each in messages(*apart)] == [["12\n\n34"]]
    assert messages({"role": role, "content": PARTS})[0]["content"] == ["12\n34"]
    later = messages({"role": "user", "content": "Hi"}, {"role": role, "content": PARTS})
    assert later[1]["content"] == ["12\n34"]


def test_all_reasoning_is_passed_on():
    thought = {"type": "reasoning", "summary": PARTS[:1], "content": PARTS[1:]}
    assert messages(thought, thought)[0]["reasoning_content"] == "12\n\n34\n\n12\n\n34"


def test_a_call_that_was_cut_short_stays_as_text_unless_it_was_answered():
    cut = CALL | {"status": "incomplete"}
    (turn,) = messages(cut)
    assert turn == {"role": "assistant", "content": ['plant({"kind": "o']}
    cut["arguments"] += 'ak"}'
    turn, _ = messages(cut, {"type": "function_call_output", "call_id": "a", "output": "Done"})
    assert [call["id"] for call in turn["tool_calls"]] == ["a"]
