"""Chooses a request's replica. It sees only bytes and loads, so a cluster uses it too."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from itertools import filterfalse, pairwise
from operator import attrgetter
from typing import Generic, TypeVar

Name = TypeVar("Name", bound=Hashable)

BYTES_PER_TOKEN = 4  # of an id, and roughly of text
# A cached prefix draws requests to a replica until it has this many times the mean load, plus this
# many requests. Without the latter, chance alone would scatter conversations under a light load.
MAX_LOAD_RATIO = 1.25
SPARE_REQUESTS = 4
# One that has lately had this many times the mean of requests draws them only up to the mean load.
MAX_SHARE_RATIO = 1.1
# A prefix from which this many prompts have branched, for each replica that holds it, is copied to
# one more. Otherwise a system prompt would draw every new conversation to one replica.
BRANCHES_PER_COPY = 8

_HALF_LIFE = 256  # in requests to the busiest replica
_MIN_BLOCK_BYTES = 16 * BYTES_PER_TOKEN
_BLOCK_SHARE = 16  # later blocks grow with their position, so that a long prompt has few


def _block_ends() -> list[int]:
    ends = [0]
    while ends[-1] < 1 << 32:
        ends.append(ends[-1] + max(_MIN_BLOCK_BYTES, ends[-1] // _BLOCK_SHARE))
    return ends


_ENDS = _block_ends()
_SIZES = [end - start for start, end in pairwise(_ENDS)]


def prefix_keys(prompt: bytes, namespace: Hashable = None) -> list[int]:
    """One for each whole block, standing for all up to its end. A collision costs only speed."""
    keys, key = [], hash(namespace)
    for start, end in pairwise(_ENDS):
        if end > len(prompt):
            break
        keys.append(key := hash((key, prompt[start:end])))
    return keys


class _CacheGuess(Generic[Name]):
    """A guess at what its cache holds: the prompts most recently sent there."""

    def __init__(self, name: Name, num_recent: float) -> None:
        self.name = name
        self.num_recent = num_recent  # requests, of which old ones count for less
        self.num_bytes = 0
        # From a key to its block's size, least recently used first. As in the cache itself, a
        # block precedes those before it in its prompt, so what remains of a prompt is a prefix.
        self.blocks: OrderedDict[int, int] = OrderedDict()
        self.branches: dict[int, int] = {}  # how many different blocks have followed that one

    def remember(self, keys: list[int], capacity_bytes: int) -> None:
        blocks = self.blocks
        num_matched = len(keys) - bisect_left(keys[::-1], True, key=blocks.__contains__)
        for place in reversed(range(num_matched, len(keys))):
            blocks[keys[place]] = _SIZES[place]
        for key in reversed(keys[:num_matched]):
            blocks.move_to_end(key)
        if 0 < num_matched < len(keys):  # a turn too short to fill a block is no branch
            last = keys[num_matched - 1]
            self.branches[last] = self.branches.get(last, 0) + 1
        self.num_bytes += _ENDS[len(keys)] - _ENDS[num_matched]
        while self.num_bytes > capacity_bytes:
            key, size = blocks.popitem(last=False)
            self.branches.pop(key, None)
            self.num_bytes -= size


class ReplicaRouter(Generic[Name]):
    """For one thread at a time."""

    def __init__(self, method: str, cache_tokens: int) -> None:
        """`method` is a --load-balance-method, and `cache_tokens` the size of one replica's."""
        self.cache_tokens = cache_tokens
        self.reads_prompts = method == "cache_aware"
        self._reads_loads = method != "round_robin"
        self._replicas: dict[Name, _CacheGuess[Name]] = {}

    def choose(self, loads: Mapping[Name, int], keys: list[int]) -> Name:
        """`loads` has the unfinished requests of each replica that may be chosen."""
        self._meet(loads)
        if self.reads_prompts:
            candidates = _best_holders(self._willing(loads), keys)
        else:
            candidates = [self._replicas[name] for name in loads]
        if self._reads_loads:
            least = min([loads[replica.name] for replica in candidates])
            candidates = [replica for replica in candidates if loads[replica.name] == least]
        return min(candidates, key=attrgetter("num_recent")).name

    def record(self, name: Name, keys: list[int]) -> None:
        """Call once a request has gone to a replica, whoever chose it."""
        self._meet([name])
        replica = self._replicas[name]
        replica.remember(keys, self.cache_tokens * BYTES_PER_TOKEN)
        replica.num_recent += 1
        if replica.num_recent >= 2 * _HALF_LIFE:
            for each in self._replicas.values():
                each.num_recent /= 2

    def forget(self, name: Name) -> None:
        """Its cache has been emptied, or it has gone."""
        self._replicas.pop(name, None)

    def keep_only(self, names: Iterable[Name]) -> None:
        for name in self._replicas.keys() - names:
            self.forget(name)

    def _willing(self, loads: Mapping[Name, int]) -> list[_CacheGuess[Name]]:
        """Those that are not overloaded. The least loaded is always one."""
        replicas = [self._replicas[name] for name in loads]
        mean_load = sum(loads.values()) / len(loads)
        most_recent = MAX_SHARE_RATIO * sum([each.num_recent for each in replicas]) / len(loads)
        always, at_most = (
            max(mean_load, SPARE_REQUESTS),
            MAX_LOAD_RATIO * mean_load + SPARE_REQUESTS,
        )
        return [
            replica
            for replica, load in zip(replicas, loads.values(), strict=True)
            if load <= always or (load <= at_most and replica.num_recent <= most_recent)
        ]

    def _meet(self, names: Iterable[Name]) -> None:
        """A newcomer takes its turn with the others, and does not make up for the past."""
        for name in filterfalse(self._replicas.__contains__, names):
            least = min((each.num_recent for each in self._replicas.values()), default=0)
            self._replicas[name] = _CacheGuess(name, least)


def _best_holders(replicas: list[_CacheGuess[Name]], keys: list[int]) -> list[_CacheGuess[Name]]:
    """Those with the longest match, or all of them if that prefix has earned another copy."""
    holders, num_matched, most_matched = replicas, 0, len(keys)
    place = 0  # a bisection, which begins where a new prompt fails
    while num_matched < most_matched:
        key = keys[place]
        if found := [replica for replica in holders if key in replica.blocks]:
            holders, num_matched = found, place + 1
        else:
            most_matched = place
        place = (num_matched + most_matched) // 2
    if len(holders) < len(replicas):
        last = keys[num_matched - 1]
        num_branches = sum([replica.branches.get(last, 0) for replica in holders])
        if num_branches >= BRANCHES_PER_COPY * len(holders):
            return replicas
    return holders
