"""Jump-forward in the step loop: it changes the number of steps, and nothing else."""

import json
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from sapwood.grammar.constraint import Constraint
from sapwood.grammar.translate import Translator
from sapwood.protocol.messages import Vocabulary
from sapwood.protocol.request import LogprobOptions, Sampling
from sapwood.worker.sampling import grammars
from tests.grammar.matching import BYTES
from tests.grammar.schemas import random_schema
from tests.worker.test_loop import joined, make_request, make_worker, run


def start(folder, **settings):
    worker = make_worker(folder, **settings)
    worker.grammars.learn(Vocabulary((Path(folder) / "tokenizer.json").read_text(), 49152, [0, 2]))
    return worker


def grammar_of(kind, text):
    return Translator(BYTES, {}, None).grammar(Constraint(kind, text))


def mixed_requests(count):
    rng, requests = random.Random(0), []
    stem = rng.choices(range(20, 4000), k=70)
    for id in range(count):
        grammar = rng.choice(
            [
                "",
                grammar_of("json_schema", json.dumps(random_schema(rng))),
                grammar_of("regex", "名前は[あ-ん]{2}です。Возраст: [0-9]{1,2} лет"),
            ]
        )
        request = make_request(
            id,
            stem[: rng.choice([1, 55, 70])] + rng.choices(range(20, 4000), k=3),
            rng.choice([7, 40]),
            grammar=grammar,
            stop_token_ids=frozenset({0, 2}),
            sampling=Sampling(temperature=rng.choice([0, 1]), frequency_penalty=0.5, seed=id),
            logprobs=rng.choice([None, None, None, LogprobOptions(raw=True)]),
        )
        requests.append(request)
    return requests


@pytest.fixture(scope="module")
def plain(wordy_model):
    return start(wordy_model, overlap=False, disable_regex_jump_forward=True)


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_total_tokens": 192, "schedule_conservativeness": 0, "chunked_prefill_size": 9}],
    ids=["roomy", "cramped"],
)
def test_a_mixed_batch_with_jumps_gives_what_each_gives_alone_without(wordy_model, plain, settings):
    requests = mixed_requests(36)
    together = run(start(wordy_model, **settings), requests)
    num_saved_steps = 0
    for request, events in zip(requests, together, strict=True):
        (alone,) = run(plain, [request])
        assert joined(events, "token_ids") == joined(alone, "token_ids")
        assert events[-1].finish == alone[-1].finish
        assert events[-1].num_cached <= len(request.prompt) // 4
        assert len(joined(events, "logprobs")) == len(joined(alone, "logprobs"))
        num_saved_steps += len(alone) - len(events)
    assert num_saved_steps > 100
    assert any(events[-1].num_preemptions for events in together) or not settings


def test_raw_logprobs_ignore_the_mask(plain):
    free = make_request(100, [5], 1, logprobs=LogprobOptions(token_ids=[33], raw=True))
    held = replace(free, id=101, grammar=grammar_of("regex", "1"))
    masked = replace(held, id=102, logprobs=LogprobOptions(token_ids=[33]))
    found = [
        joined(each, "logprobs")[0].asked_logprobs[0] for each in run(plain, [free, held, masked])
    ]
    assert found[0] < -1 and found == pytest.approx([found[0], found[0], 0], abs=1e-4)


def test_a_matcher_that_runs_up_a_debt_is_refused_alone(plain, monkeypatch):
    monkeypatch.setattr(grammars, "ALLOWANCE_S", -0.2)
    slow = make_request(200, [5], 20, grammar=grammar_of("regex", "[0-9]+"))
    refused, other = run(plain, [slow, make_request(201, [5], 20)])
    assert (refused[-1].finish, other[-1].finish) == ("refused", "length")
    assert "too slow" in refused[-1].error


def test_a_request_can_be_aborted_while_its_grammar_compiles(plain):
    plain.submit([make_request(300, [5], 20, grammar=grammar_of("regex", "[a-f]+"))])
    assert plain.load().num_waiting == 1
    assert [event.finish for event in plain.abort([300])] == ["abort"]
    assert plain.is_idle and not plain.grammars._compiled and not plain.grammars._states
