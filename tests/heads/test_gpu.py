"""On Triton's kernels, at a width at which a head is held in 8 bits."""

import pytest
import torch

from sapwood.kernels.reference import ops as reference
from sapwood.models.heads import loading
from sapwood.models.heads.rounding import WEIGHT_ONLY
from sapwood.models.quantized.scheme import FP8, Scheme
from tests.checkpoints import tiny_checkpoint
from tests.heads.drafting import load_with_head, our_drafts
from tests.heads.making import eagle3_head, with_mtp
from tests.kernels.harness import DEVICE, launcher
from tests.models.driving import random_ids
from tests.models.variants import DELTA

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["MTP", "EAGLE-3"])
# Both sides have the same weights, but with fp8 `store` may round its rows, by 4% of each number.
@pytest.mark.parametrize(
    ("scheme", "tolerance"), [(WEIGHT_ONLY, 0.02), (Scheme(FP8, rounds_inputs=True), 0.08)]
)
def test_a_head_gives_the_references_logits(tmp_path, monkeypatch, kind, scheme, tolerance):
    from sapwood.kernels.cuda.ops import TritonOps
    from sapwood.kernels.cuda.packing import PackedQuantized

    monkeypatch.setattr(loading, "fastest_scheme", lambda _: scheme)
    wide, keywords = {"hidden_size": 512, "intermediate_size": 256}, {}
    if kind == "MTP":
        with_mtp(tiny_checkpoint(tmp_path, "qwen3_5_text", **DELTA | wide))
    else:
        keywords["speculative_draft_model_path"] = tmp_path / "head"
        eagle3_head(tmp_path / "head", tiny_checkpoint(tmp_path, **wide), norm_before_fc=True)
    model = load_with_head(tmp_path, TritonOps(launcher()), None, DEVICE, torch.float16, **keywords)
    logits = our_drafts(model, ids := random_ids(12), [8]).float().cpu()
    assert isinstance(model.draft_head.projection.matrix, PackedQuantized)
    monkeypatch.setattr(reference, "round_inputs", lambda x, _: x)
    expected = our_drafts(load_with_head(tmp_path, **keywords), ids)
    assert (logits - expected).norm() < tolerance * expected.norm()
