"""What the engine asks of its workers, and in what order. Here they only take notes."""

from pathlib import Path
from threading import RLock
from types import SimpleNamespace

import pytest

from sapwood.engine import weights
from sapwood.engine.adapters import Adapters
from sapwood.protocol.errors import RequestError
from sapwood.protocol.messages import Call
from sapwood.protocol.settings import Settings


@pytest.fixture
def notes():
    return []


@pytest.fixture
def updates(notes, monkeypatch):
    def take(call, *_, **__):
        notes.append(call)
        return {0: True}

    def fetch(name, _, *, revision, download_dir):
        notes.append(Call("fetch", (name, revision)))
        return Path("/", name)

    monkeypatch.setattr(weights, "fetch", fetch)
    dispatcher = SimpleNamespace(forget_cache=lambda _: take(Call("forget_cache")))
    core = SimpleNamespace(
        settings=Settings("oak", revision="v1"),
        supervisor=SimpleNamespace(
            call=take, call_each=take, change=take, changing=RLock(), dispatcher=dispatcher
        ),
        abort=lambda _: take(Call("abort")),
        load=lambda: SimpleNamespace(num_waiting=0),
    )
    return weights.WeightUpdates(core)


def test_an_update_does_not_change_what_a_later_one_reads(updates, notes):
    updates.from_disk({"model_path": "ash", "load_format": "pt"})
    updates.from_disk({"model_path": "ash"})
    updates.from_disk({"model_path": "oak"})
    fetched = [each.arguments for each in notes if each.method == "fetch"]
    assert fetched == [("ash", None), ("ash", None), ("oak", "v1")]
    formats = [each.arguments[1] for each in notes if each.method == "stage_checkpoint"]
    assert formats == ["pt", "auto", "auto"]


def test_a_colon_in_the_name_that_an_update_gives_names_no_adapter():
    settings = Settings("oak", enable_lora=True)
    adapters = Adapters(settings, supervisor=None)
    settings.served_model_name = "run-12:30"
    assert adapters.named_in({"model": "run-12:30"}) is adapters.named_in({"model": "oak"}) is None
    with pytest.raises(RequestError, match="called 'sql'"):
        adapters.named_in({"model": "run-12:30:sql"})


def test_requests_are_aborted_behind_the_gate_and_the_router_forgets_their_cache(updates, notes):
    updates.from_disk({"model_path": "ash", "abort_all_requests": True})
    assert [each.method for each in notes][2:] == [
        *("close_gate", "abort", "close_gate", "forget_cache", "apply_weights", "open_gate")
    ]
