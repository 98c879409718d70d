"""Reasoning, and a whole turn: its reasoning, text, calls, end and count of reasoning tokens."""

import random
import subprocess
import sys

import llguidance
import pytest
import tokenizers

from sapwood.text.detokenizer import Detokenizer
from sapwood.text.markup import markers_of
from sapwood.text.parts import Content, Message, Reasoning
from sapwood.text.reasoning import REASONING_FORMATS, split_reasoning
from sapwood.text.tools.formats import TOOL_FORMATS
from sapwood.text.tools.formats.objects import HERMES, JSON_ARRAY
from sapwood.text.turn import Calling, TurnFormat, TurnReader
from tests.server.running import environment
from tests.text import samples

QWEN3, R1, GPT_OSS = (REASONING_FORMATS[name] for name in ("qwen3", "deepseek-r1", "gpt-oss"))
TOKENIZER = samples.wrapped(samples.byte_level())
CALL = '<tool_call>{"name": "plant", "arguments": {"kind": "oak"}}</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("names", "text", "expected"),
    [
        ("deepseek-r1 qwen3-thinking step3", "Hm.\n</think>\n\nOak.", ("Hm.", "Oak.")),
        ("deepseek-r1 qwen3 glm45 deepseek-v3", "\n<think>\nHm.</think>Oak.", ("Hm.", "Oak.")),
        ("deepseek-r1", "Hm, </thi", ("Hm, </thi", "")),
        ("qwen3", "<think>Hm", ("Hm", "")),
        ("qwen3", " Oak <think>a</think>\n", ("", " Oak <think>a</think>\n")),
        ("qwen3", "<think></think>Write </think>.", ("", "Write </think>.")),
        ("kimi", "◁think▷Hm.◁/think▷Oak.", ("Hm.", "Oak.")),
        ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>Oak.", ("Hm.", "Oak.")),
        ("gpt-oss", "<|channel|>final<|message|>Oak.", ("", "Oak.")),
    ],
)
def test_a_whole_text_is_split(names, text, expected):
    for name in names.split():
        assert split_reasoning(text, name) == expected


@pytest.mark.parametrize(
    ("layout", "prompt", "begun_turn", "phase"),
    [
        (QWEN3, "user: <think> bot:", "", "free"),
        (QWEN3, "bot: <think>\n", "", "inside"),
        (R1, "bot:", "", "inside"),
        (R1, "bot: <think>\n\n</think>\n\n", "", "past"),
        (GPT_OSS, "<|end|><|start|>assistant", "", "free"),
        (QWEN3, "bot: ", "<think>So", "inside"),
        (QWEN3, "bot: ", "<think>So</think>The", "past"),
        (R1, "bot: ", "The", "past"),
        (R1, "bot: <think>", "So", "inside"),
    ],
)
def test_the_prompt_says_where_the_output_begins(layout, prompt, begun_turn, phase):
    assert layout.phase_after(prompt + begun_turn, begun_turn) == phase


@pytest.mark.parametrize("added", [[], ["<think>", "</think>", "<|channel|>", "<|end|>"]])
@pytest.mark.parametrize(
    ("layout", "phase", "text", "is_admitted"),
    [
        (QWEN3, "free", "", True),
        (QWEN3, "free", "\n<think>a {\n</think>\n\n", True),
        (QWEN3, "free", "a</think>", False),
        (QWEN3, "free", "<think>a</think>b", False),
        (R1, "inside", "a</think>", True),
        (R1, "inside", "<think>a</think>", True),
        (R1, "inside", "a", False),
        (GPT_OSS, "free", f"{ANALYSIS}<|channel|>final<|message|>", True),
        (GPT_OSS, "free", "<|channel|>final<|message|>", True),
        (GPT_OSS, "free", ANALYSIS, False),
    ],
)
def test_a_grammar_admits_reasoning_and_nothing_else(added, layout, phase, text, is_admitted):
    backend = tokenizers.Tokenizer.from_str(samples.byte_level().to_str())
    backend.add_tokens(added)
    tokenizer = samples.wrapped(backend)
    matcher = llguidance.LLMatcher(
        llguidance.LLTokenizer(tokenizer.to_json(), eos_token=samples.EOS),
        layout.preamble(phase, tokenizer.cut_at_added_tokens),
        log_level=0,
    )
    assert not matcher.is_error()
    assert (
        matcher.consume_tokens(*tokenizer.encode([text])) and matcher.is_accepting()
    ) == is_admitted


def test_splitting_imports_nothing_heavy():
    heavy = "{'torch', 'numpy', 'tokenizers', 'jinja2'}"
    code = f"import sys, sapwood.text.reasoning; assert not {heavy} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True, env=environment())


def ids_of(text):
    return TOKENIZER.encode([text])[0]


def parts_of(layout, groups, reason="stop"):
    reader, detokenizer = (
        TurnReader(layout, TOKENIZER),
        Detokenizer(TOKENIZER, skip_special_tokens=False),
    )
    parts = [part for ids in groups for part in reader.add(detokenizer.add(ids), ids)]
    return [*parts, *reader.add("", [], reason)], reader


def outcome(layout, groups, reason="stop"):
    parts, reader = parts_of(layout, groups, reason)
    message = Message.of(parts)
    calls = [(call.name, call.arguments) for call in message.calls]
    reason = "tool_calls" if reason == "stop" and reader.has_called else reason
    return message.reasoning, message.text, calls, reason, reader.num_reasoning_tokens


def test_reasoning_is_split_off_before_calls_are_read():
    thought = f"<think>I could {CALL}</think>"
    layout = TurnFormat(QWEN3, "free", Calling(HERMES, {"plant": {}}))
    assert outcome(layout, [ids_of(thought) + ids_of(f"\nYes.\n{CALL}")]) == (
        *(f"I could {CALL}", "Yes.", [("plant", '{"kind": "oak"}')]),
        *("tool_calls", len(ids_of(thought))),
    )


def test_harmony_reasons_and_then_calls():
    layout = TurnFormat(GPT_OSS, "free", Calling(TOOL_FORMATS["gpt-oss"], {"plant": {}}))
    call = "<|channel|>commentary to=functions.plant <|constrain|>json<|message|>{}"
    assert outcome(layout, [ids_of(ANALYSIS + call)])[:4] == (
        *("Hm.", "", [("plant", "{}")], "tool_calls"),
    )


@pytest.mark.parametrize("name", ["deepseek-r1", "qwen3", "kimi", "gpt-oss"])
def test_any_grouping_of_tokens_gives_the_same_turn(name):
    rng = random.Random(0)
    reasoning = REASONING_FORMATS[name]
    markers = sorted(markers_of(reasoning.states))
    bits = [*markers * 2, *(marker[:3] for marker in markers), CALL, CALL[:30], *" \n森🌲a"]
    for _ in range(300):
        text = rng.choice(["", reasoning.opening]) + "".join(rng.choices(bits, k=rng.randrange(9)))
        layout = TurnFormat(
            reasoning,
            rng.choice(["free", "inside", "past"]),
            rng.choice([None, Calling(HERMES, {"plant": {}})]),
            rng.choice(["early", "whole"]),
        )
        ids, reason = ids_of(text), rng.choice(["stop", "length"])
        whole = outcome(layout, [ids], reason)
        assert outcome(layout, samples.random_chunks(rng, ids), reason) == whole, text
        assert 0 <= whole[-1] <= len(ids)


def test_reasoning_can_be_held_until_it_is_whole():
    groups = [[each] for each in ids_of("red green</think>go")]
    parts, _ = parts_of(TurnFormat(R1, "inside", sends_reasoning="whole"), groups)
    assert parts[0] == Reasoning("red green") and isinstance(parts[1], Content)


def test_a_forced_call_cut_anywhere_is_text_until_it_has_its_name():
    layout = TurnFormat(calling=Calling(JSON_ARRAY, {"plant": {}}, is_forced=True))
    output = JSON_ARRAY.write([("plant", {"kind": "oak"})])
    for end in range(len(output)):
        _, text, _, reason, _ = outcome(layout, [ids_of(output[:end])], "length")
        assert (text, reason) == ("" if '"plant"' in output[:end] else output[:end], "length")


def test_a_stop_inside_the_arguments_is_no_finished_call():
    layout = TurnFormat(calling=Calling(HERMES, {"plant": {}}))
    assert outcome(layout, [ids_of(CALL.partition("oak")[0])])[3] == "stop"
