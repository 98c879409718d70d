"""A draft head in the step loop. On a GPU these run its graphs."""

import random
from array import array

import pytest
import torch
from msgspec.structs import replace

from sapwood.kernels.backend import triton_backend
from sapwood.protocol.request import Sampling, ThinkingBudget
from sapwood.worker.drafts.speculator import Costs, Speculator
from tests.checkpoints import tiny_checkpoint
from tests.heads.drafting import NUM_DRAFTS, their_eagle3_drafts, their_mtp_drafts
from tests.heads.making import eagle3_head, with_mtp
from tests.models.variants import VARIANTS
from tests.worker.test_drafts import ROOMY, logprobs, num_steps, states
from tests.worker.test_loop import joined, make_request, make_worker, random_requests, run

FREE = Costs(token=1e-9, drafting=0)
# Among so few tokens, even a random head is often right.
FEW = dict.fromkeys([11, 12, 13], 100.0)
WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}


class Headed:
    """A tiny model with a head, whose oracle gives the logits after some tokens' last three."""

    def __init__(self, root, name, **sizes):
        if name in ("llama", "gemma3_text"):
            self.folder = tiny_checkpoint(
                root / "model", name, **(WINDOWS if name != "llama" else {}) | sizes
            )
            oracle = eagle3_head(root / "head", self.folder, num_logits=250, **sizes)
            self.settings = {"speculative_draft_model_path": root / "head"}
            self.ids = oracle.token_ids
            self.logits = lambda ids: their_eagle3_drafts(self.folder, oracle, ids, [0, 1, 2])
        else:
            self.folder, _ = VARIANTS[name](root)
            layer, self.settings, self.ids = with_mtp(self.folder), {}, torch.arange(256)
            self.logits = lambda ids: their_mtp_drafts(self.folder, layer, ids)

    def worker(self, length=NUM_DRAFTS, **settings):
        """Only its head drafts. At no cost, every draft has that length."""
        own = {"speculative_algorithm": "auto", "cuda_graph_max_bs": 32}
        worker = make_worker(self.folder, **own | self.settings | settings)
        head = worker.speculator.drafters[-1]
        head.token_cost = 0.0
        worker.speculator = Speculator([head], FREE, length)
        return worker


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    made = {}
    return lambda name: (
        made.get(name) or made.setdefault(name, Headed(tmp_path_factory.mktemp(name), name))
    )


def record_drafts(worker):
    """A list that gains, for each draft, its sequence's tokens and what the head drafted."""
    found, verify = [], worker.executor.verify

    def recording(checks, samples):
        verdicts = verify(checks, samples)
        by_row = {each.row: each for each in worker.scheduler.running.values()}
        for (row, *_, most), (_, *drafted) in zip(checks[:, :6], verdicts.tolist(), strict=True):
            if samples is not None and most == NUM_DRAFTS:
                found.append((by_row[row].tokens.tolist(), drafted[:most]))
        return verdicts

    worker.executor.verify = recording
    return found


def check_drafts(model, worker, requests):
    found = record_drafts(worker)
    replies = run(worker, requests)
    bias = torch.tensor([FEW.get(each, 0.0) for each in model.ids.tolist()])
    for tokens, drafted in found:
        scores = model.logits(tokens + drafted[:-1]) + bias
        chosen = scores[range(NUM_DRAFTS), [model.ids.tolist().index(each) for each in drafted]]
        assert (scores.amax(1) - chosen).max() < 0.05  # the head's logits come from 8 bits
    assert found and all(any(event.is_drafted for event in events) for events in replies)
    return replies


@pytest.mark.parametrize(
    ("name", "overlap"),
    [
        ("llama", True),
        ("qwen3_5", True),
        pytest.param("llama", False, marks=pytest.mark.long),
        pytest.param("deepseek_v3", True, marks=pytest.mark.long),
    ],
)
def test_the_loop_drafts_what_the_heads_oracle_would(headed, name, overlap):
    """So features, positions and the head's keys follow chunks, acceptances and rejections."""
    model, rng = headed(name), random.Random(0)
    plain, steered = Sampling(0, logit_bias=FEW), Sampling(0, presence_penalty=1e-9, logit_bias=FEW)
    requests = [
        make_request(id, rng.choices(range(256), k=length), 24, sampling=sampling)
        for id, (length, sampling) in enumerate([(2, plain), (59, plain), (9, steered)])
    ]
    worker = model.worker(overlap=overlap, chunked_prefill_size=32, disable_radix_cache=True)
    check_drafts(model, worker, requests[:2])
    check_drafts(model, worker, [requests[2], replace(requests[0], id=3)])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5", {}),
        ("gemma3_text", {"max_total_tokens": 320, "chunked_prefill_size": 24}),
        pytest.param(
            "llama", {"overlap": False, "disable_cuda_graph": True}, marks=pytest.mark.long
        ),
        pytest.param("qwen3_next", {"max_total_tokens": 320}, marks=pytest.mark.long),
        pytest.param("deepseek_v3", {}, marks=pytest.mark.long),
    ],
)
def test_replies_are_those_of_plain_decoding(headed, name, settings):
    model, requests = headed(name), []
    unpenalized = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
    for each in random_requests(random.Random(1), 10):
        # The noise, which the head shares, then decides most tokens.
        noisy = {"logit_bias": FEW | {2: 85.0}, "temperature": 8 * each.sampling.temperature}
        sampling = replace(each.sampling, **noisy | (unpenalized if each.id else {}))
        budget = (
            ThinkingBudget(9 + each.id, b"", (b"</think>",), {}, (3, 4)) if each.id > 6 else None
        )
        fields = {"wants_states": each.id % 4 == 1, "thinking_budget": budget}
        requests.append(replace(each, sampling=sampling, **fields))
    plain = run(make_worker(model.folder, **settings), requests)
    drafted = run(model.worker(5, **settings), requests)
    assert sum(event.is_drafted for events in drafted for event in events) > 20
    for ours, theirs in zip(drafted, plain, strict=True):
        assert joined(ours, "token_ids") == joined(theirs, "token_ids")
        assert ours[-1].finish == theirs[-1].finish
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=3e-4)
        assert states(ours) == pytest.approx(states(theirs), abs=3e-4)


def test_steps_with_drafts_overlap(headed):
    worker = headed("llama").worker()
    worker.submit([make_request(0, [1, 2], 41, sampling=Sampling(0, logit_bias={11: 100.0}))])
    assert [len(worker.step()) for _ in range(6)] == [0, 1, 4, 4, 4, 4]  # each a step late


def test_a_stop_token_within_a_draft_leaves_a_state_to_resume_from(headed):
    """It is forced, so the head drafts it too, and would go on past it."""
    worker, prompt = headed("qwen3_5").worker(), list(range(20, 60))
    for length in range(30, 34):
        fields = {"min_new_tokens": length, "stop_token_ids": {12}, "cache_salt": str(length)}
        sampling = Sampling(0, logit_bias={11: 100.0, 12: 200.0})
        (events,) = run(worker, [make_request(length, prompt, 99, sampling=sampling, **fields)])
        assert joined(events, "token_ids") == [11] * length + [12]
        turn = [*prompt, *joined(events, "token_ids"), 5, 6]
        (events,) = run(worker, [make_request(100 + length, turn, 1, cache_salt=str(length))])
        assert events[0].num_cached >= len(prompt) + length


def test_a_useless_head_all_but_stops_and_n_grams_go_on(headed):
    model = headed("llama")
    worker = make_worker(model.folder, speculative_algorithm="auto", **model.settings)
    worker.speculator.drafters[-1].token_cost = 0.06
    worker.speculator = Speculator(worker.speculator.drafters, ROOMY, 15)
    passes, forward = [], worker.executor.forward

    def counting(plan, *rest):
        if plan.drafts:
            passes.append(max(plan.drafts.lengths * (plan.drafts.offsets < 0)))
        return forward(plan, *rest)

    worker.executor.forward = counting
    # The penalty keeps the reply from repeating itself.
    first = make_request(0, [1, 2], 240, sampling=Sampling(0, presence_penalty=100))
    cold_steps, _ = num_steps(worker, [first])
    assert 0 < sum(passes) < cold_steps / 6
    warm_steps, _ = num_steps(worker, [replace(first, id=1)])
    assert warm_steps < 30


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5"])
def test_the_triton_backend_moves_its_own_layouts(headed, name):
    from tests.kernels.harness import DEVICE, launcher

    model, prompt = headed(name), array("i", random.Random(0).choices(range(256), k=58))
    requests = [make_request(0, prompt, 14, sampling=Sampling(1.0, logit_bias=FEW))]
    backend = triton_backend(launcher(), DEVICE, torch.float32)
    (ours,), (plain,) = (
        run(x, requests) for x in (model.worker(backend=backend), make_worker(model.folder))
    )
    assert joined(ours, "token_ids") == joined(plain, "token_ids")
    assert any(event.is_drafted for event in ours)
