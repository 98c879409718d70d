"""A stream, joined, equals the plain reply."""

import pytest

from tests.server.replies import CHAT, COMPLETIONS, PROMPTS, both_ways, roughly
from tests.server.running import events_of, read_chunks

both_routes = pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
LOGPROBS = {CHAT: {"logprobs": True, "top_logprobs": 2}, COMPLETIONS: {"logprobs": 2}}


@both_routes
@pytest.mark.parametrize("seed", range(3))
def test_sampled_choices_with_logprobs(server, path, seed):
    fields = {"seed": seed, "n": 2, "max_tokens": 12, "stop": ["th", "er"], **LOGPROBS[path]}
    choices, usage = both_ways(server, path, **fields)
    entries = [choice["logprobs"]["content" if path == CHAT else "tokens"] for choice in choices]
    assert sum(map(len, entries)) == usage["completion_tokens"]


@both_routes
def test_characters_split_over_tokens(server, forcing, path):
    (choice,), usage = both_ways(server, path, **forcing("go 森x🌲 ok"))
    assert (choice["text"], choice["finish"]) == ("go 森x🌲 ok", "length")
    assert usage["completion_tokens"] > 5


@both_routes
@pytest.mark.parametrize(
    ("stop", "text"), [("een bl", "red gr"), ("red", ""), ("blue", "red green "), ("d g", "re")]
)
def test_no_part_of_a_stop_string_is_sent(server, forcing, path, stop, text):
    (choice,), _ = both_ways(server, path, **forcing("red green blue"), stop=[stop])
    assert (choice["text"], choice["finish"], choice["matched"]) == (text, "stop", stop)


@both_routes
def test_the_start_of_a_stop_string_is_released_at_the_end(server, forcing, path):
    (choice,), _ = both_ways(server, path, **forcing("red green blue"), stop="blues")
    assert (choice["text"], choice["finish"]) == ("red green blue", "length")


@both_routes
@pytest.mark.parametrize("max_tokens", [2, 3])
def test_eos_beats_the_limit_and_nothing_follows_it(server, forcing, path, max_tokens):
    fields = forcing("yes<|im_end|> no") | {"max_tokens": max_tokens}
    (choice,), usage = both_ways(server, path, **fields)
    assert (choice["text"], choice["finish"], choice["matched"]) == ("yes", "stop", 2)
    assert usage["completion_tokens"] == 2


def test_a_chat_stream_opens_each_choice_with_its_role(server):
    events = server.stream(CHAT, **PROMPTS[CHAT], n=2, max_tokens=3)
    assert len({event["id"] for event in events}) == 1
    assert {event["object"] for event in events} == {"chat.completion.chunk"}
    for index in range(2):
        parts = [event["choices"][0] for event in events]  # no usage event, unless asked for
        opening, *rest = (part["delta"] for part in parts if part["index"] == index)
        assert opening == {"role": "assistant", "content": ""}
        assert not any("role" in delta for delta in rest)


def test_usage_on_every_event(server):
    options = {"continuous_usage_stats": True}
    body = {"prompt": [5, 6], "max_tokens": 6, "ignore_eos": True, "stream_options": options}
    counts = [event["usage"]["completion_tokens"] for event in server.stream(COMPLETIONS, **body)]
    assert counts == sorted(set(counts)) and counts[-1] == 6


def test_native_events_are_cumulative(server):
    params = {"max_new_tokens": 12, "sampling_seed": 3, "n": 2}
    body = {"text": ["Oak", "Ash"], "sampling_params": params, "return_logprob": True}
    plain, events = server.post("/generate", **body), server.stream("/generate", **body)
    assert len(plain) == 4
    for index, whole in enumerate(plain):
        own = [event for event in events if event["index"] == index]
        assert all(whole["text"].startswith(event["text"]) for event in own)
        assert (own[-1]["text"], own[-1]["output_ids"]) == (whole["text"], whole["output_ids"])
        for key in "finish_reason", "completion_tokens", "output_token_logprobs":
            assert own[-1]["meta_info"][key] == roughly(whole["meta_info"][key])


@pytest.mark.parametrize("path", ["/generate", CHAT, COMPLETIONS])
def test_each_event_is_one_http_chunk(server, path):
    params = {"max_new_tokens": 8, "n": 2}
    native = {"text": "Oak", "sampling_params": params}
    body = PROMPTS[path] | {"max_tokens": 8, "n": 2} if path in PROMPTS else native
    with server.send(path, **body, stream=True) as connection:
        chunks = read_chunks(connection)
    assert all(chunk.index("\n") == len(chunk) - 2 for chunk in chunks)
    assert len(events_of("".join(chunks))) == len(chunks) - 1 >= 2
