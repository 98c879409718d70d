"""An agent's session of 30 turns, through each API of a real server, comes from the cache."""

import random
from itertools import pairwise

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.models.variants import DELTA
from tests.server import reciting
from tests.server.running import Server
from tests.text.agents import AGENTS, Stage, output_of, run_session
from tests.text.families import FAMILIES

pytestmark = pytest.mark.long  # tests/text/test_taking_back.py compares the prompts alone

# As Qwen's own template does, it drops the reasoning that came before the user's last message.
SOURCE = FAMILIES["qwen3.5"].source.replace(
    "if m.reasoning_content",
    "if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role')",
)


@pytest.mark.parametrize(("family", "shape"), [("llama", {}), ("qwen3_5_text", DELTA)])
def test_what_was_sent_before_is_reused(tmp_path, family, shape):
    backend, template = FAMILIES["qwen3.5"].backend(), Stage(SOURCE).template
    sizes = {"vocab_size": backend.get_vocab_size(), "max_position_embeddings": 16_384}
    eos = backend.token_to_id("<|im_end|>")
    tiny_checkpoint(tmp_path, family, **shape, **sizes, eos_token_id=eos)
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text(SOURCE)
    flags = "--enable-cache-report", "--max-total-tokens", 65_536

    def replayed(server, agent, rng):
        usages = []

        def ask(*written):
            script = [*backend.encode(output_of(template, "inside", *written)).ids, eos]
            params = {"script": script, "closing": -1}
            fields = {"custom_logit_processor": "Recite", "custom_params": params}
            reply = server.post(agent.path, **agent.body(), **fields, temperature=0)
            usages.append(agent.usage(reply))
            return reply

        run_session(agent, rng, ask)
        return [(sent, min(sent, cached)) for (sent, _), (_, cached) in pairwise(usages)]

    recites = "--custom-logit-processors", f"{reciting.__file__}:Recite"
    with Server(tmp_path, *flags, *recites) as server:
        for seed, kind in enumerate(AGENTS):
            sent, reused = zip(*replayed(server, kind(""), random.Random(seed)), strict=True)
            assert sum(reused) > 0.95 * sum(sent), kind.path
