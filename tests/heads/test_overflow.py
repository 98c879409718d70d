import pytest

from sapwood.protocol.request import Sampling
from tests.checkpoints import tiny_checkpoint
from tests.heads.making import eagle3_head
from tests.models.driving import random_ids, store, stored
from tests.worker.test_loop import joined, make_request, make_worker, run


@pytest.mark.parametrize("backend", [None, "torch_native"])
def test_a_head_whose_numbers_overflow_changes_no_answer(tmp_path, backend):
    """As one that was trained in bfloat16 may in float16."""
    folder = tiny_checkpoint(tmp_path / "model", num_hidden_layers=12)
    eagle3_head(tmp_path, folder)
    store(tmp_path, (tensors := stored(tmp_path)) | {"fc.weight": tensors["fc.weight"] / 0})
    drafting = {"speculative_algorithm": "eagle3", "speculative_draft_model_path": tmp_path}
    replies = []
    for keywords in ({}, drafting):
        worker = make_worker(folder, attention_backend=backend, **keywords)
        samplings = Sampling(temperature=0), Sampling(temperature=1, top_p=0.9, seed=1)
        requests = [make_request(i, random_ids(9), 12, sampling=x) for i, x in enumerate(samplings)]
        replies.append([joined(events, "token_ids") for events in run(worker, requests)])
    assert worker.load().num_head_tokens_tried
    assert replies[0] == replies[1]
