"""A stream, joined, equals the plain reply, however many tokens an event carries."""

import random

import pytest

from sapwood.engine.outputs.choice import Choice
from sapwood.protocol.messages import ABORTED, Event, TokenLogprobs
from tests.engine.jobs import TOKENIZER, job_of
from tests.text.samples import BOS, EOS, random_chunks, random_text


def ids_of(text):
    return TOKENIZER.encode([text])[0]


def deltas_of(chunks, finish, params, *, stream=False, logprobs=False, takes=lambda: True):
    body = {"text": "the", "sampling_params": params, "stream": stream, "return_logprob": logprobs}
    job = job_of(body)
    choice = Choice(job, 0, job.prompts[0].request, None, TOKENIZER)
    deltas = []
    for place, ids in enumerate(chunks, 1):
        scores = [TokenLogprobs(-each, [], [], []) for each in ids] if logprobs else None
        is_due = choice.add(Event(0, ids, 0, finish if place == len(chunks) else None, scores))
        if choice.finish:
            return [*deltas, choice.take()]
        if is_due and takes():
            deltas.append(choice.take())
    raise AssertionError("the choice never finished")


def joined(deltas):
    assert all(delta.finish is None for delta in deltas[:-1])
    return {
        "text": "".join(delta.text for delta in deltas),
        "ids": [each for delta in deltas for each in delta.token_ids],
        "logprobs": [each.logprob for delta in deltas for each in delta.logprobs],
        "offsets": [each for delta in deltas for each in delta.text_offsets],
        "finish": (deltas[-1].finish, deltas[-1].matched),
        "status_code": deltas[-1].status_code,
        "count": deltas[-1].completion_tokens,
    }


def expected_reply(ids, finish, params):
    """Decodes every prefix afresh, with the tokenizers library."""
    skip, keep = params["skip_special_tokens"], params["no_stop_trim"]
    for count in range(1, len(ids) + 1):
        text = TOKENIZER.decode(ids[:count], skip_special_tokens=skip)
        if found := [(text.find(stop), len(stop), stop) for stop in params["stop"] if stop in text]:
            start, length, stop = min(found)
            return text[: start + length * keep], ids[:count], ("stop", stop)
    if finish == "length":
        return text, ids, ("length", None)
    text = TOKENIZER.decode(ids if keep else ids[:-1], skip_special_tokens=skip)
    return text, ids, ("stop", ids[-1])


def test_any_chunking_gives_the_same_reply():
    rng = random.Random(0)
    for _ in range(1500):
        ids = ids_of(random_text(rng, rng.choice([10, 10, 40])))
        ids.insert(rng.randrange(len(ids)), rng.choice([BOS, 200, 399]))  # may split a character
        ids = ids[: rng.randint(1, len(ids))]
        finish = rng.choice(["stop", "length"])
        if finish == "stop" and rng.random() < 0.5:
            ids.append(EOS)
        params = {
            "stop": rng.sample(["een bl", "森🌲", "\n\n", "2.", "e t", "Å", "d"], rng.randrange(3)),
            "no_stop_trim": rng.random() < 0.3,
            "skip_special_tokens": rng.random() < 0.5,
            "stream_interval": rng.choice([1, 1, 3]),
        }
        logprobs = rng.random() < 0.5

        whole = joined(deltas_of([ids], finish, params, logprobs=logprobs))
        assert (whole["text"], whole["ids"], whole["finish"]) == expected_reply(ids, finish, params)
        assert whole["count"] == len(whole["ids"])
        assert whole["logprobs"] == [-each for each in whole["ids"] if logprobs]

        chunks = random_chunks(rng, ids[:-1])
        chunks[-1] = [*chunks[-1], ids[-1]]
        (only,) = deltas_of(chunks, finish, params, logprobs=logprobs)
        assert joined([only]) == whole
        stream = deltas_of(
            chunks, finish, params, stream=True, logprobs=logprobs, takes=lambda: rng.random() < 0.7
        )
        assert joined(stream) == whole


def test_split_characters_arrive_whole():
    chunks = [[each] for each in ids_of("go 森x🌲 ok")]
    texts = [delta.text for delta in deltas_of(chunks, "length", {}, stream=True)]
    assert "".join(texts) == "go 森x🌲 ok"
    assert "" in texts


@pytest.mark.parametrize("params", [{"stop": "een bl"}, {"stop_regex": r"e+n\sb\w"}])
def test_no_part_of_a_stop_is_sent(params):
    chunks = [[each] for each in ids_of("red green blue, the oak")]
    reply = joined(deltas_of(chunks, "length", params, stream=True))
    assert (reply["text"], reply["finish"]) == ("red gr", ("stop", "een bl"))
    assert reply["ids"] == ids_of("red green blue")


def test_a_skipped_special_token_can_be_a_stop_string():
    ids = [*ids_of("red <"), BOS, *ids_of(" blue")]
    reply = joined(deltas_of([ids], "length", {"stop": "<s>"}))
    assert (reply["text"], reply["finish"]) == ("red <", ("stop", "<s>"))


def test_offsets_point_at_each_tokens_first_character():
    ids = ids_of("red🦉 blue")
    assert joined(deltas_of([ids], "length", {}, logprobs=True))["offsets"] == [0, 3, 3, 3, 3, 4]


def test_the_interval_spares_the_first_and_last_tokens():
    deltas = deltas_of([[50]] * 9, "length", {"stream_interval": 3}, stream=True)
    assert [len(delta.token_ids) for delta in deltas] == [1, 3, 3, 2]


@pytest.mark.parametrize(
    ("finish", "params", "status_code"),
    [("abort", {}, None), ("error", {}, 500), ("length", {"stop_regex": r"(a|aa)+\1[bc]"}, 400)],
)
def test_an_early_end_keeps_the_output_so_far(finish, params, status_code):
    reply = joined(deltas_of([ids_of("red " + "a" * 80), []], finish, params))
    assert reply["finish"][0] in ABORTED and reply["status_code"] == status_code
    assert reply["text"].startswith("red aaa")
