"""Divides the devices' memory among models. Numbers only.

A model's share never depends on which others are loaded, so neither does its context.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from sapwood.protocol.footprint import Footprint, Share

Claim = tuple[Sequence[str], int]  # its ranks' devices, and the bytes of each


def fit(claims: Iterable[Claim], capacity: Mapping[str, int]) -> bool:
    left = dict(capacity)
    for devices, num_bytes in claims:
        for device in devices:
            left[device] -= num_bytes
    return min(left.values(), default=0) >= 0


def shares_of(footprints: Sequence[Footprint], capacity: Mapping[str, int]) -> list[Share]:
    """Each model leaves room for its company: the others, smallest first, as far as they fit.

    What is left then goes in equal parts to those of them that have a use for it.
    """
    wholes = [
        min(capacity[device] // each.devices.count(device) for device in each.devices)
        for each in footprints
    ]
    needs = [
        replace(each, least_bytes=min(each.least_bytes, whole))
        for each, whole in zip(footprints, wholes, strict=True)
    ]
    own = [each.most_bytes for each in needs]
    num_tiers = [1] * len(needs)
    for first in range(len(needs)):
        company = _company(first, needs, capacity)
        members = [needs[index] for index in company]
        num_growing = sum(each.most_bytes > each.least_bytes for each in members)
        for index, num_bytes in zip(company, _divide(members, capacity), strict=True):
            own[index] = min(own[index], num_bytes)
            num_tiers[index] = max(num_tiers[index], num_growing)
    return list(map(Share, own, wholes, num_tiers))


def _company(first: int, needs: Sequence[Footprint], capacity: Mapping[str, int]) -> list[int]:
    company = [first]
    for other in sorted(range(len(needs)), key=lambda index: needs[index].least_bytes):
        claims = [(needs[index].devices, needs[index].least_bytes) for index in (*company, other)]
        if other != first and fit(claims, capacity):
            company.append(other)
    return company


def _divide(members: Sequence[Footprint], capacity: Mapping[str, int]) -> list[int]:
    given = [each.most_bytes for each in members]
    for device, num_bytes in capacity.items():
        ranks = [i for i, each in enumerate(members) for own in each.devices if own == device]
        ranks.sort(key=lambda i: members[i].most_bytes - members[i].least_bytes)
        spare = num_bytes - sum(members[i].least_bytes for i in ranks)
        for place, i in enumerate(ranks):
            more = min(members[i].most_bytes - members[i].least_bytes, spare // len(ranks[place:]))
            given[i] = min(given[i], members[i].least_bytes + more)
            spare -= more
    return given
