import json

import pytest

import sapwood
from tests.checkpoints import tiny_checkpoint
from tests.text import samples


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Random weights. Its tokenizer adds BOS and splits characters; its template writes BOS too."""
    backend = samples.byte_fallback()
    folder = tiny_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=backend.get_vocab_size())
    backend.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for each in messages %}{{ each.content }}{% endfor %}"
    config = {**samples.CONFIG, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [samples.EOS, 9]}))
    return str(folder)


@pytest.fixture(scope="session")
def start_engine(small_model):
    def start(**settings):
        with pytest.MonkeyPatch.context() as patch:
            # A model this small gains nothing from threads, which stall on a busy machine.
            patch.setenv("OMP_NUM_THREADS", "1")
            return sapwood.Engine(small_model, max_total_tokens=32768, dtype="float32", **settings)

    return start
