"""Nothing that a client sent is dropped or run together, whatever a template has a place for."""

import random
import re

import pytest

from sapwood.protocol.errors import RequestError
from sapwood.text.chat import JinjaTemplate
from tests.text import samples

CALLS = "{% for c in @ %}<tool_call>{{ c.function.arguments | tojson }}{% endfor %}"
TURN = "[{{ m.role }}]{{ m.content }}" + CALLS.replace("@", "m.tool_calls")
FIRST = "{{ messages[0].content if messages[0].role == 'system' }}"


def looping(turn=TURN, condition="true", before=""):
    loop = "{% for m in messages if " + condition + " %}" + turn + "{% endfor %}"
    return "{{ tools | tojson if tools }}" + before + loop


def refusing(condition):
    return "{{ raise_exception('no') if " + condition + " }}" + TURN


OTHERS = "m.role != 'system'"
SOURCES = {
    "plain": looping(),
    "keeps the last system": looping(
        condition=OTHERS,
        before="{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') "
        "| list | last }}",
    ),
    "keeps the first system": looping(condition=OTHERS, before=FIRST),
    "keeps the system only for a question": looping(
        condition=OTHERS, before="{% if messages[-1].role == 'user' %}" + FIRST + "{% endif %}"
    ),
    "keeps the system only inside a question": looping(
        "[{{ m.role }}]{% if m.role == 'user' and loop.first %}" + FIRST + "|{% endif %}" + TURN,
        condition=OTHERS,
    ),
    "runs the system into an answer": looping(
        "{{ '[user]' if m.role != 'assistant' }}{{ m.content }}|"
        + CALLS.replace("@", "m.tool_calls"),
        condition=OTHERS,
        before=FIRST,
    ),
    "runs systems together": looping(
        condition=OTHERS,
        before="{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}",
    ),
    "refuses a late system": looping(refusing("m.role == 'system' and not loop.first")),
    "has no system": looping(refusing("m.role == 'system'")),
    "alternates": looping(
        refusing("m.role != 'tool' and not loop.first and m.role == loop.previtem.role")
    ),
    "drops results": looping(condition="m.role != 'tool'"),
    "drops tools": looping().replace("tools | tojson", "''"),
    "shows one call": looping(TURN.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
}


def template_of(source):
    return JinjaTemplate(source, samples.CONFIG, tool_call_parser="hermes")


def said(role, text, **more):
    return {"role": role, "content": text, **more}


def calling(*keys):
    calls = [{"id": key, "function": {"name": "f", "arguments": {key: 1}}} for key in keys]
    return said("assistant", None, tool_calls=calls)


@pytest.mark.parametrize("name", SOURCES)
def test_every_message_is_shown_once_in_order_and_apart(name):
    rng, template = random.Random(0), template_of(SOURCES[name])
    tools = [{"type": "function", "function": {"name": "f", "description": "Fells"}}]
    for _ in range(60):
        words, messages = (f"W{number}_" for number in range(100)), []
        for role in rng.choices(["system", "developer", "user", "assistant", "call"], k=6):
            if role == "call":
                keys = [next(words), next(words)]
                messages += [said("user", next(words)), calling(*keys)]
                messages += [said("tool", f"R{key}", tool_call_id=key) for key in keys]
            else:
                messages.append(said(role, next(words)))
        text = template.render(messages, tools=tools)
        contents = [each["content"] for each in messages if each["role"] != "tool"]
        found = re.findall(r'(?<![R"])W\d+_', text)
        assert found == [*filter(None, contents)] and "_W" not in text and "Fells" in text
        for key in (each["tool_call_id"] for each in messages if each["role"] == "tool"):
            assert text.index(f'"{key}"') < text.index(f"R{key}")


@pytest.mark.parametrize("name", SOURCES)
def test_a_system_message_is_kept_whoever_speaks_next(name):
    template = template_of(SOURCES[name])
    for others in [], ["assistant"], ["assistant", "user"]:
        messages = [said(role, f"W{place}_") for place, role in enumerate(["system", *others])]
        text = template.render(messages)
        assert re.findall(r"W\d_", text) == [m["content"] for m in messages] and "_W" not in text


def test_a_late_system_message_stays_one_where_it_can_and_is_the_users_elsewhere():
    messages = [said("system", "S"), said("user", "U"), said("system", "L")]
    assert template_of(SOURCES["plain"]).render(messages) == "[system]S[user]U[system]L"
    assert template_of(SOURCES["keeps the last system"]).render(messages) == "S[user]U\n\nL"


def test_results_follow_their_own_calls_where_a_turn_has_one():
    results = [said("tool", key.upper(), tool_call_id=key) for key in "ba"]
    text = template_of(SOURCES["shows one call"]).render([calling("a", "b"), *results])
    assert text == '[assistant]<tool_call>{"a": 1}[tool]A[assistant]<tool_call>{"b": 1}[tool]B'


def test_parts_are_kept_apart():
    parts = [{"type": "text", "text": text} for text in ("12", "", "34", " 5")]
    assert template_of(looping()).render([said("user", parts)]) == "[user]12\n34 5"


def test_names_reach_the_model():
    messages = [said("user", "U", name="Ann"), said("assistant", "A", name="Bot")]
    assert template_of(looping()).render(messages) == "[user]Ann: U[assistant]A"
    assert template_of(looping("({{ m.name }})" + TURN)).render(messages[:1]) == "(Ann)[user]U"
    text = template_of(looping()).render([*messages, said("assistant", "B", name="Owl")])
    assert text.endswith("Bot: A[assistant]Owl: B")


def test_documents_and_the_generation_prompt_are_obeyed_or_refused():
    asked, documents = [said("user", "U")], [{"text": "D"}]
    opening = "{{ documents[0].text if documents }}{{ '>' if add_generation_prompt }}"
    willing = template_of(looping() + opening)
    assert willing.render(asked, documents=documents, add_generation_prompt=False) == "[user]UD"
    assert template_of(looping()).render(asked, add_generation_prompt=False) == "[user]U"
    for field, value in ("documents", documents), ("add_generation_prompt", False):
        with pytest.raises(RequestError, match=f"^{field}: "):
            template_of(looping() + "[assistant]").render(asked, **{field: value})
