import random
from unittest.mock import patch

import pytest
import torch
from msgspec.structs import replace

from tests.checkpoints import tiny_checkpoint
from tests.worker.test_loop import joined, make_worker, random_requests, run


@pytest.mark.gpu
@pytest.mark.parametrize("overlap", [True, False])
def test_a_replayed_sampler_draws_what_the_launched_one_does(tmp_path, overlap):
    """Logprobs keep a step from the graph. The requests end one by one, so every size runs."""
    settings = {"dtype": "bfloat16", "enable_deterministic_inference": True}
    folder = tiny_checkpoint(tmp_path)
    worker = make_worker(folder, overlap=overlap, max_total_tokens=16384, **settings)
    scored = [
        replace(each, max_new_tokens=2 + each.id) for each in random_requests(random.Random(0), 40)
    ]
    for i in range(8):  # these end far apart, whenever they are admitted
        scored[i] = replace(scored[i], max_new_tokens=60 + 8 * i, stop_token_ids=frozenset())
    plain_draws = worker.runner.plain_draws
    with patch.object(plain_draws, "draw", wraps=plain_draws.draw) as draw:
        expected = [joined(events, "token_ids") for events in run(worker, scored)]
        assert not draw.called
        for first_id in 100, 200:
            plain = [replace(each, id=first_id + each.id, logprobs=None) for each in scored]
            assert [joined(events, "token_ids") for events in run(worker, plain)] == expected
            worker.flush_cache()  # as before any capture, which spoils a page
            torch.inference_mode()(worker.runner.recapture)()
    sizes = {(len(call.args[0]) - 1).bit_length() for call in draw.call_args_list}
    assert sizes >= set(range(6))
