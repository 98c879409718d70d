"""What one card can show of tensor parallelism."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.models.driving import their_logits
from tests.ranks.asking import PROMPT, PROMPTS, ask, start
from tests.server.running import environment

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), head_dim=64)


def test_nccl_inside_graphs(llama):
    command = [sys.executable, "-m", "tests.ranks.group_of_one", llama, "cuda"]
    subprocess.run(command, env=environment(), cwd=Path(__file__).parents[2], check=True)


def test_two_ranks_share_a_card_over_gloo(llama):
    settings = {"max_running_requests": 4, "dist_timeout": 120, "skip_tokenizer_init": True}
    with start(llama, device="cuda", tp_size=2, gpu_id_step=0, **settings) as engine:
        replies, info = ask(engine), engine._core.info
    assert (info.device, info.overlap, info.cuda_graphs) == ("cuda:0", True, False)
    for prompt, reply in zip([PROMPT, *PROMPTS], replies, strict=True):
        logits = their_logits(llama, prompt + reply["output_ids"][:-1])[len(prompt) - 1 :]
        assert reply["output_ids"] == logits.argmax(1).tolist()
        ours = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert ours == pytest.approx(logits.log_softmax(1).amax(1).tolist(), abs=1e-3)
