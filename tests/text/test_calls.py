"""Tool calls in every format, whole and in any chunking."""

import json
import random

import pytest

from sapwood.protocol.errors import RequestError
from sapwood.text.markup import markers_of
from sapwood.text.parts import Arguments, CallStart, Message
from sapwood.text.reasoning import REASONING_FORMATS
from sapwood.text.tools.declared import Tools
from sapwood.text.tools.formats import TOOL_FORMATS
from sapwood.text.tools.formats.objects import HERMES, JSON_ARRAY
from sapwood.text.tools.reader import CallReader
from sapwood.text.tools.values import FENCE
from tests.text.samples import random_chunks

TYPES = {"kind": "string", "count": "integer", "tags": "array", "wet": "boolean"}
SCHEMAS = {
    "plant": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}},
    "rest": {},
}
LAYOUTS = {**TOOL_FORMATS, "array": JSON_ARRAY}
PLANT = '{"kind": "oak; [ash]", "count": 2}'
BOTH = [("plant", json.loads(PLANT)), ("rest", {})]

# Each is "Sure.", and then the calls of BOTH with one of an undeclared function between them.
OUTPUTS = {
    "hermes": f'Sure.\n<tool_call>\n{{"name": "plant", "arguments": {PLANT}}}\n</tool_call>\n'
    '<tool_call>{"name":"fell","arguments":{"a":1}}</tool_call><tool_call>{"name": "rest"}'
    "</tool_call>",
    "mistral": f'Sure.[TOOL_CALLS] [{{"arguments": {PLANT}, "name": "plant", "id": "name"}}, '
    '{"name": "fell", "arguments": {}}, {"name": "rest", "arguments": {}}]',
    "mistral_args": f"Sure.[TOOL_CALLS]plant[ARGS]{PLANT}[TOOL_CALLS]fell[ARGS]{{}}"
    "[TOOL_CALLS]rest[ARGS]{}",
    "granite": f'Sure.<|tool_call|>[{{"name": "plant", "arguments": {PLANT}}}, '
    '{"name": "fell", "arguments": {}}, {"name": "rest", "arguments": {}}]',
    "seed_oss": "Sure.\n<seed:tool_call>\n<function=plant>\n<parameter=kind>oak; [ash]</parameter>"
    "\n<parameter=count>2</parameter>\n</function>\n<function=fell></function></seed:tool_call>"
    "<seed:tool_call>\n<function=rest>\n</function>\n</seed:tool_call>",
    "llama3": f'Sure.<|python_tag|>{{"type": "function", "name": "plant", "parameters": {PLANT}}};'
    '{"name": "fell", "parameters": {}}; {"name": "rest", "parameters": {}}',
    "pythonic": "Sure. [plant(kind='oak; [ash]', count=2), fell(a=[1, 2]), rest()]",
    "qwen3_coder": "Sure.\n\n<tool_call>\n<function=plant>\n<parameter=kind>\noak; [ash]\n"
    "</parameter>\n<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>\n<tool_call>"
    "<function=fell></function></tool_call><tool_call>\n<function=rest>\n</function>\n</tool_call>",
    "glm45": "Sure.\n<tool_call>plant\n<arg_key>kind</arg_key>\n<arg_value>oak; [ash]</arg_value>\n"
    "<arg_key>count</arg_key><arg_value>2</arg_value>\n</tool_call>\n<tool_call>fell\n</tool_call>"
    "<tool_call>rest</tool_call>",
    "glm47": "Sure.<tool_call>plant<arg_key>kind</arg_key><arg_value>oak; [ash]</arg_value>"
    "<arg_key>count</arg_key><arg_value>2</arg_value></tool_call><tool_call>fell</tool_call>"
    "<tool_call>rest</tool_call>",
    "lfm2": 'Sure.<|tool_call_start|>[plant(kind="oak; [ash]", count=2), fell(a=[1, 2]), rest()]'
    "<|tool_call_end|>",
    "gemma4": 'Sure.<|tool_call>call:plant{kind:<|"|>oak; [ash]<|"|>,count:2}<tool_call|>'
    "<|tool_call>call:fell{a:{b:1}}<tool_call|><|tool_call>call:rest{}<tool_call|>",
    "nemotron_json": f'Sure.\n\n<TOOLCALL>[{{"name": "plant", "arguments": {PLANT}}}, '
    '{"name": "fell", "arguments": {}}, {"name": "rest", "arguments": {}}]</TOOLCALL>\n',
    "minimax-m2": 'Sure.\n<minimax:tool_call>\n<invoke name="plant">\n<parameter name="kind">'
    "oak; [ash]</parameter>\n<parameter name=count>2</parameter>\n</invoke>\n"
    """<invoke name="fell"></invoke><invoke name='rest'>\n</invoke>\n</minimax:tool_call>""",
    "deepseekv31": f"Sure.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>plant<｜tool▁sep｜>{PLANT}"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>fell<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>rest<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseekv3": "Sure.<｜tool▁calls▁begin｜>"
    + "\n".join(
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{text}\n```<｜tool▁call▁end｜>"
        for name, text in [("plant", PLANT), ("fell", "{}"), ("rest", "{}")]
    )
    + "<｜tool▁calls▁end｜>",
    "kimi_k2": "Sure.<|tool_calls_section_begin|>"
    + "".join(
        f"<|tool_call_begin|>functions.{name}<|tool_call_argument_begin|>{text}<|tool_call_end|>"
        for name, text in [("plant:0", PLANT), ("fell:1", "{}"), ("rest:2", "{}")]
    )
    + "<|tool_calls_section_end|>",
    "gpt-oss": "Sure.<|channel|>commentary to=functions.plant <|constrain|>json<|message|>"
    f"{PLANT}<|call|><|channel|>commentary to=functions.fell<|constrain|>json<|message|>{{}}"
    "<|call|><|start|>assistant to=functions.rest<|channel|>commentary json<|message|>{}",
}


def parts_of(name, chunks, **options):
    reader = CallReader(LAYOUTS[name], SCHEMAS, options.pop("max_calls", None))
    parts = [part for chunk in chunks for part in reader.add(chunk)]
    return [*parts, *reader.add("", is_last=True, **options)]


def read(name, *chunks, **options):
    message = Message.of(parts_of(name, chunks, **options))
    return message.text, [(call.name, call.arguments) for call in message.calls]


def parsed(name, *chunks, **options):
    text, calls = read(name, *chunks, **options)
    return text, [(function, json.loads(arguments)) for function, arguments in calls]


def test_every_format_has_a_sample():
    assert {id(TOOL_FORMATS[name]) for name in OUTPUTS} == set(map(id, TOOL_FORMATS.values()))


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_sample_is_read_whole_and_by_the_character(name):
    text, calls = parsed(name, OUTPUTS[name])
    assert parsed(name, *OUTPUTS[name]) == (text, calls) and calls == BOTH
    assert (
        text.startswith("Sure.") and "fell" in text and "plant" not in text and "rest" not in text
    )
    text, calls = parsed(name, OUTPUTS[name], max_calls=1)
    assert calls == BOTH[:1] and "fell" in text and "rest" in text
    starts = [part for part in parts_of(name, [OUTPUTS[name]]) if isinstance(part, CallStart)]
    assert [start.index for start in starts] == [0, 1] and starts[0].id != starts[1].id


@pytest.mark.parametrize("name", [*OUTPUTS, "array"])
def test_what_a_format_writes_it_reads_back(name):
    rng = random.Random(0)
    layout = LAYOUTS[name]
    bits = [*"\"'\\{}[](),;=\n 森🌲", "12", "null", "```", "oak"]
    if layout.pair is None or layout.notation:  # bare text has no way to escape a marker
        bits += sorted(markers_of(layout.states) - {FENCE})

    def text():
        return "".join(rng.choices(bits, k=rng.randrange(6)))

    for _ in range(100):
        values = {"kind": text(), "count": -3, "tags": [text(), {"a": None}], "wet": True}
        calls = [
            ("plant", dict(rng.sample(sorted(values.items()), rng.randrange(5))))
            for _ in range(rng.randint(1, 3))
        ]
        assert parsed(name, *random_chunks(rng, layout.write(calls))) == ("", calls)


@pytest.mark.filterwarnings("ignore:invalid escape")  # pytest undoes the reader's own filter
@pytest.mark.parametrize("name", [*OUTPUTS, "array"])
def test_any_chunking_of_any_text_reads_like_the_whole(name):
    rng = random.Random(1)
    markers = sorted(markers_of(LAYOUTS[name].states) | markers_of(LAYOUTS[name].slips))
    bits = [*markers * 2, *(marker[:-1] for marker in markers), *"\"'\\{}[]:, \n", "plant", "rest"]
    sample = OUTPUTS.get(name) or JSON_ARRAY.write(BOTH)
    for _ in range(300):
        pieces = random_chunks(rng, sample)[: rng.randrange(len(sample))]
        for bit in rng.choices(bits, k=rng.randrange(12)):
            pieces.insert(rng.randint(0, len(pieces)), bit)
        text, is_cut = "".join(pieces), rng.random() < 0.5
        chunks = random_chunks(rng, text)
        assert read(name, *chunks, is_cut=is_cut) == read(name, text, is_cut=is_cut), text


def test_closing_markup_that_is_cut_short_is_no_text():
    output = HERMES.write(BOTH)
    for end in range(output.rindex("}") + 1, len(output)):
        assert read("hermes", output[:end], is_cut=True) == read("hermes", output)


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_call_cut_short_keeps_what_it_has(name):
    output = LAYOUTS[name].write(BOTH)
    for end in range(output.index("oak") + 3, output.index("count") + 5):
        text, ((_, arguments),) = read(name, output[:end], is_cut=True)
        assert not text and "oak" in arguments
    unnamed = output[: output.index("plant") + 3]
    assert read(name, unnamed, is_cut=True) == (unnamed, [])


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_mentioned_marker_and_an_undeclared_call_are_text(name):
    layout = LAYOUTS[name]
    undeclared = layout.write([("fell", {"kind": "ash"})])
    mentions = [f"Write `{marker}` first, like so." for marker in sorted(layout.openers)]
    for text in undeclared, *mentions:
        assert read(name, *text) == (text, [])
        if name != "gpt-oss":  # whose header runs up to the arguments
            assert parsed(name, f"{text}\n{layout.write(BOTH)}") == (text, BOTH)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "minimax-m2"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/a~1zip%20code"}, "90210"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "90210"),
        ({"allOf": [{"$ref": "#/$defs/a~1zip%20code"}]}, "90210"),
        ({"const": "90210"}, "90210"),
        ({"enum": ["90210", 7]}, "90210"),
        ({"type": ["string", "boolean"]}, "90210"),
        ({"pattern": "[0-9]+"}, "90210"),
        ({"type": ["string", "integer"]}, 90210),
        ({"$ref": "#/$defs/loop"}, 90210),
        ({}, 90210),
    ],
)
def test_a_bare_value_has_the_type_of_its_schema(name, schema, value):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "integer"}]}
    shared = {
        "a/zip code": {"type": "string"},
        "loop": loop,
        "all": {"properties": {"zip": schema}},
    }
    for root in shared["all"], {"$ref": "#/$defs/all"}, {"additionalProperties": schema}:
        reader = CallReader(LAYOUTS[name], {"send": root | {"$defs": shared}})
        parts = reader.add(LAYOUTS[name].write([("send", {"zip": "90210"})]), is_last=True)
        assert json.loads(Message.of(parts).calls[0].arguments) == {"zip": value}


def test_arguments_are_sent_as_they_come():
    reader = CallReader(TOOL_FORMATS["hermes"], SCHEMAS)
    start, arguments = reader.add('<tool_call>{"name": "plant", "arguments": {"kind": "o')
    assert (start.name, arguments) == ("plant", Arguments(0, '{"kind": "o'))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[(name, " An oak <tool & [ash\n") for name in [*OUTPUTS, "array"]],
        ("pythonic", "See [a link](here), [1, 2], [plant] and [fell(a=1)]. [It's (so"),
        ("llama3", ' {"name": "Bob", "parameters": {}} is no call'),
        ("array", '[{"name": "Bob"}, 3]\n'),
    ],
)
def test_text_without_calls_comes_back_exactly(name, text):
    assert read(name, *text) == (text, [])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("llama3", f'{{"name": "plant", "parameters": {PLANT}}}', BOTH[:1]),
        ("mistral", f"[TOOL_CALLS]plant[ARGS]{PLANT}[TOOL_CALLS]rest[CALL_ID]a[ARGS]{{}}", BOTH),
        ("hermes", f'<tool_call>{{"name": "plant", "arguments": {json.dumps(PLANT)}}}', BOTH[:1]),
        ("hermes", f'<tool_call>{{"name": "plant", "arguments": {PLANT}</tool_call>', BOTH[:1]),
        ("hermes", f'<tool_call>```json\n{{"name": "plant", "args": {PLANT}}}}}\n```', BOTH[:1]),
        ("pythonic", "[rest(a=true, b=(1, None))]", [("rest", {"a": True, "b": [1, None]})]),
        ("lfm2", f"<|tool_call_start|>{JSON_ARRAY.write(BOTH)}<|tool_call_end|>", BOTH),
        ("lfm2", '<|tool_call_start|>[rest(a="b "c"\n")]', [("rest", {"a": 'b "c"\n'})]),
        (
            "lfm2",
            "<|tool_call_start|>[rest(a='it's the oaks' age (old', b=['don't\\n', 'x' ], c='y')]",
            [("rest", {"a": "it's the oaks' age (old", "b": ["don't\n", "x"], "c": "y"})],
        ),
        ("lfm2", "<|tool_call_start|>[rest(a=['\n'])]", [("rest", {"a": ["\n"]})]),
        ("gemma4", f"<|tool_call>call:plant{PLANT}<tool_call|>", BOTH[:1]),
        (
            "gemma4",
            '<|tool_call>call:rest{<|"|>a:b<|"|>:[{it\'s:None, c d: <|"|>\\n<|"|>}],e:oak}',
            [("rest", {"a:b": [{"it's": None, "c d": "\\n"}], "e": "oak"})],
        ),
        # Parsed, never evaluated. What is no JSON value stays text.
        ("pythonic", "[rest(a=exit(), b=1e999)]", [("rest", {"a": "exit()", "b": "1e999"})]),
    ],
)
def test_other_spellings(name, text, expected):
    assert parsed(name, text) == ("", expected)


KIND, COUNT = "<parameter=kind>\noak; [ash]\n", "<parameter=count>\n2\n"
FUNCTION = f"<function=plant>\n{KIND}</parameter>\n{COUNT}</parameter>\n</function>\n"
QWEN, GLM = f"<tool_call>\n{FUNCTION}</tool_call>", TOOL_FORMATS["glm47"].write(BOTH[:1])
JSON_CALL = f'{{"name": "plant", "arguments": {PLANT}}}'
SLIPS = [
    ("qwen3_coder", f"{FUNCTION}</tool_call>"),
    ("qwen3_coder", FUNCTION),
    ("qwen3_coder", QWEN.replace("</parameter>\n", "", 1)),
    ("qwen3_coder", QWEN.replace("</parameter>\n", "")),
    ("qwen3_coder", FUNCTION.replace("</parameter>\n", "")),
    *[
        ("qwen3_coder", QWEN.replace("</parameter>", garbled))
        for garbled in ("</parameter/>", "</parameter1>", "</parameter")
    ],
    ("qwen3_coder", QWEN.replace("</parameter>\n</function>", "</parameter_function>")),
    ("qwen3_coder", QWEN.replace("=plant", '="plant"')),
    ("qwen3_coder", f"<tool_call>\n{JSON_CALL}\n</tool_call>"),
    ("seed_oss", TOOL_FORMATS["seed_oss"].write(BOTH[:1]).replace("</parameter>", "")),
    ("minimax-m2", TOOL_FORMATS["minimax-m2"].write(BOTH[:1]).replace("</parameter>", "")),
    ("glm45", TOOL_FORMATS["glm45"].write(BOTH[:1]).replace("</arg_value>", "")),
    ("glm47", GLM.replace("<arg_value>", "")),
    ("glm47", GLM.replace("</arg_value>", "")),
    ("glm47", GLM.replace("<arg_key>", "", 1)),
    ("glm47", GLM.replace("plant", "plant</arg_value>")),
    ("glm47", f"<tool_call>plant{PLANT}</tool_call>"),
    ("hermes", f"{JSON_CALL}\n</tool_call>"),
    ("hermes", f"<tools>\n{JSON_CALL}\n</tools>"),
    ("hermes", f"<tool_call>{JSON_CALL.replace('plant', 'functions.plant')}</tool_call>"),
    ("granite", f"[{JSON_CALL}]"),
    ("mistral", f"[TOOL_CALLS][{JSON_CALL}][/TOOL_CALLS]"),
    ("gemma4", 'call:plant{kind:<|"|>oak; [ash]<|"|>,count:2}<tool_call|>'),
]


@pytest.mark.parametrize(("name", "output"), SLIPS)
def test_a_slip_is_forgiven_at_every_split(name, output):
    for cut in range(len(output)):
        assert parsed(name, output[:cut], output[cut:]) == ("", BOTH[:1])
    if name in ("qwen3_coder", "glm47") and output.endswith("</tool_call>"):
        assert parsed(name, *f"Sure.\n{output}\n{output}") == ("Sure.", BOTH[:1] * 2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "Write <function=plant> and then its arguments."),
        ("gemma4", "I call: plant {it} now, or call:plant"),
        ("hermes", '{"name": "Bob"} and <tools> are text'),
    ],
)
def test_what_only_looks_like_a_slip_is_text(name, text):
    assert read(name, *text) == (text, [])


@pytest.mark.parametrize("value", ["a\n</function>\nb", "</tool_call> b", "<parameter=x>\nb"])
def test_a_value_may_hold_tags_that_end_nothing(value):
    calls = [("plant", {"kind": value, "count": 2})]
    assert parsed("qwen3_coder", *TOOL_FORMATS["qwen3_coder"].write(calls)) == ("", calls)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "minimax-m2"])
@pytest.mark.parametrize("value", ["use @ to close", "@", "a@\n@ \n", "@ <b>"])
def test_a_value_may_hold_its_closing_tag(name, value):
    value = value.replace("@", "</arg_value>" if name == "glm45" else "</parameter>")
    calls = [("plant", {"kind": value, "count": 2}), ("plant", {"kind": value})]
    output = LAYOUTS[name].write(calls)
    assert parsed(name, output) == parsed(name, *output) == ("", calls)


@pytest.mark.parametrize(
    ("name", "output", "text", "arguments"),
    [
        ("qwen3_coder", f"<tool_call><function=plant>\n{PLANT}\n</function>", "", PLANT),
        ("qwen3_coder", "<tool_call><function=plant>an oak</function>", "an oak", "{}"),
        ("hermes", '<tool_call>{"name": "plant", ' + PLANT[1:], "", PLANT),
        ("hermes", '<tool_call>{"name": "plant", "arguments" ' + PLANT + "}", "", PLANT),
        ("hermes", '<tool_call>{"name": "plant", "name": "Bob"}', "", '{"name": "Bob"}'),
        ("hermes", '<tool_call>{"a": [1], "name": "plant", "args": {}}', '"a": [1]', "{}"),
        ("llama3", '{"type": "function", "age":3,"name":"plant"}', "", '{"age": 3}'),
        ("pythonic", '[plant("oak; [ash]", 2)]', "", PLANT),
        ("pythonic", '[plant("a=b", wet=True,)]', "", '{"kind": "a=b", "wet": true}'),
        ("pythonic", '[rest("1")]', '"1"', "{}"),
        ("kimi_k2", f"<|tool_call_begin|>functions.plant:0{PLANT}", f"0{PLANT}", "{}"),
    ],
)
def test_what_a_call_holds_out_of_place_is_arguments_or_text(name, output, text, arguments):
    for chunks in [output], output:
        said, ((_, found),) = read(name, *chunks)
        assert (said, found) == (text, arguments)


@pytest.mark.parametrize("name", [*OUTPUTS, "array"])
def test_a_word_is_kept_wherever_in_a_call_it_stands(name):
    output = LAYOUTS[name].write(BOTH)
    for place in range(len(output)):
        for is_cut in False, True:
            text = f"{output[:place]}(Yew!){'' if is_cut else output[place:]}"
            assert "Yew" in str(read(name, text, is_cut=is_cut)), text


def test_reasoning_and_tool_markers_never_begin_with_one_another():
    for layout in [*LAYOUTS.values(), *REASONING_FORMATS.values()]:
        states = {**layout.states, **getattr(layout, "slips", {})}
        for state in *layout.states.values(), *states.values():
            assert not [(a, b) for a in state.moves for b in state.moves if a != b == a[: len(b)]]
            assert {*state.moves.values(), state.otherwise} <= {*states, None}


def tool(**function):
    return {"type": "function", "function": {"name": "plant", **function}}


@pytest.mark.parametrize(
    ("tools", "field"),
    [
        ("plant", "tools"),
        ([tool()] * 1025, "tools"),
        ([{"type": "function"}], "tools[0]"),
        ([tool() | {"type": "web_search"}], "tools[0].type"),
        ([tool(name='a"b')], "tools[0].function.name"),
        ([tool(), tool()], "tools[1].function.name"),
        ([tool(parameters=[])], "tools[0].function.parameters"),
        ([tool(parameters={"type": "string"})], "tools[0].function.parameters"),
        ([tool(strict="yes")], "tools[0].function.strict"),
    ],
)
def test_bad_tools_name_their_field(tools, field):
    with pytest.raises(RequestError) as raised:
        Tools.of(tools)
    assert raised.value.field == field
