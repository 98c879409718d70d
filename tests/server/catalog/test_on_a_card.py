"""A real server of several models, on a GPU."""

import numpy as np
import pytest
import yaml
from transformers import AutoModel

from sapwood.worker.startup.sizing import GIB
from tests.checkpoints import tiny_checkpoint
from tests.server.catalog.asking import cards, generate, state
from tests.server.running import Server


@pytest.mark.gpu
def test_models_on_a_card_keep_to_their_shares(tmp_path):
    """Two that do not both fit in 5 GiB take turns, beside an embedder that stays."""
    wide = {"num_hidden_layers": 8, "head_dim": 64, "max_position_embeddings": 1 << 17}
    models = [
        {"model": str(tiny_checkpoint(tmp_path / name, **wide)), "served_model_name": name}
        | {"context_length": 1 << 17}
        for name in ("oak", "ash")
    ]
    encoder = tiny_checkpoint(tmp_path / "bert", "bert", auto=AutoModel, num_key_value_heads=4)
    models.append({"model": str(encoder), "served_model_name": "bert"})
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"models": models}))
    flags = ["--config", tmp_path / "config.yaml", "--max-memory-gb", 5, "--skip-tokenizer-init"]
    with Server([], *flags, usual=["--device", "cuda", "--host-cache-gb", 0]) as server:
        vector = server.post("/encode", input_ids=[5, 6, 7])["embedding"]
        assert np.isfinite(vector).all()
        first = generate(server, "oak")["output_ids"]
        found = cards(server)
        assert found["bert"]["memory_bytes"] + found["oak"]["memory_bytes"] == 5 * GIB
        assert found["oak"]["max_model_len"] == 1 << 17
        assert generate(server, "ash")["output_ids"] == first  # the same seed made both
        states = [state(server, name) for name in ("oak", "ash", "bert")]
        assert states == ["unloaded", "loaded", "loaded"]
        assert server.post("/encode", input_ids=[5, 6, 7])["embedding"] == vector
