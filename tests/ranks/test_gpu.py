"""What one card can show of tensor parallelism."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks.asking import ask, assert_as_transformers, start
from tests.server.running import environment

pytestmark = pytest.mark.gpu


def test_nccl_inside_graphs(llama):
    command = [sys.executable, "-m", "tests.ranks.group_of_one", llama, "cuda"]
    subprocess.run(command, env=environment(), cwd=Path(__file__).parents[2], check=True)


def test_two_ranks_share_a_card_over_gloo(llama):
    settings = {"max_running_requests": 4, "dist_timeout": 120, "skip_tokenizer_init": True}
    with start(llama, device="cuda", tp_size=2, gpu_id_step=0, **settings) as engine:
        replies, info = ask(engine), engine._core.info
    assert (info.device, info.overlap, info.cuda_graphs) == ("cuda:0", True, False)
    assert_as_transformers(replies, llama, tolerance=1e-3)
