"""Whatever Sapwood wrote it takes back as history, and the next prompt begins as the last did."""

import json
import random
import re
from functools import cache
from itertools import count, pairwise
from os.path import commonprefix

import pytest

from tests.text.agents import AGENTS, MessagesAgent, Stage, run_session
from tests.text.families import FAMILIES, STRICT
from tests.text.test_arranging import SOURCES as ODD
from tests.text.test_arranging import said

SOURCES = {name: family.source for name, family in FAMILIES.items()} | STRICT | ODD
WORD = re.compile(r"W\d+_")
PICTURE = re.compile(r"<[^<>\s]*im(?:age|g)[^<>\s]*>|\[IMG\]")


@cache
def stage_of(name):
    return Stage(SOURCES[name], FAMILIES[name].backend() if name in FAMILIES else None)


def converse(stage, kind, rng, num_turns=5):
    """Each word that was said outside reasoning is in each later prompt, and so is each image."""
    numbers, words, images = count(), set(), []

    def word():
        words.add(text := f"W{next(numbers)}_")
        return text

    def image():
        if rng.random() < 0.2:
            images.append(f"data:image/png;base64,{len(images)}")
            return images[-1]
        return None

    def spoil(output):
        cut = output[: rng.randrange(len(output) + 1)]
        return rng.choice([output, output, output.replace("\\n", "\n"), cut, output[:-22], ""])

    sample = kind("S")
    sample.say("user", "U", "data:image/png;base64,")
    marks_an_image = len(PICTURE.findall(stage.ask(sample, "", "", [])[0]))
    agent = kind(word())
    if rng.random() < 0.2:
        agent.say("assistant", word())
    agent.say("user", word(), image())
    for _ in range(num_turns):
        written = (f"W{next(numbers)}_" for _ in count())
        calls = [("read", {"path": f'{next(written)}\n"森"'}) for _ in range(rng.randrange(4))]
        text = next(written) if not calls or rng.random() < 0.5 else ""
        prompt, shown, reply = stage.ask(agent, "Hm.", text, calls, spoil)
        assert words <= {*WORD.findall(prompt)}, prompt
        assert sorted(shown) == sorted(images)
        assert len(PICTURE.findall(prompt)) == marks_an_image * len(images), prompt

        call_ids, content = agent.take(reply)
        if not (calls and stage.template.probed.text_beside_calls == "reasoning"):
            words.update(WORD.findall(json.dumps(content)))
        answered = rng.sample(call_ids, rng.choice([len(call_ids), rng.randint(0, len(call_ids))]))
        for call_id in answered + ["lost"] * (rng.random() < 0.1):
            agent.report(call_id, *((word(), image()) if rng.random() < 0.9 else (None,)))
        roles = rng.choices(["user", "user", "system", "assistant"], k=rng.randrange(3))
        if roles[-1:] == ["assistant"] or not (roles or answered):
            roles.append("user")
        for role in roles:
            agent.say(role, word(), image() if role == "user" else None)


def reused_share(stage, kind):
    """Of the characters of each prompt, the share that the next one begins with."""
    agent, prompts = kind(""), []

    def ask(*written):
        prompt, _, reply = stage.ask(agent, *written)
        prompts.append(prompt)
        return reply

    run_session(agent, random.Random(0), ask)
    shared = map(commonprefix, pairwise(prompts))
    return sum(map(len, shared)) / sum(map(len, prompts[:-1]))


@pytest.mark.parametrize("num_seeds", [1, pytest.param(40, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", SOURCES)
def test_any_conversation_renders_and_loses_nothing(name, num_seeds):
    for seed in range(num_seeds):
        for kind in AGENTS:
            converse(stage_of(name), kind, random.Random(f"{name}{kind.path}{seed}"))


def test_an_agents_next_prompt_begins_as_its_last():
    """Despite Claude Code's billing header, and a template that would move the system prompt."""
    assert reused_share(stage_of("mistral"), MessagesAgent) > 0.95


def calling(*ids, text=None):
    calls = [{"id": each, "function": {"name": "f", "arguments": "{}"}} for each in ids]
    return said("assistant", text, tool_calls=calls)


def test_results_are_shown_at_once_in_the_order_of_their_calls():
    template = stage_of("plain").template
    expected = "[assistant]<tool_call>{}<tool_call>{}[tool]A[tool]B[user]U"
    a, b, user = *(said("tool", x.upper(), tool_call_id=x) for x in "ab"), said("user", "U")
    for messages in (
        [calling("a", "b"), b, user, a],
        [calling("a"), calling("b"), a, b, user],
        [calling("x", "y"), a, b, user],
        [calling(None, None), said("tool", "A"), said("tool", "B"), user],
    ):
        assert template.render(messages) == expected
    assert template.render([a]) == "[user]<tool_response>\nA\n</tool_response>"


def test_after_a_result_the_user_keeps_a_turn_and_a_system_message_needs_none():
    template = stage_of("mistral").template
    messages = [said("user", "U"), calling("a"), said("tool", None, tool_call_id="a")]
    assert template.render([*messages, said("user", "V")]).endswith("Noted.</s>[INST]V[/INST]")
    assert template.render([*messages, said("system", "S")]).endswith("[RESULT]S[/RESULT]")
