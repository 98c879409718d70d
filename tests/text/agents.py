"""A client of each API that sends back whatever it was given, and sessions for it to run."""

import asyncio
import json
from contextlib import nullcontext
from types import SimpleNamespace

import msgspec

from sapwood.engine.inputs.text_files import parsers_of
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.settings import ModelSettings
from sapwood.server.anthropic.reply import MessageBuilder
from sapwood.server.anthropic.request import MessagesBody
from sapwood.server.common.conversation import prepare_answer
from sapwood.server.openai import chat
from sapwood.server.stored.responses.request import UnstoredBody, prepare_unstored
from sapwood.text.chat import JinjaTemplate
from tests.text import samples
from tests.text.prompting import core_of

TOOLS = [
    {
        "name": name,
        "description": f"{name.title()}s a file of the project, and tells what came of it.",
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string", "description": "From the project's root"}},
            "required": ["path"],
        },
    }
    for name in ("read", "edit", "test")
]


class _Generation(nullcontext):
    async def __aiter__(self):
        yield self.enter_result


class ChatAgent:
    path = "/v1/chat/completions"

    def __init__(self, system):
        self.system, self.history = system, []

    def body(self):
        messages = [{"role": "system", "content": self.system}, *self.history]
        return {"messages": messages, "tools": [{"type": "function", "function": x} for x in TOOLS]}

    def say(self, role, text, image=None):
        self.history.append({"role": role, "content": self.content(text, image)})

    def report(self, call_id, text, image=None):
        content = self.content(text, image)
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def content(self, text, image):
        if not image:
            return text
        return [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": image}}]

    def take(self, reply):
        """The ids of its calls, and all that it says outside its reasoning."""
        self.history.append(message := reply["choices"][0]["message"])
        calls = message["tool_calls"] or []
        return [call["id"] for call in calls], [message["content"], calls]

    def usage(self, reply):
        """The prompt's tokens, and those of them that were cached."""
        usage = reply["usage"]
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    def prepared(self, core):
        """The answer, and what makes a reply of its one delta."""
        answer = prepare_answer(core, chat.ChatBody.read(self.body()).conversation(), "")

        def reply_of(delta):
            return {"choices": [{"message": chat._message(answer.parts(delta), set())}]}

        return answer, reply_of


class MessagesAgent(ChatAgent):
    path = "/v1/messages"

    def body(self):
        header = f"x-anthropic-billing-header: cc_version=2.1; cch={len(self.history):05x};"
        tools = [
            {"name": x["name"], "description": x["description"], "input_schema": x["parameters"]}
            for x in TOOLS
        ]
        system = [{"type": "text", "text": text} for text in (header, self.system)]
        return {"system": system, "messages": self.history, "tools": tools, "max_tokens": 1000}

    def report(self, call_id, text, image=None):
        block = {"type": "tool_result", "tool_use_id": call_id}
        block["content"] = self.content(text, image)
        self.history.append({"role": "user", "content": [block]})

    def content(self, text, image):
        if not image:
            return text
        source = {"type": "url", "url": image}
        return [{"type": "text", "text": text}, {"type": "image", "source": source}]

    def take(self, reply):
        self.history.append({"role": "assistant", "content": reply["content"]})
        said = [block for block in reply["content"] if block["type"] != "thinking"]
        return [block["id"] for block in said if block["type"] == "tool_use"], said

    def usage(self, reply):
        num_cached = reply["usage"]["cache_read_input_tokens"]
        return reply["usage"]["input_tokens"] + num_cached, num_cached

    def prepared(self, core):
        answer = prepare_answer(core, MessagesBody.read(self.body()).conversation(), "")
        builder = MessageBuilder(answer, "msg", False)
        return answer, lambda delta: asyncio.run(builder.whole(_Generation(delta)))


class ResponsesAgent(ChatAgent):
    path = "/v1/responses"

    def body(self):
        tools = [{"type": "function", **x} for x in TOOLS]
        return {"instructions": self.system, "input": self.history, "tools": tools, "store": False}

    def report(self, call_id, text, image=None):
        output = self.content(text, image) or ""
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": output})

    def content(self, text, image):
        if not image:
            return text
        return [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": image}]

    def take(self, reply):
        self.history += reply["output"]
        said = [item for item in reply["output"] if item["type"] != "reasoning"]
        return [item["call_id"] for item in said if item["type"] == "function_call"], said

    def usage(self, reply):
        usage = reply["usage"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]

    def prepared(self, core):
        builder = prepare_unstored(core, UnstoredBody.read(self.body()), "")
        return builder._answer, lambda delta: builder.whole([delta])


AGENTS = [ChatAgent, MessagesAgent, ResponsesAgent]


class Stage:
    """All of a server between a body and its reply, but the model."""

    def __init__(self, source, backend=None):
        self.template = JinjaTemplate(
            source, samples.CONFIG, **parsers_of(ModelSettings("model"), source)
        )
        self.core = core = core_of(backend or samples.byte_level(), self.template, context=1 << 18)
        core.info.generation_config = {}
        core.media = SimpleNamespace(placeholders={"image": "<image>"}, placeholder_ids=())
        core.adapters = SimpleNamespace(named_in=lambda *_: None, name_of=lambda *_: "model")
        limited = SimpleNamespace(max_new_tokens=1000)
        prompts = [SimpleNamespace(request=limited, params=limited, lost_turn=None)]
        core.prepare = lambda given, _: SimpleNamespace(given=given, prompts=prompts)

    def ask(self, agent, reasoning, text, calls, spoil=lambda output: output):
        """The prompt, its images and the reply. An output that `spoil` shortens was cut off."""
        answer, reply_of = agent.prepared(self.core)
        given = answer.job.given
        whole = output_of(self.template, answer.layout.phase, reasoning, text, calls)
        output = spoil(whole)
        finish = "length" if output != whole and whole.startswith(output) else "stop"
        delta = Delta(0, output, [], finish, None, None, 0, 0, 0, 0, 0.0, [], [], [])
        prompt = self.core.tokenizer.decode(given.input_ids, skip_special_tokens=False)
        reply = json.loads(msgspec.json.encode(reply_of(delta)))
        return prompt, given.image_data or [], reply


def output_of(template, phase, reasoning, text, calls):
    """As a model of that template's family writes it."""
    thought = ""
    if marks := template.reasoning_format:
        closing = marks.closing + marks.after_closing
        if phase != "past":
            thought = marks.opening * (phase == "free") + reasoning + closing
        if calls and marks.remark_opening:
            text = text and marks.remark_opening + text + closing
        else:
            text = marks.answer_opening + text
    return thought + text + (template.tool_format.write(calls) if calls else "")


def run_session(agent, rng, ask, num_turns=30):
    """`ask` gives the reply in which the model has written some reasoning, text and calls.

    Every sixth turn is an answer, after which the user sets another task.
    """

    def prose(num_words):
        return " ".join(rng.choices(["the", "oak", "and", "red", "green", "ash"], k=num_words))

    agent.system = prose(600)
    for turn in range(num_turns):
        if turn % 6 == 0:
            agent.say("user", f"Task {turn}: {prose(20)}")
        names = rng.choices(["read", "edit", "test"], k=0 if turn % 6 == 5 else rng.choice([1, 2]))
        calls = [(name, {"path": f"{name}{turn}.py"}) for name in names]
        text = prose(8) if not calls or turn % 2 else ""
        call_ids, _ = agent.take(ask(prose(20), text, calls))
        assert len(call_ids) == len(calls)
        for call_id in call_ids:
            agent.report(call_id, prose(rng.randrange(20, 100)))
