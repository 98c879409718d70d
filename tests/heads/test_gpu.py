"""On Triton's kernels, at a width at which a head is held in 8 bits."""

import pytest
import torch

from tests.checkpoints import tiny_checkpoint
from tests.heads.drafting import load_with_head, our_drafts
from tests.heads.making import eagle3_head, with_mtp
from tests.kernels.harness import DEVICE, launcher
from tests.models.driving import random_ids
from tests.models.variants import DELTA

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["MTP", "EAGLE-3"])
def test_a_head_gives_the_references_logits(tmp_path, kind):
    from sapwood.kernels.cuda.ops import TritonOps

    wide, keywords = {"hidden_size": 512, "intermediate_size": 256}, {}
    if kind == "MTP":
        with_mtp(tiny_checkpoint(tmp_path, "qwen3_5_text", **DELTA | wide))
    else:
        keywords["speculative_draft_model_path"] = tmp_path / "head"
        eagle3_head(tmp_path / "head", tiny_checkpoint(tmp_path, **wide), norm_before_fc=True)
    model = load_with_head(tmp_path, TritonOps(launcher()), None, DEVICE, torch.float16, **keywords)
    logits = our_drafts(model, ids := random_ids(12), [8]).float().cpu()
    expected = our_drafts(load_with_head(tmp_path, **keywords), ids)
    assert (logits - expected).norm() < 0.02 * expected.norm()
