"""The vendors' SDKs, against a mock on loopback that answers in their recorded shapes."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import sapwood as sgl
from tests.lang.scripted import picture, run, say

RED = picture("red")
RED_BASE64 = base64.b64encode(RED).decode()
USAGE = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}


class Mock(BaseHTTPRequestHandler):
    """Answers each request with the next of the server's `texts`."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path})
        text = self.server.texts.pop(0)
        shape = next(SHAPES[key] for key in SHAPES if key in self.path.lower())
        is_stream = body.get("stream") or "stream" in self.path
        if text is None:
            self.answer(503, "application/json", '{"error": {"message": "overloaded"}}')
        elif is_stream:
            events = [f"data: {json.dumps(shape(piece, body))}\n\n" for piece in text]
            self.answer(200, "text/event-stream", "".join(events))
        else:
            self.answer(200, "application/json", json.dumps(shape(text, body)))

    def answer(self, status, content_type, text):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text.encode())))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def chat_shape(text, body):
    message = {"role": "assistant", "content": text}
    choices = [{"index": i, "message": message} for i in range(body.get("n", 1))]
    return {"object": "chat.completion", "choices": choices, "usage": USAGE}


def completion_shape(text, body):
    """A text that ends in ~ ran into its limit."""
    reason = "length" if text.endswith("~") else "stop"
    choice = {"index": 0, "text": text.removesuffix("~"), "finish_reason": reason}
    return {"object": "text_completion", "choices": [choice], "usage": USAGE}


def anthropic_shape(text, body):
    return {"type": "message", "role": "assistant", "content": [{"type": "text", "text": text}]}


def gemini_shape(text, body):
    if text == "blocked":
        return {"candidates": [{"finishReason": "SAFETY"}]}
    content = {"role": "model", "parts": [{"text": text}]}
    return {"candidates": [{"content": content, "finishReason": "STOP"}]}


SHAPES = {
    "chat/completions": chat_shape,
    "completions": completion_shape,
    "messages": anthropic_shape,
    "generatecontent": gemini_shape,
}


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.requests, server.texts = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def use_openai(mock, model, *texts):
    mock.texts += texts
    sgl.set_default_backend(backend := sgl.OpenAI(model, base_url=mock.url, api_key="none"))
    return backend


def speculating(expr):
    def body(s):
        s += expr

    return sgl.function(num_api_spec_tokens=200)(body).run()


def test_openai_chat(mock):
    backend = use_openai(mock, "o3-mini", None, None, "Red.")
    state = say(sgl.user("What?" + sgl.image(RED)) + sgl.assistant(sgl.gen("x", 9, n=2)))
    assert (state["x"], state.get_meta_info("x")) == (["Red.", "Red."], {})
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{RED_BASE64}"}}
    assert mock.requests[2] == {
        "path": "/chat/completions",
        "model": "o3-mini",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "What?"}, image]}],
        "max_completion_tokens": 9,
        "n": 2,
        "temperature": 1,
    }
    assert (backend.token_usage.prompt_tokens, backend.token_usage.completion_tokens) == (5, 2)
    backend.token_usage.reset()
    assert backend.token_usage.prompt_tokens == 0


def test_azure(mock):
    mock.texts.append("Oak.")
    keywords = {"azure_endpoint": mock.url, "api_key": "none", "api_version": "2024-10-21"}
    backend = sgl.OpenAI("grove", is_azure=True, **keywords)
    assert say(sgl.user("?") + sgl.assistant(sgl.gen("x")), backend=backend)["x"] == "Oak."
    assert mock.requests[0]["path"].startswith("/openai/deployments/grove/chat/completions")


@pytest.mark.parametrize(
    ("expr", "problem"),
    [
        ("Q" + sgl.gen("x"), "first thing in an assistant turn"),
        (sgl.assistant("A:" + sgl.gen("x")), "first thing in an assistant turn"),
        (sgl.assistant(sgl.gen_int("x")), "completion model"),
        (sgl.assistant(sgl.gen("x", top_k=3, regex="a")), "cannot obey top_k, regex"),
        (sgl.assistant(sgl.gen("x", json_schema="{}")), "cannot obey json_schema"),
        (sgl.assistant(sgl.select("x", ["a", "b"])), "completion model"),
    ],
)
@pytest.mark.filterwarnings("ignore:a program failed")
def test_what_an_openai_chat_model_cannot_do(mock, expr, problem):
    use_openai(mock, "gpt-4o")
    with pytest.raises(KeyError, match=problem):
        say(expr)["x"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_models_string_is_quoted(mock, stream):
    use_openai(mock, "gpt-3.5-turbo-instruct", "oak")
    assert say("Tree: " + sgl.gen_string("x"), stream=stream)["x"] == '"oak"'
    assert (mock.requests[0]["prompt"], mock.requests[0]["stop"]) == ('Tree: "', ['"'])


FORM = "Name:" + sgl.gen("name", stop="\n") + "\nAge:" + sgl.gen("age", stop="\n") + "\n"


@pytest.mark.parametrize(
    "texts",
    [
        [" Oak\nAge: 300\nMore"],
        [" Oak\nAge: 300"],
        [" Oak\nHeight: 20\n", " 300\n"],
        [" Oak\nAge: 3~", " 300\n"],
    ],
)
def test_speculation_on_a_completion_model(mock, texts):
    use_openai(mock, "gpt-3.5-turbo-instruct", *texts)
    assert speculating(FORM).text() == "Name: Oak\nAge: 300\n"
    asked = [(each["max_tokens"], each.get("stop")) for each in mock.requests]
    assert asked == [(200, None)] * len(texts)


def test_text_written_ahead_does_not_serve_a_gen_with_a_constraint(mock):
    use_openai(mock, "davinci-002", " Oak\nAge: old\n")
    form = "Name:" + sgl.gen(stop="\n") + "\nAge:" + sgl.gen("age", stop="\n", regex="[0-9]+")
    with pytest.warns(UserWarning), pytest.raises(KeyError, match="cannot obey regex"):
        speculating(form)["age"]


def test_speculation_on_a_chat_model(mock):
    use_openai(mock, "gpt-4o", "Sure!", "Name: Oak", "Name: Oak\nAge: 300", "Bye.")
    shown = sgl.user("One.") + sgl.assistant("Name: Elm\nAge: 9\n") + sgl.user("Another.")
    state = speculating(shown + sgl.assistant(FORM) + sgl.user("Ta") + sgl.assistant(sgl.gen("z")))
    assert (state["name"], state["age"], state["z"]) == (" Oak", " 300", "Bye.")
    assert mock.requests[0]["messages"] == state.messages()[:3]
    assert state.messages()[3]["content"] == "Name: Oak\nAge: 300\n"

    mock.texts += ["No."] * 3
    with pytest.warns(UserWarning), pytest.raises(KeyError, match="in 3 tries"):
        speculating(shown + sgl.assistant(FORM))["age"]
    with pytest.warns(UserWarning), pytest.raises(KeyError, match="sample alike"):
        speculating(shown + sgl.assistant(FORM + sgl.gen(temperature=0)))["age"]


def test_reading_inside_a_speculated_turn_does_not_hang(mock):
    use_openai(mock, "gpt-4o", "Name: Oak\n")

    @sgl.function(num_api_spec_tokens=50)
    def program(s):
        s += sgl.user("?") + sgl.assistant_begin() + "Name:" + sgl.gen("name", stop="\n")
        return s["name"]

    assert program.run().ret_value == " Oak"
    with pytest.raises(ValueError, match="stream"):
        program.run(stream=True)


def test_anthropic(mock):
    mock.texts += ["Red.", "Oak."]
    sgl.set_default_backend(sgl.Anthropic("claude", base_url=mock.url, api_key="none"))
    asked = sgl.system("Be brief.") + sgl.user(sgl.image(RED))
    with pytest.warns(UserWarning), pytest.raises(KeyError, match="cannot obey presence_penalty"):
        say(asked + sgl.assistant(sgl.gen("x", presence_penalty=1)))["x"]
    state = say(asked + sgl.assistant(sgl.gen(stop="\n", temperature=0, min_p=0.1)))
    assert [each["role"] for each in state.messages()] == ["system", "user", "assistant"]
    source = {"type": "base64", "media_type": "image/png", "data": RED_BASE64}
    assert mock.requests[0] == {
        "path": "/v1/messages",
        "model": "claude",
        "system": "Be brief.",
        "messages": [{"role": "user", "content": [{"type": "image", "source": source}]}],
        "max_tokens": 128,
        "stop_sequences": ["\n"],
        "temperature": 0,
    }
    assert say("A tree: " + sgl.gen("x"))["x"] == "Oak."
    assert mock.requests[1]["messages"] == [{"role": "user", "content": "A tree: "}]


def test_vertex_ai(mock, monkeypatch):
    from google.oauth2.credentials import Credentials

    monkeypatch.setenv("GCP_PROJECT_ID", "grove")
    monkeypatch.setenv("GCP_LOCATION", "europe-west4")
    safety = {"HARM_CATEGORY_HARASSMENT": "BLOCK_NONE"}
    # With credentials and an address of its own, the SDK looks for neither.
    client = {"credentials": Credentials("token"), "http_options": {"base_url": mock.url}}
    sgl.set_default_backend(sgl.VertexAI("gemini", safety, **client))
    mock.texts += ["Red.", "Oak.", "blocked"]

    def body(s):
        s += sgl.system("Be brief.") + sgl.user("Hi") + sgl.assistant("Hello")
        s += sgl.user(sgl.image(RED)) + sgl.assistant(sgl.gen("x", 9, stop="\n", top_k=4))

    assert run(body)["x"] == "Red."
    sent = mock.requests[0]
    assert "projects/grove/locations/europe-west4/" in sent["path"]
    assert [each["role"] for each in sent["contents"]] == ["user", "model", "user"]
    assert base64.urlsafe_b64decode(sent["contents"][2]["parts"][0]["inlineData"]["data"]) == RED
    assert sent["systemInstruction"]["parts"] == [{"text": "Be brief."}]
    assert sent["safetySettings"][0]["threshold"] == "BLOCK_NONE"
    limits = {"candidateCount": 1, "maxOutputTokens": 9, "stopSequences": ["\n"], "topK": 4}
    assert sent["generationConfig"] == limits

    assert "".join(say("A tree: " + sgl.gen("x"), stream=True).text_iter("x")) == "Oak."
    assert "topK" not in mock.requests[1]["generationConfig"]
    with pytest.warns(UserWarning), pytest.raises(KeyError, match="SAFETY"):
        say("?" + sgl.gen("x"))["x"]
