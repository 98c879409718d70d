"""Continuations, embeddings in, hidden states out, priority and pausing."""

import time

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from sapwood.engine.inputs import sessions
from sapwood.protocol.errors import RequestError
from tests.engine.jobs import asked_in
from tests.text import samples

GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
ENDLESS = GREEDY | {"max_new_tokens": 8000}


@pytest.fixture(scope="module")
def engine(start_engine):
    flags = {"enable_return_hidden_states": True, "enable_priority_scheduling": True}
    with start_engine(chunked_prefill_size=8, max_running_requests=2, **flags) as engine:
        yield engine


@pytest.fixture(scope="module")
def oracle(small_model):
    return AutoModelForCausalLM.from_pretrained(small_model).requires_grad_(False)


def load(engine):
    return engine._core.load()


def reason(reply):
    return reply["meta_info"]["finish_reason"]["type"]


def test_a_continuation_reads_its_parents_prompt_and_output(engine):
    session = engine.open_session(1000)

    def go_on(ids, **params):
        return engine.generate(None, GREEDY, ids, session_params={"id": session, **params})

    def same_as(reply, prompt):
        assert reply["meta_info"]["prompt_tokens"] == len(prompt)
        assert reply["output_ids"] == engine.generate(None, GREEDY, prompt)["output_ids"]

    root = go_on([samples.BOS, 20, 21])
    rid, history = root["meta_info"]["id"], [samples.BOS, 20, 21, *root["output_ids"]]
    child = go_on([samples.BOS, 30], rid=rid)
    assert child["meta_info"]["cached_tokens"] >= len(history) - 1
    same_as(child, [*history, 30])
    same_as(go_on([], rid=child["meta_info"]["id"]), [*history, 30, *child["output_ids"]])
    same_as(go_on([31], rid=rid, offset=2), [*history[:2], 31])
    same_as(go_on([31], rid=rid, offset=-1), [*history[:-1], 31])
    same_as(go_on([32], rid=rid, drop_previous_output=True), [*history[:3], 32])

    same_as(go_on([33], rid=rid, replace=True), [*history, 33])
    assert reason(go_on([5], rid=child["meta_info"]["id"])) == "abort"
    assert reason(go_on([5], rid=rid)) == "length"
    go_on([5], replace=True)
    assert reason(go_on([5], rid=rid)) == "abort"
    with pytest.raises(RequestError, match=r"^session_id: is open"):
        engine.open_session(session_id=session)
    engine.close_session(session)
    assert "no such session" in go_on([5])["meta_info"]["finish_reason"]["message"]


def test_a_continuation_goes_on_from_a_stop_string_and_works_in_a_batch(engine):
    session = {"id": engine.open_session()}
    whole = engine.generate("oak", GREEDY | {"max_new_tokens": 12, "regex": "[a-z]+"})["text"]
    params = GREEDY | {"max_new_tokens": 500, "regex": "[a-z]+", "stop": whole[3:6]}
    first = engine.generate("oak", params, session_params=session)["meta_info"]
    found = engine.generate(
        None, GREEDY, [[5], [5]], session_params=[session | {"rid": first["id"]}, None]
    )
    lengths = [each["meta_info"]["prompt_tokens"] for each in found]
    assert lengths == [first["prompt_tokens"] + first["completion_tokens"] + 1, 1]


def test_an_unfinished_parent_needs_replace_and_is_then_aborted(engine):
    session = {"id": engine.open_session()}
    running = engine.generate("oak", ENDLESS, session_params=session, stream=True)
    session |= {"rid": next(running)["meta_info"]["id"]}
    assert reason(engine.generate("a", GREEDY, session_params=session)) == "abort"
    assert (
        reason(engine.generate("a", GREEDY, session_params=session | {"replace": True})) == "length"
    )
    assert reason([*running][-1]) == "abort"


def test_sessions_forget_their_oldest_turns_beyond_the_limit(engine, monkeypatch):
    monkeypatch.setitem(engine._core.sessions, "", sessions.Sessions(max_bytes=5000))
    session = {"id": engine.open_session()}
    rids = [
        engine.generate("a", GREEDY, session_params=session)["meta_info"]["id"] for _ in range(8)
    ]
    assert (
        reason(engine.generate("a", GREEDY, session_params=session | {"rid": rids[0]})) == "abort"
    )
    assert (
        reason(engine.generate("a", GREEDY, session_params=session | {"rid": rids[-1]})) == "length"
    )


def test_embeddings_stand_for_tokens_with_the_cache_on(engine, oracle):
    ids = list(range(20, 45))
    rows, other_rows = (oracle.model.embed_tokens(torch.tensor(each)) for each in (ids, ids[::-1]))
    wanted = [each["output_ids"] for each in engine.generate(None, GREEDY, [ids, ids[::-1]])]
    first = engine.generate(None, GREEDY, input_embeds=rows.tolist())
    again, other = engine.generate(None, GREEDY, input_embeds=[rows, other_rows.numpy()])
    assert [each["output_ids"] for each in (first, again, other)] == [wanted[0], *wanted]
    assert [each["meta_info"]["cached_tokens"] for each in (first, again, other)] == [0, 24, 0]


@pytest.mark.parametrize(
    "rows", [[], [[]], [[0.5]], [[0.5] * 64, [0.5]], [["a"] * 64], np.full((1, 64), np.nan), 7]
)
def test_bad_embeddings_are_named(engine, rows):
    with pytest.raises(RequestError, match=r"^input_embeds: "):
        engine.generate(input_embeds=rows)


@pytest.mark.parametrize("stream", [False, True])
def test_hidden_states_cover_a_cached_prompt_and_each_step(engine, oracle, stream):
    ids = list(range(50, 71))
    asked = {"return_logprob": True, "logprob_start_len": 13}
    scored = engine.generate(None, GREEDY, ids, **asked)["meta_info"]["input_token_logprobs"]
    reply = engine.generate(None, GREEDY, ids, return_hidden_states=True, stream=stream, **asked)
    reply = [*reply][-1] if stream else reply
    prompt_states, *steps = reply["meta_info"]["hidden_states"]
    assert (len(prompt_states), len(steps)) == (21, 3)
    expected = oracle.model(torch.tensor([ids + reply["output_ids"][:-1]])).last_hidden_state[0]
    torch.testing.assert_close(torch.tensor(prompt_states + steps), expected, atol=1e-4, rtol=0)
    found = reply["meta_info"]["input_token_logprobs"]
    assert [e[0] for e in found[1:]] == pytest.approx([e[0] for e in scored[1:]], abs=1e-4)


def test_a_higher_priority_preempts_and_a_background_job_yields(engine):
    core = engine._core
    body = {"text": ["oak", "ash"], "sampling_params": ENDLESS, "stream": True}
    with core.submit(core.prepare(*asked_in(body)), background=True) as background:
        next(background)
        assert reason(engine.generate("elm", GREEDY)) == "length"
        plain = engine.generate(["fir", "yew"], ENDLESS, stream=True)
        next(plain)
        assert reason(engine.generate("elm", GREEDY, priority=1)) == "length"
        now = load(engine)  # once, since a request may be admitted between two looks
        assert now.num_running + now.num_waiting == 4
        plain.close()


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_a_pause_holds_requests_until_it_is_lifted(engine, mode):
    params = GREEDY | {"max_new_tokens": 1500}
    running = engine.generate("oak", params, stream=True)
    next(running)
    engine.pause_generation(mode)
    held = engine.generate("ash", GREEDY, stream=True)
    before = load(engine)
    time.sleep(0.05)
    assert load(engine).num_steps == before.num_steps
    counts = {"abort": (0, 1), "retract": (0, 2), "in_place": (1, 1)}
    assert (before.num_running, before.num_waiting) == counts[mode]
    assert engine.flush_cache() == (mode != "in_place")
    engine.continue_generation()
    assert reason([*held][-1]) == "length"
    last = [*running][-1]
    assert reason(last) == ("abort" if mode == "abort" else "length")
    assert (
        last["output_ids"][:4]
        == engine.generate("oak", GREEDY)["output_ids"][: len(last["output_ids"])]
    )
