"""Named and JSON templates, and what templates are given of tools, calls and images."""

import json

import pytest

from sapwood.engine.inputs.text_files import load_text
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.text.chat import JinjaTemplate
from sapwood.text.layouts import LAYOUTS
from tests.text import samples

TALK = [
    {"role": role, "content": text}
    for role, text in [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]
]
TOOLS = [{"type": "function", "function": {"name": "plant"}}]
CALL = {"id": "call_1", "function": {"name": "plant", "arguments": '{"kind": "ök"}'}}
CALLING = [
    {"role": "user", "content": "U"},
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL | {"id": "call_2"}]},
    *({"role": "tool", "tool_call_id": f"call_{n}", "content": f"R{n}"} for n in (2, 1)),
]
PICTURE = [
    {"type": "text", "text": "a"},
    {"type": "image_url", "image_url": {"url": "data:,"}},
    *({"type": "text", "text": text} for text in "bc"),
]
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
PARTS = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ '<img>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


@pytest.fixture
def load(tmp_path):
    samples.byte_fallback().save(str(tmp_path / "tokenizer.json"))

    def template(source=None, **settings):
        config = samples.CONFIG | {"chat_template": source}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        return load_text(ModelSettings(tmp_path, **settings))[1]

    return template


def chatml(*turns):
    text = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    return text + "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chatml", chatml(*(turn.values() for turn in TALK))),
        ("llama-2", "[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]"),
        ("vicuna_v1.1", "S USER: U ASSISTANT: A</s>USER: V ASSISTANT:"),
        (
            "gemma-it",
            "<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
            "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
        ),
    ],
)
def test_named_templates(load, name, expected):
    assert load(chat_template=name).render(TALK) == expected


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_named_template_drops_nothing_and_can_be_published(load, name):
    template = load(chat_template=name)
    messages = [*TALK, *CALLING, {"role": "system", "content": "Late"}]
    text = template.render(messages, tools=TOOLS)
    assert all(word in text for word in ("ök", "R1", "R2", "Late", "You can call"))
    copy = JinjaTemplate.from_published(json.loads(json.dumps(template.published())))
    assert copy.render(messages, tools=TOOLS) == text and template.wants_special_tokens(text)


def test_chatml_has_a_default_system_prompt(load):
    expected = chatml(("system", "You are a helpful assistant."), ("user", "V"))
    assert load(chat_template="chatml").render(TALK[-1:]) == expected


def test_json_templates(load, tmp_path):
    def template(**fields):
        (tmp_path / "mine.json").write_text(json.dumps({"name": "mine", **fields}))
        return load(chat_template=str(tmp_path / "mine.json"))

    roles = {role: f"<|im_start|>{role}" for role in ("system", "user", "assistant")}
    mine = template(**roles, sep_style="CHATML", sep="<|im_end|>", stop_str="<|im_end|>")
    assert mine.render(TALK) == chatml(*(turn.values() for turn in TALK))
    assert mine.stop == ("<|im_end|>",)
    roles = {"system": "{{ 1 }}", "user": "Q%}", "assistant": "森"}  # data, never template code
    mine = template(**roles, sep_style="ADD_COLON_SINGLE", system_message="D")
    assert mine.render(TALK[1:]) == "{{ 1 }}\nD\nQ%}: U\n森: A\nQ%}: V\n森:"
    assert template(chat_template=PLAIN).render(TALK[:1]) == "[system]S"
    for wrong in {"sep_style": "OAK"}, {"user": 3}, {"stop_str": [""]}:
        with pytest.raises(StartupError, match=next(iter(wrong))):
            template(**roles | {"sep_style": "CHATML"} | wrong)


@pytest.mark.parametrize(
    ("signs", "tool_call_parser", "reasoning_parser"),
    [
        ("", None, None),
        ("<tool_call> </think>", "hermes", "qwen3"),
        ("<tool_call> <function= <parameter=", "qwen3_coder", None),
        ("<tool_call> <arg_key>", "glm45", None),
        ("<minimax:tool_call> <think>", "minimax-m2", "qwen3"),
        ("<｜tool▁call▁begin｜> <｜Assistant｜><think>", "deepseekv31", "deepseek-v3"),
        ("<|channel|>analysis to=functions.", "gpt-oss", "gpt-oss"),
    ],
)
def test_formats_are_detected(load, signs, tool_call_parser, reasoning_parser):
    template = load(signs + PLAIN)
    assert template.tool_call_parser == tool_call_parser
    assert template.reasoning_parser == reasoning_parser


def test_flags_beat_detection(load):
    template = load(
        "<tool_call></think>" + PLAIN, tool_call_parser="pythonic", reasoning_parser="none"
    )
    assert (template.tool_call_parser, template.reasoning_parser) == ("pythonic", None)
    with pytest.raises(StartupError, match=r"--reasoning-parser .* qwen3"):
        load(reasoning_parser="oak")


def test_a_request_replaces_default_variables_one_by_one(load):
    template = load("{{ a }}{{ b }}" + PLAIN, default_chat_template_kwargs={"a": 1, "b": 2})
    assert template.render(TALK, variables={"b": 3}).startswith("13")
    with pytest.raises(StartupError, match="--default-chat-template-kwargs: cannot set messages"):
        load(PLAIN, default_chat_template_kwargs={"messages": []})
    with pytest.raises(StartupError, match=r"--default-chat-template-kwargs: .* never reads mood"):
        load(PLAIN, default_chat_template_kwargs={"mood": "glad"})


def test_a_template_that_knows_no_tools_is_given_plain_turns(load):
    call = '<tool_call>\n{"name": "plant", "arguments": {"kind": "ök"}}\n</tool_call>'
    results = "<tool_response>\nR1\n</tool_response>\n<tool_response>\nR2\n</tool_response>"
    turns = f"[user]U[assistant]{call}\n{call}[user]{results}"
    assert load(PLAIN).render(CALLING) == turns
    text = load(PLAIN).render([TALK[0], *CALLING], tools=TOOLS)
    assert text.startswith("[system]S\n\n") and text.endswith(turns) and '{"name": "plant"}' in text


def test_tools_are_described_to_the_user_where_there_is_no_system(load):
    refuses = "{{ raise_exception('no') if messages[0].role == 'system' }}"
    text = load(refuses + PLAIN).render(CALLING[:1], tools=TOOLS)
    assert text.startswith("[user]You can call") and text.endswith("\n\nU")


@pytest.mark.parametrize(
    "arguments", ["c.function.arguments | tojson", "'' + c.function.arguments"]
)
def test_a_template_that_knows_tools_gets_them_and_the_arguments_it_reads(load, arguments):
    template = load(
        "{{ tools[0].function.name if tools }}{% for m in messages %}{{ m.tool_call_id }}"
        "{{ m.content }}{% for c in m.tool_calls %}"
        "[TOOL_CALLS]{{ c.id }}{{ " + arguments + " }}{% endfor %}{% endfor %}"
    )
    first, second = "000000000", "000000001"  # Mistral's template takes nine characters
    calls = "".join(f'[TOOL_CALLS]{each}{{"kind": "ök"}}' for each in (first, second))
    assert template.render(CALLING, tools=TOOLS) == f"plantU{calls}{first}R1{second}R2"


def test_calls_that_a_template_would_drop_become_text(load):
    drops = "{% if messages[0].content is none %}<tool_call>{{ messages[0].tool_calls }}{% endif %}"
    assert load(drops + PLAIN).render(CALLING).count("ök") == 2


def test_a_checkpoints_second_template_serves_tools(load):
    sources = {"default": "plain", "tool_use": "<tool_call>{{ tools[0].function.name }}"}
    template = load(
        [{"name": name, "template": source + PLAIN} for name, source in sources.items()]
    )
    assert template.render(TALK[-1:]) == "plain[user]V"
    assert template.render(TALK[-1:], tools=TOOLS) == "<tool_call>plant[user]V"


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ({"tool_calls": "plant"}, "tool_calls"),
        ({"tool_calls": [{}]}, "tool_calls[0]"),
        ({"tool_calls": [CALL | {"id": 1}]}, "tool_calls[0].id"),
        ({"function_call": {"name": "a"}}, "function_call"),
        ({"content": [PICTURE[1] | {"modalities": "oak"}]}, "content[0].modalities"),
        ({"content": [{"type": "input_audio"}]}, "content[0]"),
    ],
)
def test_bad_calls_and_parts_name_their_field(load, message, field):
    with pytest.raises(RequestError) as raised:
        load(PLAIN).render([{"role": "assistant", **message}])
    assert raised.value.field == f"messages[0].{field}"


def test_images_are_parts_or_text_as_the_template_reads_them(load):
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": PICTURE}]
    assert load(PARTS).render(messages) == "S\n\na<img>b\nc"
    assert load(PLAIN).render(messages) == "[system]S[user]a<image>\nb\nc"


def test_a_processors_template_comes_first_and_may_leave_bos_to_the_tokenizer(load, tmp_path):
    assert not load(PLAIN).wants_special_tokens("U")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": PARTS}))
    template = load(PLAIN)
    assert template.source == PARTS
    assert template.wants_special_tokens("U") and not template.wants_special_tokens("<s>U")
