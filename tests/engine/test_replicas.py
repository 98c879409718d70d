"""Two real replicas behind one engine."""

import os
import signal

import pytest

from sapwood.engine.replicas.replay_log import Unrepeatable
from sapwood.protocol.errors import RequestError, WorkerError
from sapwood.protocol.messages import Call
from tests.server.running import wait_until

SHORT = {"max_new_tokens": 6, "ignore_eos": True, "temperature": 0}
SEEDED = {"max_new_tokens": 1500, "ignore_eos": True, "sampling_seed": 3}


@pytest.fixture(scope="module")
def engine(start_engine):
    with start_engine(dp_size=2) as engine:
        yield engine


def states(engine):
    return engine.get_server_info()["internal_states"]


def routed(engine, action):
    """The action's result, and how many requests each replica was sent during it."""
    counts = engine._core.supervisor.dispatcher.num_routed
    before = counts.copy()
    return action(), [counts[index] - before[index] for index in range(2)]


def kill(engine, index):
    replica = engine._core.supervisor.replicas[index]
    client = replica.client
    os.kill(replica.process.pid, signal.SIGKILL)
    assert client.wait_until_gone(60)


def test_conversations_spread_and_each_stays_with_its_cache(engine):
    prompts = [[5 + place] * 64 for place in range(4)]
    for turn in range(3):
        for place in [(0, 1, 2, 3), (1, 3, 0, 2), (3, 2, 1, 0)][turn]:
            prompt = prompts[place]
            reply = engine.generate(input_ids=prompt, sampling_params=SHORT)
            assert reply["meta_info"]["cached_tokens"] >= (len(prompt) - 21 if turn else 0)
            prompt += reply["output_ids"] + [3] * 20
    first, second = (state["cached_tokens"] for state in states(engine))
    assert first == second > 0
    assert engine.flush_cache()
    assert [state["cached_tokens"] for state in states(engine)] == [0, 0]


def test_a_batch_on_one_prefix_uses_both_and_gets_one_answer(engine):
    replies, counts = routed(engine, lambda: engine.generate(None, SHORT, [[7] * 100] * 64))
    assert max(counts) <= 1.2 * 32
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 1


def test_continuations_stay_put_however_short(engine):
    def converse():
        params = {"id": engine.open_session()}
        for _ in range(4):
            reply = engine.generate("a", SHORT | {"max_new_tokens": 1}, session_params=params)
            params["rid"] = reply["meta_info"]["id"]

    assert sorted(routed(engine, converse)[1]) == [0, 4]


def test_a_call_that_all_refuse_leaves_nothing_to_repeat(engine):
    supervisor, call = engine._core.supervisor, Call("stop_profile", (None,))
    with pytest.raises(RequestError, match="stop_profile"):
        supervisor.change(call, "profile", replay=call)
    assert not supervisor.replay_log.changes and len(states(engine)) == 2


def test_a_lost_replicas_silent_requests_move_and_it_comes_back_as_it_was(engine):
    expected = engine.generate(None, SEEDED, [5])["output_ids"]
    engine.pause_generation("in_place")
    shown, unread = (engine.generate(None, SEEDED, [[5]] * 2, stream=True) for _ in range(2))
    engine.continue_generation()
    begun = set()
    while len(begun) < 2:
        begun.add(next(shown)["index"])
    engine.pause_generation("in_place")
    assert [state["num_running"] for state in states(engine)] == [2, 2]

    kill(engine, 0)
    with pytest.raises(WorkerError, match="SIGKILL"):
        list(shown)
    assert engine._core.failure is None
    wait_until(lambda: len(states(engine)) == 2, timeout_s=180)
    waiting = engine.generate(None, SHORT, [5], stream=True)
    assert [states(engine)[0][key] for key in ("num_waiting", "num_steps")] == [1, 0]  # paused
    engine.continue_generation()
    assert [*waiting][-1]["meta_info"]["completion_tokens"] == 6
    last = {reply["index"]: reply["output_ids"][:20] for reply in unread}
    assert last == {0: expected[:20], 1: expected[:20]}
    assert engine._core.supervisor.dispatcher.num_retries == 1


@pytest.mark.long
def test_no_replacement_serves_without_what_cannot_be_repeated(start_engine, caplog):
    lost = Unrepeatable("its weights came from tensors")
    with start_engine(dp_size=2) as engine:
        supervisor = engine._core.supervisor
        supervisor.change(Call("resume"), "weights", replay=lost)
        kill(engine, 1)
        wait_until(lambda: "must wait, since its weights" in caplog.text, timeout_s=180)
        assert routed(engine, lambda: engine.generate(None, SHORT, [[5]] * 4))[1] == [4, 0]
        supervisor.change(Call("resume"), "weights", replay=Call("resume"))
        wait_until(lambda: len(states(engine)) == 2)

        # A replica that refuses what another accepts is replaced.
        calls = [Call("resume"), Call("stop_profile", (None,))]
        supervisor.change(calls.__getitem__, "weights", replay=lost)
        assert [state["replica"] for state in states(engine)] == [0]
        kill(engine, 0)
        wait_until(lambda: supervisor.is_gone)
        with pytest.raises(WorkerError, match="cannot be replaced, since its weights"):
            engine.generate("oak")
