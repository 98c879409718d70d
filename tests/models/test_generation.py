import pytest
import torch

from sapwood.models.config import read_config
from sapwood.models.generation import read_token_bias
from sapwood.protocol.errors import StartupError
from sapwood.protocol.request import Sampling
from sapwood.protocol.settings import ModelSettings
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import edit_json, random_ids, their_model
from tests.worker.test_loop import joined, make_request, make_worker, run

PROMPT = random_ids(9)


def their_reply(folder):
    return their_model(folder).generate(torch.tensor([PROMPT]), max_new_tokens=8)[0, 9:].tolist()


def test_the_tokens_that_a_checkpoint_bars_or_favours(tmp_path):
    folder = tiny_checkpoint(tmp_path)
    for key, spelt in [
        ("suppress_tokens", lambda reply: [reply[0], 9999]),
        ("bad_words_ids", lambda reply: [[reply[1]], [2]]),
        ("sequence_bias", lambda reply: [[[reply[2]], -30.0], [[77], 1.5]]),
    ]:
        before = their_reply(folder)
        edit_json(folder / "generation_config.json", **{key: spelt(before)})
        request = make_request(0, PROMPT, 8, sampling=Sampling(temperature=0))
        (events,) = run(make_worker(folder), [request])
        assert joined(events, "token_ids") == their_reply(folder) != before


@pytest.mark.parametrize(
    "fields",
    [{"bad_words_ids": [[4, 5]]}, {"forced_bos_token_id": 0}, {"no_repeat_ngram_size": 3}],
)
def test_other_ways_to_choose_tokens_are_refused(tmp_path, fields):
    file = tiny_checkpoint(tmp_path) / "generation_config.json"
    edit_json(file, num_beams=1, typical_p=1.0, do_sample=False)
    assert read_config(ModelSettings(tmp_path)).generation_config["temperature"] == 0
    edit_json(file, **fields)
    with pytest.raises(StartupError, match=f"{min(fields)}.*--sampling-defaults openai"):
        read_config(ModelSettings(tmp_path))
    read_config(ModelSettings(tmp_path, sampling_defaults="openai"))


@pytest.mark.parametrize(
    ("harmless", "harmful"),
    [
        ({"min_length": 1}, {"min_length": 30}),
        ({"min_length": -1, "min_new_tokens": 4, "forced_eos_token_id": 2}, {"num_beams": 2}),
        ({"typical_p": 0.9, "do_sample": False}, {"do_sample": True}),
        ({"eta_cutoff": 0.1}, {"do_sample": True}),
        ({"penalty_alpha": 0.6, "do_sample": True}, {"do_sample": False}),
    ],
)
def test_a_value_that_chooses_no_token_does_not_stop_the_start(harmless, harmful):
    assert read_token_bias(harmless, [2], 100) == {}
    with pytest.raises(StartupError):
        read_token_bias(harmless | harmful, [2], 100)
