"""The routes as OpenAI's own SDK sees them, and the prompts that chat builds."""

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.replies import CHAT, COMPLETIONS, MESSAGES, roughly


def test_a_real_model_answers(smollm_server, smollm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    chat = smollm_server.openai.chat.completions
    reply = chat.create(model="any", messages=question, temperature=0)
    assert "Paris" in reply.choices[0].message.content
    assert (reply.model, reply.choices[0].finish_reason) == (smollm, "stop")
    assert reply.usage.prompt_tokens_details is None

    options = {"stream_options": {"include_usage": True}}
    with chat.stream(model="any", messages=question, temperature=0, **options) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == reply.choices[0].message.content
    assert streamed.usage == reply.usage


def test_an_empty_prompt_is_refused_where_no_bos_fills_it(smollm_server):
    with pytest.raises(openai.BadRequestError) as caught:
        smollm_server.openai.post("/completions", cast_to=Completion, body={"prompt": ""})
    assert (caught.value.param, caught.value.type) == ("prompt", "BadRequestError")
    # SGLang's client measures a prompt so, and its prompt may be empty.
    reply = smollm_server.post("/generate", text="", sampling_params={"max_new_tokens": 0})
    assert reply["meta_info"]["prompt_tokens"] == 0
    smollm_server.assert_unharmed()


def test_replies_fit_the_sdks_types(server):
    chat = {"messages": MESSAGES, "max_completion_tokens": 2, "logprobs": True, "top_logprobs": 1}
    assert ChatCompletion.model_validate(server.post(CHAT, **chat)).model == "grove/tiny"
    for event in server.stream(CHAT, **chat, stream_options={"include_usage": True}):
        assert ChatCompletionChunk.model_validate(event).id.startswith("chatcmpl-")
    reply = Completion.model_validate(server.post(COMPLETIONS, prompt="Oak", logprobs=1))
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 16


def test_models(server):
    (card,) = server.openai.models.list().data
    assert (card.id, card.max_model_len) == ("grove/tiny", 8192)
    assert server.openai.models.retrieve("grove/tiny") == card
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("grove/other")


def test_usage_reports_the_cache_of_its_own_salt(server):
    def cached(salt):
        body = {"prompt": list(range(2000, 2100)), "max_tokens": 1, "n": 2, "cache_salt": salt}
        return server.post(COMPLETIONS, **body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 99, 0]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"messages": MESSAGES}, "[user] Name a tree.\n[assistant]"),
        (
            {
                "messages": [
                    {"role": role, "content": parts(role[:2], role[2:])}
                    for role in ("system", "user", "assistant")
                ]
            },
            "[system] sy\nstem\n[user] us\ner\n[assistant] as\nsistant\n[assistant]",
        ),
        (
            {"messages": MESSAGES, "chat_template_kwargs": {"mood": ", calm"}},
            "[user] Name a tree.\n[assistant, calm]",
        ),
        (
            {
                "messages": [*MESSAGES, {"role": "assistant", "content": "The o"}],
                "continue_final_message": True,
            },
            "[user] Name a tree.\n[assistant] The o",
        ),
    ],
)
def test_chat_reads_the_templates_text_after_one_bos(server, tokenizer, fields, prompt):
    token_ids = tokenizer.encode(prompt).ids
    assert token_ids.count(1) == 1
    greedy = {"temperature": 0, "max_tokens": 1}
    chat = server.post(CHAT, **fields, **greedy, logprobs=True)
    plain = server.post(COMPLETIONS, prompt=token_ids, **greedy, logprobs=0)
    assert chat["usage"]["prompt_tokens"] == len(token_ids)
    (entry,) = chat["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"]] == roughly(plain["choices"][0]["logprobs"]["token_logprobs"])


def test_fields_that_ask_for_nothing_are_accepted(server):
    idle = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "u"}
    idle |= {"best_of": 1, "lora_path": None, "regex": "", "stop": [], "echo": False, "seed": None}
    idle |= {"priority": 0, "modalities": ["text"], "return_routed_experts": False}
    reply = server.post(CHAT, messages=MESSAGES, max_tokens=9, max_completion_tokens=1, **idle)
    assert reply["usage"]["completion_tokens"] == 1


def test_an_unknown_field_is_logged_once_and_as_text(server):
    for _ in range(2):
        server.post(COMPLETIONS, prompt="Oak", max_tokens=1, **{"odd\n\x1b[0m": 1})
    assert server.output.count(r"'odd\n\x1b[0m'") == 1
