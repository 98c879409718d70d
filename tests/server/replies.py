"""Puts streamed and plain replies of both OpenAI-style routes into one comparable form."""

import pytest

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "Name a tree."}]
PROMPTS = {CHAT: {"messages": MESSAGES}, COMPLETIONS: {"prompt": "Name a tree."}}


def joined(events):
    """The choices, in order, of a stream's events or of a plain reply in a list."""
    choices = {}
    for part in (part for event in events for part in event["choices"]):
        choice = choices.setdefault(part["index"], {"text": "", "logprobs": {}, "finish": None})
        assert choice["finish"] is None, "nothing follows a choice's finish"
        message = part.get("message") or part.get("delta")
        choice["text"] += message["content"] if message else part["text"]
        for key, entries in (part["logprobs"] or {}).items():
            choice["logprobs"].setdefault(key, []).extend(entries)
        choice["finish"], choice["matched"] = part["finish_reason"], part["matched_stop"]
    assert all(choice["finish"] for choice in choices.values())
    return [choices[index] for index in range(len(choices))]


def both_ways(server, path, **fields):
    """Checks that the stream, joined, is the plain reply. Returns its choices and usage."""
    body = PROMPTS[path] | fields
    plain = server.post(path, **body)
    *events, last = server.stream(path, **body, stream_options={"include_usage": True})
    assert joined(events) == roughly(joined([plain]))
    assert last["choices"] == []
    for usage in plain["usage"], last["usage"]:
        del usage["prompt_tokens_details"]  # the second request finds the first in the cache
    assert last["usage"] == plain["usage"]
    return joined([plain]), plain["usage"]


def roughly(value):
    """Equal to a like value whose floats differ by float32's rounding."""
    if isinstance(value, dict):
        return {key: roughly(each) for key, each in value.items()}
    if isinstance(value, list):
        return [roughly(each) for each in value]
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value
