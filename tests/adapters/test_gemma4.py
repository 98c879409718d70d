"""Adapters on Gemma 4, against PEFT."""

import pytest

from tests.adapters.making import adapted_model, make_adapter
from tests.adapters.test_worker import changed, check_one_batch, error_of, pair, scored, start
from tests.models.variants import FAMILIES
from tests.worker.test_loop import run


@pytest.mark.long
def test_the_experts_their_router_and_the_mlp_beside_them(tmp_path):
    base, _ = FAMILIES["gemma4_moe"](tmp_path / "base")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    configs = [
        {"target_modules": "all-linear"},
        {"target_modules": ["proj"], "target_parameters": stacks},
    ]
    check_one_batch(
        base, [make_adapter(tmp_path / str(i), base, i, **x) for i, x in enumerate(configs)]
    )


def test_per_layer_embeddings_and_projections_that_no_layer_uses(tmp_path):
    """Adapters that were trained with transformers 5.5 have the latter."""
    base, _ = FAMILIES["gemma4_small"](tmp_path / "base")
    modules = r".*(_proj|_projection|input_gate|embed_tokens|embed_tokens_per_layer)"
    source = make_adapter(tmp_path / "source", base, target_modules=modules, has_base_copies=False)
    old = changed(
        source, tmp_path / "old", pair("base_model.model.model.layers.3.self_attn.k_proj")
    )
    assert error_of(*run(start(base, [old]), [scored(0, 1)]), adapted_model(base, source)) < 2e-4
