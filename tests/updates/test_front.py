"""What the engine asks of its workers, and in what order. Here they only take notes."""

from pathlib import Path
from threading import RLock
from types import SimpleNamespace

import pytest

from sapwood.engine.adapters import AdapterRegistry
from sapwood.engine.api import weights
from sapwood.protocol.errors import RequestError
from sapwood.protocol.messages import Call
from sapwood.protocol.settings import ModelSettings


@pytest.fixture
def notes():
    return []


@pytest.fixture
def core(notes, monkeypatch):
    def take(call, *_, **__):
        notes.append(call)
        return {0: True}

    def fetch(checkpoint, _):
        notes.append(Call("fetch", (checkpoint.name, checkpoint.revision)))
        return Path("/", checkpoint.name)

    monkeypatch.setattr(weights.Checkpoint, "fetch", fetch)
    dispatcher = SimpleNamespace(forget_cache=lambda _: take(Call("forget_cache")))
    return SimpleNamespace(
        settings=(settings := ModelSettings("oak", revision="v1", enable_lora=True)),
        info=SimpleNamespace(eos_token_ids=[]),
        tokenizer=None,
        adapters=AdapterRegistry(settings, supervisor=None),
        supervisor=SimpleNamespace(
            call=take, call_each=take, change=take, changing=RLock(), dispatcher=dispatcher
        ),
        abort=lambda *_: take(Call("abort")),
        load=lambda: SimpleNamespace(num_waiting=0),
    )


@pytest.fixture
def updates(core):
    return weights.WeightUpdates(core)


def test_an_update_does_not_change_what_a_later_one_reads(updates, notes):
    updates.from_disk(weights.DiskUpdate(model_path="ash", load_format="pt"))
    updates.from_disk(weights.DiskUpdate(model_path="ash"))
    updates.from_disk(weights.DiskUpdate(model_path="oak"))
    fetched = [each.arguments for each in notes if each.method == "fetch"]
    assert fetched == [("ash", None), ("ash", None), ("oak", "v1")]
    formats = [each.arguments[1] for each in notes if each.method == "stage_checkpoint"]
    assert formats == ["pt", "auto", "auto"]


def test_every_name_that_an_update_gave_means_the_base_even_with_a_colon(core, updates):
    for path in "run-12:30", "ash":
        updates.from_disk(weights.DiskUpdate(model_path=path))
    for model in "oak", "run-12:30", "ash", "default", "", None:
        assert core.adapters.named_in(model) is None
    with pytest.raises(RequestError, match="called 'sql'"):
        core.adapters.named_in("run-12:30:sql")
    with pytest.raises(RequestError, match=r"'elm' is not served: choose from 'ash'$"):
        core.adapters.named_in("elm")
    assert AdapterRegistry(ModelSettings("oak"), supervisor=None).named_in("elm") is None


def test_requests_are_aborted_behind_the_barrier_and_the_router_forgets_their_cache(updates, notes):
    updates.from_disk(weights.DiskUpdate(model_path="ash", abort_all_requests=True))
    assert [each.method for each in notes][2:] == [
        *(
            "close_barrier",
            "abort",
            "close_barrier",
            "forget_cache",
            "apply_weights",
            "open_barrier",
        )
    ]
