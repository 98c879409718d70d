"""Tool calls, reasoning and `response_format`, through OpenAI's own SDK."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer

from tests.checkpoints import tiny_checkpoint
from tests.server.replies import CHAT, COMPLETIONS, MESSAGES, PROMPTS, roughly
from tests.server.running import Server

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for message in messages %}{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}{% endfor %}{{ '<think>' if is_eager }}"
    "{{ '<think></think>' if enable_thinking is false and not is_eager }}"
)
END = "<|im_end|>"
THOUGHT = ["<think>", " Well", " so", "</think>"]
CALL = [
    "<tool_call>",
    '{"name": "plant", "arguments": ',
    '{"kind": "',
    "oak",
    '"}}',
    "</tool_call>",
]
KIND = {"enum": ["oak", "ash"]}


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


def one_of(definition):
    """Two tools' definitions share a name, and must not be mixed up."""
    properties = {"kind": {"$ref": "#/$defs/Kind"}}
    return {"properties": properties, "required": ["kind"], "$defs": {"Kind": definition}}


TOOLS = [tool("plant", parameters=one_of(KIND)), tool("water", parameters=one_of({"const": 7}))]


class Tree(pydantic.BaseModel):
    kind: Literal["oak", "ash"]
    is_tall: bool


@pytest.fixture(scope="module")
def thinker(tmp_path_factory, smollm):
    """Its logits are all 0, so that biases alone say what it wants to write."""
    folder = tmp_path_factory.mktemp("thinker")
    tiny_checkpoint(folder, tokenizer_from=smollm, vocab_size=49_160)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([CALL[0], CALL[-1]])
    tokenizer.add_tokens([AddedToken(t, normalized=False) for t in (*THOUGHT[::3], *CALL[1:3])])
    tokenizer.add_tokens([AddedToken(CALL[4], normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][:] = 0
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    def wanting(*script):
        # Each token outbids the next, until it is written and its penalty puts it behind them all.
        ids = [token_id for each in script for token_id in tokenizer.encode(each).ids]
        assert len(set(ids)) == len(ids) < 20
        biases = {str(token_id): 100 - place / 10 for place, token_id in enumerate(ids)}
        return {"logit_bias": biases, "presence_penalty": 2}

    preferred = json.dumps({"temperature": 0, "max_new_tokens": 60})
    flags = ["--preferred-sampling-params", preferred, "--enable-return-hidden-states"]
    with Server(folder, *flags, "--enable-priority-scheduling") as server:
        server.wanting = wanting
        yield server
        server.assert_unharmed()


def summary(reply):
    (choice,) = reply.choices
    message = choice.message
    return {
        "reasoning": getattr(message, "reasoning_content", None),
        "content": message.content or None,
        "calls": [(c.function.name, c.function.arguments) for c in message.tool_calls or ()],
        "finish": choice.finish_reason,
        "reasoning_tokens": reply.usage.completion_tokens_details.reasoning_tokens,
    }


def chat(server, messages=MESSAGES, **fields):
    """Checks that the SDK puts the stream together as the plain reply."""
    request = {"model": "any", "messages": messages, "extra_body": fields}
    plain = summary(server.openai.chat.completions.create(**request))
    options = {"stream_options": {"include_usage": True}}
    with server.openai.chat.completions.stream(**request, **options) as stream:
        assert summary(stream.until_done().current_completion_snapshot) == plain
    return plain


def test_a_turn_reasons_speaks_and_calls(thinker):
    script = thinker.wanting(*THOUGHT, " Yes", *CALL, END)
    assert chat(thinker, tools=TOOLS, **script) == {
        "reasoning": "Well so",
        "content": "Yes",
        "calls": [("plant", '{"kind": "oak"}')],
        "finish": "tool_calls",
        "reasoning_tokens": 4,
    }
    choices = thinker.post(CHAT, messages=MESSAGES, tools=TOOLS, n=2, **script)["choices"]
    assert len({choice["message"]["tool_calls"][0]["id"] for choice in choices}) == 2


def test_a_forced_call_follows_thinking_that_was_cut_at_its_budget(thinker):
    message = thinker.post(
        "/v1/messages",
        messages=MESSAGES,
        max_tokens=60,
        thinking={"type": "enabled", "budget_tokens": 2},
        tools=[{"name": "water", "input_schema": one_of({"const": 7})}],
        tool_choice={"type": "tool", "name": "water"},
        **thinker.wanting(*THOUGHT),
    )
    thought, call = message["content"]
    assert (thought["thinking"], call["input"]) == ("Well", {"kind": 7})
    assert message["stop_reason"] == "tool_use"


@pytest.mark.parametrize(
    ("fields", "num_thought"),
    [({"thinking_token_budget": 3}, 4), ({"reasoning_effort": "high"}, 15), ({}, 20)],
)
def test_endless_reasoning_leaves_room_for_each_answer(thinker, fields, num_thought):
    endless = thinker.wanting(" so") | {"presence_penalty": 0}
    fields = fields | endless | {"chat_template_kwargs": {"is_eager": True}}
    reply = thinker.post(CHAT, messages=MESSAGES, n=2, logprobs=True, max_tokens=20, **fields)
    assert reply["usage"]["reasoning_tokens"] == 2 * num_thought
    for choice in reply["choices"]:
        assert choice["message"]["content"].count("so") == 20 - num_thought
        assert len(choice["logprobs"]["content"]) == 20
    reply = thinker.post("/v1/responses", input="Go", max_output_tokens=20, store=False, **fields)
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] == num_thought


def test_logprobs_cover_markup_too(thinker):
    fields = {"tools": TOOLS, "logprobs": True, **thinker.wanting(*THOUGHT, *CALL, END)}
    choices = [event["choices"][0] for event in thinker.stream(CHAT, messages=MESSAGES, **fields)]
    entries = [
        entry for each in choices if each["logprobs"] for entry in each["logprobs"]["content"]
    ]
    assert "".join(entry["token"] for entry in entries) == "".join([*THOUGHT, *CALL, END])


def test_tool_choice_none_neither_shows_tools_nor_reads_calls(thinker):
    reply = chat(thinker, tools=TOOLS, tool_choice="none", **thinker.wanting(*CALL, END))
    assert (reply["content"], reply["calls"], reply["finish"]) == ("".join(CALL[1:-1]), [], "stop")
    plain, hidden, shown = (
        thinker.post("/v1/tokenize", messages=MESSAGES, **fields)["count"]
        for fields in ({}, {"tools": TOOLS, "tool_choice": "none"}, {"tools": TOOLS})
    )
    assert plain == hidden < shown


def test_reasoning_options(thinker):
    script = thinker.wanting(*THOUGHT, " Yes", END)
    assert (
        chat(thinker, separate_reasoning=False, **script)["content"]
        == "<think> Well so</think> Yes"
    )
    events = thinker.stream(CHAT, messages=MESSAGES, stream_reasoning=False, **script)
    thoughts = [event["choices"][0]["delta"].get("reasoning_content") for event in events]
    assert [*filter(None, thoughts)] == ["Well so"]

    eager = {"chat_template_kwargs": {"is_eager": True}}
    reply = chat(thinker, **eager, **thinker.wanting(*THOUGHT[1:], " Yes", END))
    assert (reply["reasoning"], reply["content"], reply["reasoning_tokens"]) == (
        "Well so",
        "Yes",
        3,
    )
    with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
        chat(thinker, **eager, reasoning_effort="none")


@pytest.mark.parametrize(
    ("fields", "thought"),
    [({}, THOUGHT), ({"chat_template_kwargs": {"is_eager": True}}, THOUGHT[1:])],
)
def test_a_constraint_waits_for_the_reasoning(thinker, fields, thought):
    fields = fields | thinker.wanting(*thought)
    reply = chat(thinker, regex="(oak|ash)!", **fields)
    assert reply["reasoning"] == "Well so" and reply["content"] in ("oak!", "ash!")
    reply = chat(thinker, tools=TOOLS[1:], tool_choice=tool("water"), **fields)
    assert (reply["reasoning"], reply["content"], reply["finish"]) == (
        "Well so",
        None,
        "tool_calls",
    )


def test_a_model_that_is_told_not_to_reason_is_constrained_at_once(thinker):
    reply = chat(thinker, regex="oak", reasoning_effort="none", **thinker.wanting(*THOUGHT))
    assert (reply["reasoning"], reply["content"], reply["reasoning_tokens"]) == (None, "oak", 0)


@pytest.mark.parametrize(("name", "kinds"), [("plant", KIND["enum"]), ("water", [7])])
def test_a_named_call_follows_its_own_schema(thinker, name, kinds):
    reply = chat(thinker, tools=TOOLS, tool_choice=tool(name), reasoning_effort="none")
    ((called, arguments),) = reply["calls"]
    assert called == name and json.loads(arguments)["kind"] in kinds
    assert (reply["content"], reply["finish"]) == (None, "tool_calls")


def test_required_calls_may_be_parallel(thinker):
    fields = {"tools": [tool("rest")], "tool_choice": "required", **thinker.wanting("<tool_call>")}
    fields |= {"reasoning_effort": "none", "presence_penalty": 0}
    assert chat(thinker, **fields)["calls"][:2] == [("rest", "{}")] * 2
    reply = chat(thinker, **fields, parallel_tool_calls=False)
    assert (reply["calls"], reply["finish"]) == ([("rest", "{}")], "tool_calls")


@pytest.mark.parametrize("max_tokens", [3, 5, 18])
def test_a_required_call_cut_short_ends_with_length_and_is_a_call_or_text(thinker, max_tokens):
    long = tool("plant", parameters=one_of({"type": "string", "minLength": 900}))
    fields = {"tools": [long], "tool_choice": "required", "reasoning_effort": "none"}
    reply = chat(thinker, **fields, max_tokens=max_tokens)
    assert reply["finish"] == "length" and bool(reply["content"]) != bool(reply["calls"])
    assert max_tokens < 18 or reply["calls"][0][1].startswith('{"kind"')


def test_a_strict_tool_is_held_to_its_schema_once_the_model_calls_it(thinker):
    strict = [tool("water", parameters=one_of({"const": 7}), strict=True)]
    reply = chat(thinker, tools=strict, **thinker.wanting(" Yes", "<tool_call>", END))
    assert reply["content"] == " Yes" and reply["finish"] == "tool_calls"
    assert [(name, json.loads(text)) for name, text in reply["calls"]] == [("water", {"kind": 7})]
    assert chat(thinker, tools=strict, **thinker.wanting(" Yes", END))["calls"] == []


def test_tools_and_a_response_format_leave_the_model_both(thinker):
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "reasoning_effort": "none"}
    fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": one_of(KIND)}}
    fields["response_format"]["json_schema"]["schema"]["type"] = "object"
    called, answered = (chat(thinker, **fields, **thinker.wanting(x)) for x in (CALL[0], "{"))
    assert (called["content"], len(called["calls"])) == (None, 1)
    assert json.loads(answered["content"])["kind"] in KIND["enum"] and not answered["calls"]


def test_response_formats(thinker):
    parse = thinker.openai.chat.completions.parse
    reply = parse(model="any", messages=MESSAGES, response_format=Tree, **thinker.wanting(*THOUGHT))
    assert isinstance(reply.choices[0].message.parsed, Tree)

    def completed(response_format, *script):
        fields = {"response_format": response_format, **thinker.wanting(*script)}
        return thinker.post(COMPLETIONS, prompt="Oak", **fields)["choices"][0]["text"]

    assert json.loads(completed({"type": "json_object"}, "{}")) == {}
    structure = {"begin": "@oak=", "schema": {"const": 7}, "end": ";"}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["@"]}
    assert completed(tag, " Yes", "@", END) == " Yes@oak=7;"


def test_a_call_that_fails_its_check_is_an_error_that_names_the_tool(thinker):
    def asking(pattern):
        parameters = one_of({"type": "string", "pattern": pattern})
        tools = [tool("plant", parameters=parameters, strict=True)]
        return {"tools": tools, **thinker.wanting(*THOUGHT, *CALL, END)}

    assert chat(thinker, **asking("^(?!ash)"))["calls"] == [("plant", '{"kind": "oak"}')]
    for stream in False, True:
        with pytest.raises(openai.APIError, match="in tool 'plant', at 'kind': the value fails"):
            create = thinker.openai.chat.completions.create
            [*create(model="any", messages=MESSAGES, stream=stream, extra_body=asking("^(?!oak)"))]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"tool_choice": tool("fell"), "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": "any", "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": "required", "tools": TOOLS, "regex": "a"}, "regex"),
        (
            {
                "tool_choice": "required",
                "tools": [tool("a", parameters={"required": 7}, strict=True)],
            },
            "tools",
        ),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "response_format"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format"),
        ({"response_format": {"type": "structural_tag"}}, "response_format"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
    ],
)
def test_refusals_name_the_clients_field(thinker, fields, name):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(thinker, **fields)
    assert caught.value.param == name


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_native_extras_reach_the_engine(thinker, path):
    body = PROMPTS[path] | {"ignore_eos": True}
    assert thinker.post(path, **body, priority=3)["usage"]["completion_tokens"] == 60  # preferred

    body |= {"max_tokens": 3}
    params = {"max_new_tokens": 3, "ignore_eos": True}
    native = thinker.post(
        "/generate", text="Name a tree.", sampling_params=params, return_hidden_states=True
    )
    (choice,) = thinker.post(path, **body, return_hidden_states=True)["choices"]
    (last,) = thinker.stream(path, **body, return_hidden_states=True)[-1]["choices"]
    for holder in choice, last.get("delta", last):
        assert holder["hidden_states"] == roughly(native["meta_info"]["hidden_states"][-1])

    session = {"id": thinker.post("/open_session", capacity_of_str_len=1000)}
    first = thinker.post(path, **body, session_params=session)
    second = thinker.post(path, **body, session_params=session | {"rid": first["id"]})
    assert second["usage"]["prompt_tokens"] == 2 * first["usage"]["prompt_tokens"] + 3


def test_the_parse_routes(thinker):
    text = f"Yes.{''.join(CALL)}"
    call = {"tool_index": 1, "name": "plant", "parameters": '{"kind": "oak"}'}
    for fields in (
        {"text": text},
        {"text": "Yes.[plant(kind='oak')]", "tool_call_parser": "pythonic"},
    ):
        reply = thinker.post("/parse_function_call", tools=TOOLS[::-1], **fields)
        assert reply == {"normal_text": "Yes.", "calls": [call]}
    for fields in (
        {"text": "<think>a</think>b"},
        {"text": "a</think>b", "reasoning_parser": "step3"},
    ):
        assert thinker.post("/separate_reasoning", **fields) == {"reasoning_text": "a", "text": "b"}
    response = thinker.http.post(
        "/separate_reasoning", json={"text": "", "reasoning_parser": "oak"}
    )
    assert response.status_code == 400 and "deepseek-r1" in response.text


def test_a_real_model_whose_template_knows_no_tools_calls_one_and_reads_the_result(smollm_server):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [tool("get_weather", description="The weather in a city.", parameters=schema)]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    create = smollm_server.openai.chat.completions.create
    fields = {"model": "any", "tools": tools, "temperature": 0, "max_tokens": 40}
    reply = create(messages=messages, **fields, tool_choice="required", parallel_tool_calls=False)
    (call,) = reply.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), schema)
    assert "Paris" in call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 31 degrees in Paris."}
    reply = create(messages=[*messages, reply.choices[0].message, result], **fields)
    assert "31" in reply.choices[0].message.content


@pytest.mark.parametrize(
    ("begun", "rest"), [('<think>Hm</think>\n\n"o', 'ak"'), ("<think>Hm", '"oak"')]
)
def test_begun_reasoning_is_no_part_of_the_match(thinker, begun, rest):
    messages = [*MESSAGES, {"role": "assistant", "content": begun}]
    fields = thinker.wanting("</think>", '"') | {"max_tokens": 20, "json_schema": {"const": "oak"}}
    reply = thinker.post(CHAT, messages=messages, continue_final_message=True, **fields)
    assert reply["choices"][0]["message"]["content"] == rest


def test_another_engines_switch_of_reasoning_is_refused(thinker):
    response = thinker.http.post(CHAT, json=PROMPTS[CHAT] | {"enable_thinking": False})
    assert response.status_code == 400 and "reasoning_effort" in response.text
