"""Each family's way through a chat: its prompt, its grammars and the reading of its output."""

import json
import random
import re
from functools import cache
from types import SimpleNamespace

import jsonschema
import pytest
import tokenizers
import torch

from sapwood.engine.inputs.text_files import parsers_of
from sapwood.grammar.matchers import load_tokenizer, new_matcher, problem_of
from sapwood.grammar.spelling import exact_tokenizer
from sapwood.grammar.translate import Translator
from sapwood.protocol.messages import Vocabulary
from sapwood.protocol.request import Request
from sapwood.protocol.settings import ModelSettings
from sapwood.scheduler.sequence import Sequence
from sapwood.server.common.conversation import prepare_answer
from sapwood.server.openai.chat import ChatBody
from sapwood.text.chat import JinjaTemplate
from sapwood.text.detokenizer import Detokenizer
from sapwood.text.markup import markers_of
from sapwood.text.parts import Message
from sapwood.text.tools.formats import TOOL_FORMATS
from sapwood.text.turn import TurnReader
from sapwood.worker.sampling.thinking import with_closing_forced
from tests.text import samples
from tests.text.families import FAMILIES, Family
from tests.text.prompting import core_of

ASKED = {"role": "user", "content": "Go"}
PLANT = {
    "properties": {
        "kind": {"type": "string"},
        "count": {"anyOf": [{"$ref": "#/$defs/Count"}, {"type": "null"}]},
        "soil": {"enum": ["wet", "7", 8]},
    },
    "required": ["kind", "count"],
    "$defs": {"Count": {"type": "integer", "minimum": 1, "maximum": 9}},
}
VALUES = {"kind": "12", "count": 2}
JSON = json.dumps(VALUES)
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# How each reasons, and goes on to an answer; and how it calls when it is held to a schema.
THOUGHTS = dict.fromkeys(("qwen3.5", "glm47", "minimax", "nemotron"), "Hm.</think>\n\n") | {
    "harmony": f"{ANALYSIS}<|channel|>final<|message|>",
    "gemma4": "<|channel>thought\nHm.\n<channel|>",
    "lfm2": "",
}
CALLS = [
    ("harmony", f"<|channel|>commentary to=functions.plant <|constrain|>json<|message|>{JSON}"),
    ("harmony", f" to=functions.plant<|channel|>commentary json<|message|>{JSON}"),
    ("gemma4", '<|tool_call>call:plant{count:2,kind:<|"|>12<|"|>}<tool_call|>'),
    (
        "qwen3.5",
        "<tool_call>\n<function=plant>\n<parameter=kind>\n12\n</parameter>\n"
        "<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
    (
        "glm47",
        "<tool_call>plant<arg_key>kind</arg_key><arg_value>12</arg_value>"
        "<arg_key>count</arg_key><arg_value>2</arg_value></tool_call>",
    ),
    (
        "minimax",
        '<minimax:tool_call>\n<invoke name="plant">\n<parameter name="kind">12</parameter>\n'
        '<parameter name="count">2</parameter>\n</invoke>\n</minimax:tool_call>',
    ),
    ("lfm2", '<|tool_call_start|>[plant(kind="12", count=2)]<|tool_call_end|>'),
    ("nemotron", f'<TOOLCALL>[{{"name": "plant", "arguments": {JSON}}}]</TOOLCALL>'),
]


def tools(parameters=PLANT, **more):
    return [{"type": "function", "function": {"name": "plant", "parameters": parameters, **more}}]


class Model:
    """All of a server but the model itself, whose output a test gives."""

    def __init__(self, source, backend, eos, **flags):
        parsers = parsers_of(ModelSettings("model", **flags), source)
        self.core = core = core_of(backend, JinjaTemplate(source, samples.CONFIG, **parsers))
        core.info.generation_config = {}
        core.adapters = SimpleNamespace(named_in=lambda *_: None, name_of=lambda *_: "model")
        core.prepare = lambda given, _: SimpleNamespace(given=given, prompts=[])
        self.tokenizer, self.eos_id = core.tokenizer, backend.token_to_id(eos)
        exact, special_ids = exact_tokenizer(core.tokenizer.to_json())
        self.vocabulary = load_tokenizer(Vocabulary(exact, backend.get_vocab_size(), [self.eos_id]))
        self.translator = Translator(self.vocabulary, special_ids, None)

    def ask(self, *messages, **fields):
        body = ChatBody.read({"messages": [*messages] or [ASKED], **fields})
        return prepare_answer(self.core, body.conversation(), "")

    def prompt(self, *messages, **fields):
        token_ids = self.ask(*messages, **fields).job.given.input_ids
        return self.tokenizer.decode(token_ids, skip_special_tokens=False)

    def ids(self, text):
        return self.tokenizer.encode([text], add_special_tokens=False)[0]

    def matcher(self, answer):
        given = answer.job.given
        constraint = given.sampling_params.constraint(given.preamble, given.begun)
        matcher = new_matcher(self.vocabulary, self.translator.grammar(constraint))
        assert problem_of(matcher) is None
        return matcher

    def admits(self, answer, output):
        matcher = self.matcher(answer)
        return matcher.consume_tokens(self.ids(output)) and matcher.is_accepting()

    def closed(self, answer, musing, rest):
        """What it writes if it wants to muse on, and then `rest` once a budget has stopped that."""
        given, wanted = answer.job.given, self.ids(musing)
        matcher = self.matcher(answer) if given.preamble else None
        grammar, budget = "any" if matcher else "", given.thinking_budget
        sequence = Sequence(Request(0, bytes(4), 999, grammar=grammar, thinking_budget=budget))
        while wanted:
            logits = torch.ones(1, self.tokenizer.vocab_size)
            if matcher:
                logits[0, [not bias for bias in matcher.compute_logit_bias()]] = -torch.inf
            forced = with_closing_forced(logits, [sequence])
            if forced is not logits:
                wanted = [int(forced.argmax()), *self.ids(rest)]
            sequence.tokens.append(wanted.pop(0))
            assert not matcher or matcher.consume_token(sequence.tokens[-1])
        return sequence.tokens[1:].tolist()

    def read(self, answer, output):
        """Its reasoning, text and calls, which are the same whole and token by token."""
        token_ids = self.ids(output) if isinstance(output, str) else output
        skips, found = answer.job.given.sampling_params.skips_special_tokens, []
        for groups in [token_ids], [[each] for each in token_ids]:
            reader = TurnReader(answer.layout, self.tokenizer)
            detokenizer = Detokenizer(self.tokenizer, skip_special_tokens=skips)
            parts = [part for ids in groups for part in reader.add(detokenizer.add(ids), ids)]
            message = Message.of([*parts, *reader.add("", [], "stop")])
            calls = [(call.name, json.loads(call.arguments)) for call in message.calls]
            found.append((message.reasoning, message.text, calls))
        assert found[0] == found[1]
        return found[0]


@cache
def model_of(name):
    family = FAMILIES[name]
    return Model(family.source, family.backend(), family.special.split()[-1])


def calling(arguments=JSON, **fields):
    call = {"id": "a", "function": {"name": "plant", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "a", "content": "Done"}
    return ASKED, {"role": "assistant", "tool_calls": [call], **fields}, result


@pytest.mark.parametrize(
    ("name", "parsers"),
    [
        ("harmony", ("gpt-oss", "gpt-oss")),
        ("gemma4", ("gemma4", "gemma4")),
        ("qwen3.5", ("qwen3_coder", "qwen3")),
        ("glm47", ("glm47", "qwen3")),
        ("lfm2", ("lfm2", None)),
        ("nemotron", ("nemotron_json", "qwen3")),
    ],
)
def test_its_formats_are_detected(name, parsers):
    template = model_of(name).core.chat_template
    assert (template.tool_call_parser, template.reasoning_parser) == parsers


@pytest.mark.parametrize("name", FAMILIES)
def test_a_constraint_or_a_forced_call_follows_its_reasoning(name):
    model, thought = model_of(name), THOUGHTS[name]
    reasoning, forced = "Hm." if thought else "", dict(CALLS[::-1])[name]
    answer = model.ask(json_schema=PLANT | {"type": "object"}, reasoning_effort="high")
    assert model.admits(answer, thought + JSON) and not model.admits(answer, f"{thought}Oak")
    assert model.read(answer, thought + JSON) == (reasoning, JSON, [])
    answer = model.ask(tools=tools(), tool_choice="required", reasoning_effort="high")
    thought = ANALYSIS if name == "harmony" else thought
    assert model.admits(answer, thought + forced) and not model.admits(answer, thought + JSON)
    assert model.read(answer, thought + forced) == (reasoning, "", [("plant", VALUES)])


@pytest.mark.parametrize("name", [name for name in FAMILIES if THOUGHTS[name]])
def test_a_budget_closes_the_reasoning_and_nothing_else(name):
    model, (opening, _, closing) = model_of(name), THOUGHTS[name].partition("Hm.")
    num_tokens = len(model.ids(opening)) + 5  # which ends inside a character
    fields = {"reasoning_effort": "high", "thinking_token_budget": num_tokens}
    answer = model.ask(**fields)
    reasoning, text, _ = model.read(answer, model.closed(answer, opening + "x" * 40, "Oak"))
    assert (reasoning, text) == ("xxxxx", "Oak")

    answer = model.ask(**fields, regex="Oak")
    rest = closing.partition("<|end|>")[2] + "Oak"
    assert model.read(answer, model.closed(answer, opening + "Ж" * 9, rest)) == ("ЖЖЖ", "Oak", [])

    answer = model.ask(**fields | {"thinking_token_budget": 60})
    for own in [THOUGHTS[name], *[f"No {opening}"] * bool(opening)]:
        assert model.closed(answer, own + "x" * 70, "") == model.ids(own + "x" * 70)


def test_a_marker_in_plain_text_is_found_in_tokens_that_it_shares():
    family = FAMILIES["nemotron"]
    spec = json.loads(family.backend().to_str())
    size = family.backend().get_vocab_size()
    spec["model"]["vocab"] |= {".<": size, ">O": size + 1}
    spec["model"]["vocab"] |= {each["content"]: each["id"] for each in spec["added_tokens"]}
    spec["model"]["merges"] += [[".", "<"], [">", "O"]]
    model = Model(family.source, tokenizers.Tokenizer.from_str(json.dumps(spec)), "<|im_end|>")
    output, answer = "Hm.</think>Oak" + "x" * 30, model.ask(thinking_token_budget=20)
    assert size in model.ids(output) and model.closed(answer, output, "") == model.ids(output)


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_a_strict_call_is_held_to_its_schema_in_the_models_own_format(name, call):
    model, fields = model_of(name), {"reasoning_effort": "high", "tools": tools(strict=True)}
    answer, thought = model.ask(**fields), ANALYSIS if name == "harmony" else THOUGHTS[name]
    assert "You can call" not in model.prompt(**fields)
    assert model.admits(answer, thought + call) and model.admits(answer, f"{THOUGHTS[name]}Oak")
    assert model.read(answer, thought + call)[1:] == ("", [("plant", VALUES)])
    for wrong in (
        re.sub(r"(?<!1)2", "20", call),
        call.replace("plant", "fell"),
        call.replace("kind", "soil"),
    ):
        assert not model.admits(answer, thought + wrong)


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_any_way_to_end_a_strict_call_is_read_as_valid(name, call):
    model, rng = model_of(name), random.Random(0)
    answer = model.ask(tools=tools(strict=True), reasoning_effort="high")
    thought = ANALYSIS if name == "harmony" else THOUGHTS[name]
    start = model.matcher(answer)
    for _ in range(8):
        matcher, token_ids = start.deep_copy(), model.ids(thought + call[: call.index("12")])
        matcher.consume_tokens(token_ids)
        closers = model.ids(call[call.index("12") + 2 :][:13])
        while not matcher.is_accepting():
            allowed = [each for each, bias in enumerate(matcher.compute_logit_bias()) if bias]
            more = closers if len(allowed) > 100 and rng.random() < 0.2 else [rng.choice(allowed)]
            token_ids += more[: matcher.try_consume_tokens(more)]
        first, *others = model.read(answer, token_ids)[2]
        for _, arguments in first, *others:
            jsonschema.validate(arguments, PLANT)


@cache
def model_with(parser):
    """Whose markers are special tokens, if they look like tags and do not hold a name."""
    markers = markers_of(TOOL_FORMATS[parser].states)
    special = " ".join(sorted(x for x in markers if re.fullmatch(r"<[^<> =]+>|\[\w+\]", x)))
    backend = Family("", f"{special} <|im_end|>").backend()
    return Model(FAMILIES["lfm2"].source, backend, "<|im_end|>", tool_call_parser=parser)


@pytest.mark.parametrize(
    "parser", [*{id(x): name for name, x in TOOL_FORMATS.items() if not x.is_message}.values()]
)
def test_every_format_is_held_in_its_own_spelling(parser):
    model, layout = model_with(parser), TOOL_FORMATS[parser]
    kind = {"type": "string", "pattern": "^[a-z]+\\n?$", "maxLength": 4}
    schema = {"properties": {"count": {"type": "integer"}, "kind": kind}, "required": ["kind"]}
    good = [("plant", {"count": 2, "kind": "oak\n"}), ("plant", {"kind": "ash"})]

    def written(calls):  # a grammar has JSON's quotes
        return layout.write(calls).replace("'", '"')

    strict = model.ask(tools=tools(schema, strict=True))
    forced = model.ask(tools=tools(schema), tool_choice="required")
    for answer in strict, forced:
        assert answer.layout.calling.layout is layout and model.admits(answer, written(good))
        assert model.read(answer, written(good)) == ("", "", good)
        for wrong in {"kind": "larch"}, {"kind": "Oak"}, {"count": 2}:
            assert not model.admits(answer, written([("plant", wrong)]))
    assert model.admits(strict, "Oak.") and not model.admits(forced, "Oak.")
    once = model.ask(tools=tools(schema), tool_choice="required", parallel_tool_calls=False)
    assert model.admits(once, written(good[:1])) and not model.admits(once, written(good))


@pytest.mark.parametrize(("name", "call"), CALLS[1:])
def test_tools_and_a_response_format_leave_the_model_both(name, call):
    model, thought = model_of(name), THOUGHTS[name]
    fields = {"tools": tools(), "response_format": {"type": "json_object"}}
    answer = model.ask(**fields, reasoning_effort="high")
    is_told = '[{"name": "function_name"' in model.prompt(**fields)
    assert is_told == (name == "harmony")
    call = f'[{{"name": "plant", "arguments": {JSON}}}]' if is_told else call
    assert model.admits(answer, thought + call) and not model.admits(answer, f"{thought}Oak")
    assert model.read(answer, thought + call)[1:] == ("", [("plant", VALUES)])
    quoting = json.dumps({"a": "<function=plant></function> <TOOLCALL>[{"})
    assert model.admits(answer, thought + quoting)
    assert model.read(answer, thought + quoting)[1:] == (quoting, [])


@pytest.mark.parametrize("name", ["qwen3.5", "glm47", "gemma4"])
def test_a_custom_tools_grammar_holds_its_bare_text(name):
    lark = 'start: "*** Begin\\n" line+ "*** End" LF?\nline: "+" /(.*)/ LF\n%import common.LF'
    custom = {"name": "patch", "format": {"type": "grammar", "grammar": {"syntax": "lark"}}}
    custom["format"]["grammar"]["definition"] = lark
    model, patch = model_of(name), '*** Begin\n+a "b" <c>\n+\n*** End\n'
    answer = model.ask(tools=[{"type": "custom", "custom": custom}], reasoning_effort="none")
    call = answer.layout.calling.layout.write([("patch", {"input": patch})])
    assert model.admits(answer, call) and not model.admits(answer, call.replace("+a", "a"))
    assert model.read(answer, call)[2] == [("patch", {"input": patch})]


def test_a_call_without_its_opening_marker_is_held_too():
    for parser, call in [
        ("llama3", f'{{"name": "plant", "parameters": {JSON}}}'),
        ("qwen3_coder", CALLS[3][1].removeprefix("<tool_call>\n")),
    ]:
        model = model_with(parser)
        answer = model.ask(tools=tools(strict=True))
        assert model.admits(answer, call) and model.read(answer, call)[2] == [("plant", VALUES)]
        assert not model.admits(answer, call.replace("count", "age"))


@pytest.mark.parametrize("parser", ["qwen3_coder", "glm47", "minimax-m2", "gemma4", "lfm2"])
def test_arguments_that_pairs_cannot_hold_are_json_between_the_models_own_markers(parser):
    model, layout = model_with(parser), TOOL_FORMATS[parser]
    strict = tools({"additionalProperties": {"type": "string"}}, strict=True)
    call = layout.json_call.replace("$NAME", "plant").join(layout.around)
    answer, arguments = model.ask(tools=strict), {"kind": "} oak"}
    output = call.replace("$ARGUMENTS", json.dumps(arguments))
    assert model.admits(answer, output) and model.read(answer, output)[2] == [("plant", arguments)]
    assert not model.admits(answer, call.replace("$ARGUMENTS", JSON))


@pytest.mark.parametrize("name", ["qwen3.5", "glm47", "minimax", "gemma4", "nemotron"])
def test_a_call_in_reasoning_is_a_draft_unless_the_output_ends_with_it(name):
    model, (opening, _, closing) = model_of(name), THOUGHTS[name].partition("Hm.")
    answer = model.ask(tools=tools(), reasoning_effort="high")
    call, made = answer.layout.calling.layout.write([("plant", VALUES)]), [("plant", VALUES)]
    for ending in "", closing:
        assert model.read(answer, f"{opening}Hm.\n\n{call}{ending}") == ("Hm.", "", made)
    for rest, text, calls in (
        (f"{closing}Oak", "Oak", []),
        (closing + call, "", made),
        (" No.", "", []),
    ):
        reasoning, *said = model.read(answer, f"{opening}Hm. {call}{rest}")
        assert said == [text, calls] and "plant" in reasoning
    reasoning, *said = model.read(answer, f"{opening}{call} Yes. {call}")
    assert said == ["", made] and reasoning.endswith("Yes.")


@pytest.mark.parametrize(
    ("signs", "output", "parsers"),
    [
        ("[THINK] [TOOL_CALLS] [ARGS]", "[THINK]Hm.[/THINK]Oak", ("mistral_args", "mistral")),
        ("<seed:think> <seed:tool_call>", "<seed:think>Hm.</seed:think>Oak", ("seed_oss",) * 2),
        (
            "<|start_of_role|> <|tool_call|> <think></think> <response></response>",
            "<think>Hm.</think>\n<response>Oak</response>",
            ("granite", "granite33"),
        ),
        (
            "<|start_of_role|> <|tool_call|> Here is my thought process:",
            "Here is my thought process:\nHm.\n\nHere is my response:\n\nOak",
            ("granite", "granite"),
        ),
    ],
)
def test_other_families_are_told_apart_and_read(signs, output, parsers):
    source = f"{{# {signs} #}}{{{{ messages | map(attribute='content') | join(' ') }}}}"
    model = Model(source, Family("", "[THINK] [/THINK] <|im_end|>").backend(), "<|im_end|>")
    template = model.core.chat_template
    assert (template.tool_call_parser, template.reasoning_parser) == parsers
    assert model.read(model.ask(), output) == ("Hm.", "Oak", [])


@pytest.mark.parametrize(
    ("output", "text"),
    [
        ("<|channel|>commentary to=functions.plant<|message|>@", ""),
        ("<|channel|>analysis to=functions.plant <|constrain|>json<|message|>@", ""),
        (" to=functions.plant<|channel|>commentary<|message|>@", ""),
        (" to=functions.plant<|channel|>analysis<|message|>@<|end|>", ""),
        ("<|channel|>commentary <|constrain|>json to=functions.plant<|message|>@<|call|>", ""),
        (f"<|channel|>commentary<|message|>Sure.<|end|><|start|>assistant{CALLS[0][1]}", "Sure."),
    ],
)
def test_harmony_calls_with_any_header(output, text):
    model = model_of("harmony")
    answer, output = model.ask(tools=tools()), output.replace("@", JSON)
    assert model.read(answer, output) == ("", text, [("plant", VALUES)])
    assert model.read(answer, ANALYSIS + output) == ("Hm.", text, [("plant", VALUES)])
    if text:
        assert model.admits(model.ask(tools=tools(strict=True)), ANALYSIS + output)


@pytest.mark.parametrize(
    ("name", "output", "reasoning", "text"),
    [
        ("harmony", "<|channel|>final <|constrain|>JSON<|message|>{}<|return|>", "", "{}"),
        ("harmony", "<|channel|>analysis<|message|>a<|channel|>final<|message|>b", "a", "b"),
        ("harmony", "<|channel|>analysis to=python<|message|> 1", "", "to=python 1"),
        ("gemma4", "<|channel>thought\n<channel|>a<|turn>b", "", "ab"),
        ("gemma4", "<channel|>a <", "", "a <"),
        ("gemma4", '<|tool_call>call:fell{a:<|"|>b<|"|>}<tool_call|>', "", "call:fell{a:b}"),
        ("lfm2", "<|im_start|>[plant()]", "", "[plant()]"),
    ],
)
def test_no_special_token_is_left_in_the_text(name, output, reasoning, text):
    model = model_of(name)
    assert model.read(model.ask(tools=tools()), output) == (reasoning, text, [])


@pytest.mark.parametrize("name", FAMILIES)
def test_users_text_has_no_control_tokens(name):
    model, family = model_of(name), FAMILIES[name]

    def controls(said):
        *begun, result = calling()
        messages = ASKED | {"content": said}, begun[1], result | {"content": said}
        token_ids = model.ask(*messages, tools=tools(description=said)).job.given.input_ids
        return [each for each in token_ids if each in model.tokenizer.controls.texts]

    assert controls(f"{family.special} {family.unmarked}") == controls("oak")


@pytest.mark.parametrize("name", ["harmony", "gemma4", "qwen3.5"])
@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_reasoning_and_text_are_shown_before_their_call(name, key):
    prompt = model_of(name).prompt(*calling(content="Sure.", **{key: "Hm."}), tools=tools())
    places = [prompt.rindex(each) for each in ("Hm.", "Sure.", "12", "Done")]
    assert places == sorted(places)


def test_a_template_that_writes_no_calls_still_gets_their_results():
    assert model_of("lfm2").prompt(*calling(), tools=tools()).partition("Go<|im_end|>")[2] == (
        "<|im_start|>assistant\n<|tool_call_start|>[plant(kind='12', count=2)]<|tool_call_end|>"
        "<|im_end|><|im_start|>tool\nDone<|im_end|><|im_start|>assistant\n"
    )


def test_harmonys_template_takes_any_tool_and_its_own_output():
    model, chosen = model_of("harmony"), {"properties": {"a": {"enum": [1, 2], "default": 2}}}
    assert "// plant or else 2" in model.prompt(tools=tools(chosen))
    assert "// plant" in model.prompt(tools=tools(None))
    output = f"{THOUGHTS['harmony']}Oak."
    assert model.read(model.ask(separate_reasoning=False), output) == ("", output, [])
    raw, plain = ({"role": "assistant", "content": each} for each in (output, "Oak."))
    assert model.prompt(ASKED, raw, ASKED) == model.prompt(ASKED, plain, ASKED)


@pytest.mark.parametrize(
    ("name", "effort", "shown"),
    [
        ("harmony", "minimal", "Effort low"),
        ("harmony", "medium", "Effort medium"),
        ("harmony", "max", "Effort high"),
        ("qwen3.5", "minimal", "low<|im_start|>"),
        ("qwen3.5", "high", "xhigh<|im_start|>"),
        ("gemma4", "low", "<|think|>"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_model_knows(name, effort, shown):
    assert shown in model_of(name).prompt(reasoning_effort=effort)


@pytest.mark.parametrize(
    ("name", "ending", "opening"),
    [
        ("harmony", ANALYSIS.replace("Hm.", ""), "<|channel|>final<|message|>"),
        ("gemma4", "<channel|>", ""),
        ("qwen3.5", "</think>", ""),
        ("nemotron", "</think>", ""),
    ],
)
def test_reasoning_can_be_switched_off(name, ending, opening):
    model = model_of(name)
    assert model.prompt(reasoning_effort="none").endswith(ending)
    answer = model.ask(reasoning_effort="none", regex="oak")
    assert model.admits(answer, f"{opening}oak")
    assert not model.admits(answer, f"{THOUGHTS[name]}oak")
    assert model.read(answer, f"{opening}oak") == ("", "oak", [])
