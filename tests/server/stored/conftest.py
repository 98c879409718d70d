import json
import shutil

import anthropic
import pytest
from safetensors.torch import load_file, save_file

from tests.server.running import Server

TEMPLATE = """\
{% if tools %}[tools] {{ tools | tojson }}{% endif %}
{% for message in messages %}
[{{ message.role }} {{ message.tool_call_id }}] {{ message.reasoning_content }}
{{ message.content }}
{% for call in message.tool_calls or [] %}
<tool_call>{{ call.function | tojson }}</tool_call>
{% endfor %}
{% endfor %}
{% if add_generation_prompt %}[assistant{{ ' at once' if enable_thinking is false }}]{% endif %}"""

# Each piece becomes one token, in place of a special token that chat has no use for.
PIECES = {
    "thought": ["<think>Old ", "trees…</think>"],
    "text": ["Planting 森", " now."],
    "oak": ['<tool_call>{"name": "plant", "arguments": {"kind": ', '"oak"}}</tool_call>'],
    "ash": ['<tool_call>{"name": "plant", "arguments": {"kind": "a', 'sh"}}</tool_call>\n'],
}
FIRST_ID, EOS_ID = 3, 2
ALL_PIECES = [piece for pieces in PIECES.values() for piece in pieces]


@pytest.fixture(scope="session")
def talker_server(model, tmp_path_factory):
    """Serves a model whose logits are all 0, so that `says` decides what it writes."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("talker") / "model")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"].zero_()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    for token, piece in zip(tokenizer["added_tokens"][FIRST_ID:], ALL_PIECES, strict=False):
        vocab[piece] = vocab.pop(token["content"])
        token |= {"content": piece, "special": False}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    parsers = ["--reasoning-parser", "qwen3", "--tool-call-parser", "qwen25"]
    with Server(folder, *parsers, "--enable-cache-report") as server:
        url = f"http://127.0.0.1:{server.port}"
        with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as server.anthropic:
            yield server


@pytest.fixture
def talker(talker_server):
    yield talker_server
    talker_server.assert_unharmed()


@pytest.fixture
def says():
    """The extra fields that make the talker write the named `PIECES`, and stop."""

    def fields(*names):
        ids = [FIRST_ID + ALL_PIECES.index(piece) for name in names for piece in PIECES[name]]
        biases = {str(id_): 100 - place / 10 for place, id_ in enumerate([*ids, EOS_ID])}
        return {"logit_bias": biases, "presence_penalty": 2, "temperature": 0}

    return fields
