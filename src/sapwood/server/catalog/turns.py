"""Which models load now, and which give way to them. It reads no clock, and changes nothing."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sapwood.server.catalog.model import HostedModel
from sapwood.server.catalog.shares import Claim, fit

# A model's turn lasts this many times as long as it took to load, so that models which must
# share memory spend most of their time serving.
TURN_FACTOR = 4
LINGER_S = 0.5  # within its turn, a model that is idle for this long has no caller coming back


class Moves(NamedTuple):
    loads: list[HostedModel]
    unloads: list[HostedModel]
    closes: list[HostedModel]  # take no more callers, and so will be idle
    refusals: list[HostedModel]  # for which nothing will ever make room


def moves_for(
    waiting: Sequence[HostedModel],
    models: Sequence[HostedModel],
    capacity: Mapping[str, int],
    now_s: float,
) -> Moves:
    """`waiting` is oldest first. A later one goes ahead only in memory that no earlier needs."""
    moves = Moves([], [], [], [])
    present = [each for each in models if each.devices]
    staying = [each for each in present if each.state != "unloading"]
    promised: list[HostedModel] = []  # memory that others have yet to leave

    def fits(*groups: Iterable[HostedModel]) -> bool:
        return fit((_claim(each) for group in groups for each in group), capacity)

    for model in waiting:
        if not fits([model], (each for each in staying if each.is_pinned)):
            if not fits([model], (each for each in staying if each.is_updated)):
                moves.refusals.append(model)
            continue  # it holds up nobody while it waits for an administrator
        if fits(present, moves.loads, [model]) and fits(staying, moves.loads, promised, [model]):
            moves.loads.append(model)
            continue
        # Of those that could go, keep as many as fit, the dearest first.
        kept = [each for each in staying if each.is_pinned]
        if not fits(kept, moves.loads, promised, [model]):
            break  # until those ahead of it have had their turn
        for each in sorted(staying, key=_dearness, reverse=True):
            if not each.is_pinned and fits(kept, moves.loads, promised, [model, each]):
                kept.append(each)
        for each in (each for each in staying if each not in kept and each.state == "loaded"):
            is_turn_over = now_s - each.loaded_s >= TURN_FACTOR * each.load_time_s
            if not each.is_busy and (is_turn_over or now_s - each.used_s >= LINGER_S):
                moves.unloads.append(each)
            elif is_turn_over:
                moves.closes.append(each)
        staying = kept
        promised.append(model)
    return moves


def _claim(model: HostedModel) -> Claim:
    if model.devices:
        return model.devices, model.rank_bytes
    assert model.footprint and model.share
    return model.footprint.devices, model.share.own_bytes


def _dearness(model: HostedModel) -> tuple[bool, bool, float]:
    """One that has begun to give way goes on. Then the longest idle, then the longest loaded."""
    is_wanted = model.is_busy or model.state == "loading"
    return not model.is_closing, is_wanted, model.loaded_s if is_wanted else model.used_s
