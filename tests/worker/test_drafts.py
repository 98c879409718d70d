"""Speculation changes how many steps a reply takes, and nothing else."""

import random
from array import array

import pytest
from msgspec.structs import replace

from sapwood.protocol.errors import StartupError
from sapwood.protocol.request import Sampling, ThinkingBudget
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.drafts.costs import costs_of
from sapwood.worker.drafts.speculator import Costs, Speculator
from sapwood.worker.drafts.standalone import ModelDrafter
from sapwood.worker.startup.build import start_worker
from tests.checkpoints import tiny_checkpoint
from tests.worker.test_loop import joined, make_request, make_worker, random_requests, run

ROOMY = Costs(token=1 / 128, drafting=0.1)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


class Seer:
    """Knows every reply, and lies at this share of the tokens."""

    kind, token_cost = "search", 0.0

    def __init__(self, requests, replies, lies):
        self.replies = {
            r.id: joined(e, "token_ids") for r, e in zip(requests, replies, strict=True)
        }
        self.lies, self.rng, self.num_drafted = lies, random.Random(0), 0

    def doubts(self, sequence, max_tokens):
        return [0.1] * max_tokens

    def draft(self, lengths):
        self.num_drafted += sum(length - each.num_in_flight for each, length in lengths.items())
        return {sequence: self._draft(sequence, length) for sequence, length in lengths.items()}

    def _draft(self, sequence, length):
        rest = self.replies[sequence.request.id][len(sequence.tokens) - sequence.prompt_len :]
        return [token ^ (self.rng.random() < self.lies) for token in rest[:length]]


def num_steps(worker, requests):
    before = worker.load().num_steps
    replies = run(worker, requests)
    return worker.load().num_steps - before, replies


def logprobs(events):
    return [entry.logprob for entry in joined(events, "logprobs")]


def states(events):
    return array("f", b"".join(event.states for event in events)).tolist()


@pytest.mark.parametrize(
    ("overlap", "settings"),
    [(True, {}), (False, {}), (True, {"max_total_tokens": 320, "chunked_prefill_size": 24})],
)
def test_replies_are_those_of_plain_decoding(tiny, overlap, settings):
    requests = random_requests(random.Random(5), 12)
    requests = [replace(each, wants_states=each.id % 4 == 0) for each in requests]
    # These have all their positions drawn at once, unless a penalty or a least length forbids it.
    requests[::2] = [replace(each, logprobs=None) for each in requests[::2]]
    unpenalized = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
    requests[:6] = [replace(r, sampling=replace(r.sampling, **unpenalized)) for r in requests[:6]]
    plain_steps, plain = num_steps(make_worker(tiny, overlap=overlap, **settings), requests)
    worker = make_worker(tiny, overlap=overlap, **settings)
    worker.speculator = Speculator([Seer(requests, plain, lies=0.15)], ROOMY, 15)
    steps, drafted = num_steps(worker, requests)
    assert steps < plain_steps / 2
    for ours, theirs in zip(drafted, plain, strict=True):
        assert joined(ours, "token_ids") == joined(theirs, "token_ids")
        assert ours[-1].finish == theirs[-1].finish
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=2e-4)
        assert states(ours) == pytest.approx(states(theirs), abs=2e-4)

    # What the cache kept of those steps serves the next turn.
    worker.speculator, cold = None, make_worker(tiny)
    turns = [
        make_request(
            100 + r.id, [*array("i", r.prompt), *joined(e, "token_ids"), 1], 4, sampling=r.sampling
        )
        for r, e in zip(requests, plain, strict=True)
    ]
    for ours, theirs in zip(run(worker, turns), run(cold, turns), strict=True):
        assert joined(ours, "token_ids") == joined(theirs, "token_ids")


def test_drafts_that_fail_all_but_stop(tiny):
    worker, requests = make_worker(tiny), [make_request(0, [1, 2, 3], 200)]
    seer = Seer(requests, run(worker, requests), lies=1)
    worker.speculator = Speculator([seer], Costs(token=0.1, drafting=0.1), 15)
    run(worker, requests)
    assert 0 < seer.num_drafted < 200 / 3


def test_looks_that_find_nothing_grow_rare_but_never_stop(tiny):
    worker, requests = make_worker(tiny), [make_request(0, [1, 2, 3], 200)]
    seer, looked_at = Seer(requests, run(worker, requests), lies=0), []

    def doubts(sequence, max_tokens):
        looked_at.append(len(sequence.tokens))
        return [0.1] * max_tokens if len(sequence.tokens) > 150 else []

    seer.doubts = doubts
    worker.speculator = Speculator([seer], ROOMY._replace(looks=0.1), 15)
    run(worker, requests)
    assert sum(length <= 150 for length in looked_at) < 25
    assert seer.num_drafted > 30


def test_a_cpu_checks_a_short_draft_almost_for_free(tiny):
    costs = costs_of(make_worker(tiny).runner.model)
    assert costs.step(4) < 1.15 * costs.step(1)
    assert costs.step(64) > 1.9 * costs.step(32)


def test_a_full_batch_gets_no_drafts(tiny):
    worker, requests = make_worker(tiny), [make_request(id, [id], 20) for id in range(11)]
    seer = Seer(requests, run(worker, requests), lies=0)
    worker.speculator = Speculator([seer], Costs(token=0.1, drafting=0.1), 15)
    run(worker, requests)
    assert seer.num_drafted == 0


def test_ngram_drafts_what_the_tree_has_seen_under_the_same_salt(tiny):
    worker = make_worker(tiny, speculative_algorithm="NGRAM")
    # The penalty keeps the reply from repeating itself.
    first = make_request(0, range(40), 100, sampling=Sampling(0, presence_penalty=100))
    cold_steps, (cold,) = num_steps(worker, [first])
    warm_steps, (warm,) = num_steps(worker, [replace(first, id=1)])
    salted_steps, _ = num_steps(worker, [replace(first, id=2, cache_salt="other")])
    assert joined(warm, "token_ids") == joined(cold, "token_ids")
    assert warm_steps < 20 and salted_steps == cold_steps > 90
    assert sum(event.is_drafted for event in warm) >= 100 - warm_steps


def test_ngram_follows_a_cycle(tiny):
    worker = make_worker(tiny, speculative_algorithm="NGRAM")
    request = make_request(0, [1, 2], 100, sampling=Sampling(0, logit_bias={7: 100.0}))
    steps, (events,) = num_steps(worker, [request])
    assert joined(events, "token_ids") == [7] * 100
    assert steps < 25


@pytest.mark.parametrize(
    ("fields", "penalty"), [({"min_new_tokens": 5}, 0), ({}, 100), ({"processor": "Tire"}, 0)]
)
def test_what_depends_on_the_output_sees_each_accepted_token(tiny, fields, penalty):
    """The prompt suggests sevens without end. Each case turns to a stop token after five."""

    def tire(logits, params):
        logits[:, 2] += 1000 * (len(params[0]["__req__"].output_ids) == 5)
        return logits

    worker = make_worker(tiny, speculative_algorithm="NGRAM")
    worker.head.sampler.processors = {"Tire": tire}
    bias = {7: 500.0, 2: 600.0 if "min_new_tokens" in fields else 50.0}
    sampling = Sampling(0, frequency_penalty=penalty, logit_bias=bias)
    request = make_request(0, [7] * 20, 30, sampling=sampling, stop_token_ids={2}, **fields)
    (events,) = run(worker, [request])
    assert joined(events, "token_ids") == [7] * 5 + [2]
    assert any(event.is_drafted for event in events)


@pytest.mark.parametrize("overlap", [True, False])
def test_reasoning_is_closed_at_its_budget_whatever_is_drafted(tiny, overlap):
    """The model and the drafts would both go on with sevens. A budget ends at each place of one."""
    closing, sampling = (3, 4, 5), Sampling(0, logit_bias={7: 100.0})
    worker = make_worker(tiny, overlap=overlap, speculative_algorithm="NGRAM")
    worker.speculator = Speculator(worker.speculator.drafters, ROOMY, 15)  # on any device
    for num_tokens in range(1, 30, 3):
        budget = ThinkingBudget(num_tokens, b"", (b"</think>",), {}, closing)
        request = make_request(num_tokens, [7] * 30, 70, sampling=sampling, thinking_budget=budget)
        (events,) = run(worker, [request])
        assert joined(events, "token_ids") == [*[7] * num_tokens, *closing, *[7] * 67][:70]
        assert any(event.is_drafted for event in events)


def test_a_draft_model_shares_the_noise(tiny):
    """A model that drafts for itself is always right, however random the sampling."""
    requests = [make_request(id, [5, id], 40, sampling=Sampling(1.5, seed=id)) for id in range(2)]
    plain = run(make_worker(tiny), requests)
    worker = make_worker(
        tiny, speculative_algorithm="STANDALONE", speculative_draft_model_path=tiny
    )
    worker.speculator.drafters[-1].token_cost = 0.02
    worker.speculator = Speculator(worker.speculator.drafters, ROOMY, 15)  # on any device
    steps, drafted = num_steps(worker, requests)
    assert [joined(e, "token_ids") for e in drafted] == [joined(e, "token_ids") for e in plain]
    assert steps < 15


def test_a_draft_model_of_another_vocabulary_is_refused(tiny, tmp_path):
    other = tiny_checkpoint(tmp_path, vocab_size=2048)
    with pytest.raises(StartupError, match=r"speculative-draft-model-path: .*vocabulary"):
        make_worker(tiny, speculative_algorithm="STANDALONE", speculative_draft_model_path=other)


def test_a_draft_model_keeps_salts_apart(tiny):
    worker = make_worker(
        tiny, speculative_algorithm="standalone", speculative_draft_model_path=tiny
    )
    drafter, prompt = worker.speculator.drafters[-1], list(range(100))
    for id, salt in enumerate(["a", "a", "b"]):
        drafter.draft({worker.sequence_of(make_request(id, prompt, 4, cache_salt=salt)): 2})
    assert len(drafter.worker.scheduler.cache.root.children) == 2


def test_a_draft_model_is_asked_for_no_more_than_it_holds(tiny):
    """The tokens in flight lengthen a sequence after its draft was chosen. A request that the
    draft model can never admit would stop the loop for good."""
    requests = [make_request(0, range(20), 150, sampling=Sampling(0))]
    (plain,) = run(make_worker(tiny), requests)
    worker = make_worker(tiny)
    small, info = start_worker(
        ModelSettings(tiny, dtype="float32", max_total_tokens=64, speculative_algorithm="none")
    )
    submit, lengths = small.submit, []

    def checked(asked):
        lengths.extend(len(array("i", each.prompt)) + each.max_new_tokens for each in asked)
        assert max(lengths, default=0) <= info.max_request_tokens
        return submit(asked)

    small.submit = checked
    drafter = ModelDrafter(small, info, worker.runner.model.config, 0.02)
    worker.speculator = Speculator([drafter], ROOMY, 15)
    (drafted,) = run(worker, requests)
    assert joined(drafted, "token_ids") == joined(plain, "token_ids")
    assert max(lengths) > info.max_request_tokens - 16
