"""`sapwood.Engine`, with a real worker."""

import asyncio
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from sapwood.engine.api.chat import chat_prompt
from sapwood.text.messages import checked_turns
from tests.engine.jobs import asked_in
from tests.text import samples

GREEDY = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
SEEDED = GREEDY | {"temperature": 0.8, "sampling_seed": 11}
ENDLESS = GREEDY | {"max_new_tokens": 8000}


@pytest.fixture(scope="module")
def shared_engine(start_engine):
    with start_engine() as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    """Whatever a test does, it must leave nothing running and no page lost."""
    yield shared_engine
    assert shared_engine.flush_cache()
    info = shared_engine.get_server_info()
    assert info["internal_states"][0]["free_tokens"] == info["max_total_num_tokens"]


@pytest.fixture(scope="module")
def oracle(small_model):
    return AutoModelForCausalLM.from_pretrained(small_model, dtype=torch.float32).requires_grad_(
        False
    )


def load(engine):
    return engine.get_server_info()["internal_states"][0]


def num_requests(engine):
    state = load(engine)
    return state["num_running"] + state["num_waiting"]


def wait_until_busy(engine):
    while not num_requests(engine):
        time.sleep(0.005)


def essence(reply):
    meta = reply["meta_info"]
    counts = meta["prompt_tokens"], meta["completion_tokens"]
    return reply["text"], reply["output_ids"], meta["finish_reason"], counts


def logprobs_of(entries):
    return [entry[0] for entry in entries]


def test_a_reply_has_the_native_shape(engine):
    reply = engine.generate("the oak", GREEDY, rid="mine")
    assert reply.keys() == {"text", "output_ids", "meta_info"}
    assert reply["meta_info"].pop("e2e_latency") > 0
    num_steps = reply["meta_info"].pop("spec_verify_ct")
    assert reply["meta_info"].pop("spec_accept_length") == 24 / num_steps
    assert reply["meta_info"] == {
        "id": "mine",
        "finish_reason": {"type": "length", "length": 24},
        "prompt_tokens": len(samples.byte_fallback().encode("the oak")),
        "completion_tokens": 24,
        "completion_tokens_wo_jump_forward": 24,
        "reasoning_tokens": 0,
        "cached_tokens": 0,
        "num_retractions": 0,
        "weight_version": "default",
    }
    assert [essence(each) for each in engine.generate(["the oak"], GREEDY)] == [essence(reply)]


def test_a_stream_grows_into_the_plain_reply(engine):
    params = SEEDED | {"max_new_tokens": 100, "n": 2}
    request = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    plain = engine.generate(["oak", "森"], params, **request)
    latest = {}
    for event in engine.generate(["oak", "森"], params, stream=True, **request):
        if before := latest.get(event["index"]):
            assert before["meta_info"]["finish_reason"] is None
            assert len(before["output_ids"]) < len(event["output_ids"])
        assert plain[event["index"]]["text"].startswith(event["text"])
        latest[event["index"]] = event
    for index, reply in enumerate(plain):
        assert essence(latest[index]) == essence(reply)
        for key in "input_token_logprobs", "output_token_logprobs":
            expected = pytest.approx(logprobs_of(reply["meta_info"][key]), abs=1e-4)
            assert logprobs_of(latest[index]["meta_info"][key]) == expected


def test_a_slow_reader_gets_merged_events(engine):
    stream = engine.generate("oak", GREEDY, stream=True)
    while num_requests(engine):
        time.sleep(0.005)
    assert [len(event["output_ids"]) for event in stream] == [24]


def test_a_stop_string_cuts_text_ids_and_logprobs_and_ends_the_work(engine):
    letters = {samples.byte_fallback().token_to_id(letter): 100 for letter in "abdeghkl"}
    params = SEEDED | {"logit_bias": letters, "temperature": 3}
    whole = engine.generate("oak", params)
    stop = whole["text"][10:14]
    start = whole["text"].index(stop)
    params |= {"stop": stop, "max_new_tokens": 8000}
    for reply in (
        engine.generate("oak", params, return_logprob=True),
        [*engine.generate("oak", params, return_logprob=True, stream=True)][-1],
    ):
        assert reply["text"] == whole["text"][:start]
        assert reply["output_ids"] == whole["output_ids"][: start + 4]
        assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
        assert reply["meta_info"]["completion_tokens"] == start + 4
        assert len(reply["meta_info"]["output_token_logprobs"]) == start + 4
    assert num_requests(engine) == 0


@pytest.mark.parametrize("eos_id", [samples.EOS, 9])
def test_every_eos_id_ends_the_output_even_as_its_last_allowed_token(engine, eos_id):
    params = {"logit_bias": {eos_id: 100}, "min_new_tokens": 3, "max_new_tokens": 4}
    reply = engine.generate("oak", params)
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": eos_id}
    assert reply["output_ids"].index(eos_id) == 3
    assert engine.generate("oak", params | {"ignore_eos": True})["output_ids"] == [eos_id] * 4


@pytest.mark.parametrize("start", [0, 150, 298, 299, 300, -1])
def test_a_prompt_is_scored_in_full_whether_cached_or_not(engine, oracle, start):
    ids = [(7 * place) % 280 for place in range(300)]
    table = oracle(torch.tensor([ids])).logits[0].log_softmax(-1)
    first = 300 if start == -1 else start
    for _ in "cold", "warm":
        reply = engine.generate(
            input_ids=ids,
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=start,
            top_logprobs_num=2,
            token_ids_logprob=[8, 3],
        )
        meta = reply["meta_info"]
        assert (reply["text"], meta["completion_tokens"]) == ("", 0)
        assert meta["output_token_logprobs"] == meta["output_top_logprobs"] == []
        assert [entry[1] for entry in meta["input_token_logprobs"]] == ids[first:]
        columns = "input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs"
        rows = zip(*(meta[name] for name in columns), strict=True)
        for place, (own, top, asked) in enumerate(rows, first):
            if place == first:
                assert own[0] is top is asked is None
                continue
            expected_ids = [ids[place], *table[place - 1].topk(2).indices.tolist(), 8, 3]
            assert [entry[1] for entry in (own, *top, *asked)] == expected_ids
            expected = table[place - 1, expected_ids].tolist()
            assert logprobs_of([own, *top, *asked]) == pytest.approx(expected, abs=1e-4)


def test_logprobs_are_strict_json_and_can_carry_their_text(engine):
    params = GREEDY | {"temperature": 0.02, "top_p": 0.2, "min_new_tokens": 24, "ignore_eos": False}
    reply = engine.generate(
        "the oak",
        params,
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=5,
        token_ids_logprob=[samples.EOS],
        return_text_in_logprobs=True,
    )
    assert json.loads(json.dumps(reply, allow_nan=False)) == reply
    texts = [entry[2] for entry in reply["meta_info"]["input_token_logprobs"]]
    assert "".join(texts) == "<s> the oak"
    assert [len(top) for top in reply["meta_info"]["output_top_logprobs"]] == [5] * 24


def test_a_job_can_ask_for_raw_logprobs(engine, oracle):
    core = engine._core
    params = {"max_new_tokens": 1, "temperature": 0.3, "logit_bias": {50: 100}}
    body = {"input_ids": [5, 6], "sampling_params": params, "return_logprob": True}
    (result,) = core.submit(core.prepare(*asked_in(body, raw_logprobs=True))).results()
    expected = oracle(torch.tensor([[5, 6]])).logits[0, -1].log_softmax(-1)[50].item()
    assert result.logprobs[0].logprob == pytest.approx(expected, abs=1e-4)


def test_a_chat_prompt_holds_one_bos(engine):
    ids = chat_prompt(
        engine._core, checked_turns([{"role": "user", "content": "the oak"}])
    ).token_ids
    assert ids == samples.byte_fallback().encode("the oak").ids
    assert ids.count(samples.BOS) == 1


def test_samples_are_independent_and_listed_prompt_by_prompt(engine):
    replies = engine.generate(input_ids=[[5], [6, 7]], sampling_params=SEEDED | {"n": 3})
    assert [reply["meta_info"]["prompt_tokens"] for reply in replies] == [1, 1, 1, 2, 2, 2]
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 6
    assert len({reply["meta_info"]["id"] for reply in replies}) == 6


def test_a_seed_repeats_alone_and_among_other_traffic(engine):
    unseeded = SEEDED | {"sampling_seed": None}
    alone = engine.generate("oak", SEEDED)
    seeded, *others = engine.generate(["oak"] * 4, [SEEDED, unseeded, unseeded, GREEDY])
    assert essence(seeded) == essence(alone)
    assert len({tuple(reply["output_ids"]) for reply in (seeded, *others)}) == 4


def test_the_repetition_penalty_equals_transformers(engine, oracle):
    ids = samples.byte_fallback().encode("ha ha ha ha").ids
    expected = oracle.generate(
        torch.tensor([ids]), max_new_tokens=24, repetition_penalty=1.8, eos_token_id=None
    )[0, len(ids) :].tolist()
    reply = engine.generate("ha ha ha ha", GREEDY | {"repetition_penalty": 1.8})
    assert reply["output_ids"] == expected != engine.generate("ha ha ha ha", GREEDY)["output_ids"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": []}, "prompt: "),
        ({"input_ids": [[5], []]}, "input_ids: is empty"),
        ({"input_ids": [[5], [5, 10_000]]}, "input_ids: .*10000 .item 1"),
        ({"input_ids": [[5], [5] * 9000]}, "input_ids: has 9000 tokens.* 8192"),
        ({"prompt": "oak", "top_logprobs_num": 900_000}, "top_logprobs_num: "),
        ({"prompt": "oak", "image_data": "oak.png"}, "image_data: "),
    ],
)
def test_a_bad_call_raises_at_once_and_runs_nothing(engine, arguments, message, stream):
    num_steps = load(engine)["num_steps"]
    with pytest.raises(ValueError, match=f"^{message}"):
        engine.generate(**arguments, stream=stream)
    assert load(engine)["num_steps"] == num_steps


def test_an_empty_prompt_can_be_read(engine):
    empty, other = engine.generate(None, {"max_new_tokens": 0}, [[], [5]], return_logprob=True)
    assert essence(empty) == ("", [], {"type": "length", "length": 0}, (0, 0))
    assert empty["meta_info"]["input_token_logprobs"] == []
    assert other["meta_info"]["prompt_tokens"] == 1


def test_the_cache_is_shared_only_under_one_salt(engine):
    replies = [
        engine.generate(None, GREEDY, [5] * 100, cache_salt=salt) for salt in ("a", "b", None, "a")
    ]
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 0, 0, 99]


def test_an_abort_ends_only_what_it_names(engine):
    streams = [
        engine.generate("oak", ENDLESS, stream=True, rid=rid) for rid in ("a10", "a1_9", "b")
    ]
    batch = engine.generate(["oak"] * 3, ENDLESS | {"n": 2}, stream=True, rid="a1")
    assert not engine.flush_cache()
    for rid, num_left in ("a", 9), ("a1_0_1", 8), ("a1_1", 6), ("a1", 3):
        engine.abort_request(rid)
        assert num_requests(engine) == num_left
    batch.close()
    engine.abort_request("a", prefix=True)
    assert num_requests(engine) == 1
    engine.abort_request(abort_all=True)
    assert [[*each][-1]["meta_info"]["finish_reason"]["type"] for each in streams] == ["abort"] * 3
    with pytest.raises(ValueError, match="rid"):
        engine.abort_request("")


@pytest.mark.parametrize("num_read", [0, 2])
def test_a_dropped_stream_aborts_running_and_queued_requests(engine, num_read):
    stream = engine.generate("oak", ENDLESS | {"n": 600}, stream=True)
    for _ in range(num_read):
        next(stream)
    assert num_requests(engine) == 600
    del stream
    assert num_requests(engine) == 0


def test_ctrl_c_aborts_and_leaves_the_engine_usable(engine):
    def interrupt():
        wait_until_busy(engine)
        os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            engine.generate("oak", ENDLESS)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert num_requests(engine) == 0
    assert len(engine.generate("oak", GREEDY)["output_ids"]) == 24


@pytest.mark.parametrize("stream", [False, True])
def test_a_cancelled_task_aborts(engine, stream):
    async def consume():
        reply = await engine.async_generate("oak", ENDLESS, stream=stream)
        async for _ in reply:
            pass

    async def main():
        task = asyncio.create_task(consume())
        await asyncio.to_thread(wait_until_busy, engine)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert num_requests(engine) == 0

    asyncio.run(main())


def test_threads_and_event_loops_share_an_engine(engine):
    prompts = [f"oak {number}" for number in range(4)]
    expected = [essence(reply) for reply in engine.generate(prompts, GREEDY)]

    async def every_way(prompt):
        stream, plain = await asyncio.gather(
            engine.async_generate(prompt, GREEDY, stream=True),
            engine.async_generate(prompt, GREEDY),
        )
        return [event async for event in stream][-1], plain, engine.generate(prompt, GREEDY)

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda prompt: asyncio.run(every_way(prompt)), prompts)
    assert [[*map(essence, replies)] for replies in results] == [[each] * 3 for each in expected]


def test_the_progress_bar_needs_a_terminal_or_a_request(engine, capsys):
    engine.generate(["oak", "ash"], GREEDY)
    assert capsys.readouterr() == ("", "")
    engine.generate(["oak", "ash"], GREEDY, progress_bar=True)
    assert "2/2 48 tokens" in capsys.readouterr().err


def test_info_describes_the_engine(engine, small_model):
    engine.generate("oak", GREEDY)
    info = engine.get_server_info()
    assert (info["status"], info["dtype"], info["max_req_input_len"]) == ("ready", "float32", 8191)
    assert info["last_gen_throughput"] > 0
    model = engine.get_model_info()
    assert (model["model_path"], model["architectures"]) == (small_model, ["LlamaForCausalLM"])


def test_a_profile_covers_the_work_done(engine):
    engine.start_profile()
    engine.generate("oak", GREEDY | {"max_new_tokens": 2})
    profile = engine.stop_profile()
    assert profile.kernels
    assert profile.span_s > 0
    with pytest.raises(ValueError, match=r"^stop_profile: "):
        engine.stop_profile()
