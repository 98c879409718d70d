import json

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

from tests.checkpoints import tiny_checkpoint
from tests.server.browsing import browser, browsers, expect, launched  # noqa: F401
from tests.server.running import Server

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant{{ mood }}]{% endif %}"
)
SCRIPTS = ["go 森x🌲 ok", "red green blue", "🦉", "yes<|im_end|> no"]


@pytest.fixture(scope="session")
def model(tmp_path_factory, smollm):
    """Random weights and a real vocabulary. Both the tokenizer and the template add BOS."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("model"), tokenizer_from=smollm)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    weights = load_file(folder / "model.safetensors")
    for script in SCRIPTS:
        weights["lm_head.weight"][tokenizer.encode(script).ids] = 0
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "top_k": 3}))
    return folder


@pytest.fixture(scope="session")
def tokenizer(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


@pytest.fixture(scope="session")
def shared_server(model):
    flags = ["--served-model-name", "grove/tiny", "--max-running-requests", "4"]
    with Server(model, *flags, "--enable-cache-report") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Whatever a test does to it, it must go on serving, with no KV lost."""
    yield shared_server
    shared_server.assert_unharmed()


@pytest.fixture(scope="session")
def smollm_server(smollm):
    """Real weights, and a tokenizer that adds no BOS."""
    with Server(smollm) as server:
        yield server


@pytest.fixture(scope="session")
def forcing(tokenizer):
    """The fields that make the model write one of `SCRIPTS`, whose logits are always 0."""

    def fields(script):
        token_ids = tokenizer.encode(script, add_special_tokens=False).ids
        assert script in SCRIPTS and len(set(token_ids)) == len(token_ids) < 20
        # Each token outbids the next, until it is written and its penalty puts it behind them all.
        biases = {str(token_id): 100 - place / 10 for place, token_id in enumerate(token_ids)}
        return {
            "logit_bias": biases,
            "presence_penalty": 2,
            "temperature": 0,
            "max_tokens": len(token_ids),
        }

    return fields
