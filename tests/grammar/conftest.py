import json

import pytest

import sapwood
from sapwood.srt.sampling.custom_logit_processor import CustomLogitProcessor
from tests.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def wordy_model(tmp_path_factory, smollm):
    """Random weights, a real vocabulary, and two EOS ids."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("wordy"), tokenizer_from=smollm)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 0]}))
    return str(folder)


@pytest.fixture(scope="package")
def engine(wordy_model):
    class Nudge(CustomLogitProcessor):  # local, so that no other process could import it
        def __call__(self, logits, custom_param_list):
            for row, params in zip(logits, custom_param_list, strict=True):
                row[params["token_ids"][len(params["__req__"].output_ids)]] += 1e4
            return logits

    settings = {
        "max_total_tokens": 32768,
        "dtype": "float32",
        "enable_custom_logit_processor": True,
    }
    with sapwood.Engine(wordy_model, custom_logit_processors=[Nudge], **settings) as engine:
        yield engine
