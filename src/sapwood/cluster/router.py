"""The engine's routing policy, as Ray Serve asks for one."""

from typing import Any

import msgspec
from msgspec import Raw
from ray.serve.request_router import RequestRouter

from sapwood.engine.replicas.routing import ReplicaRouter, prefix_keys

_GUESSED_CACHE_TOKENS = 1 << 18  # until a replica has reported its own


class _CacheFields(msgspec.Struct):
    """The fields of any API that shape the cache, undecoded."""

    model: Raw = Raw()
    lora_path: Raw = Raw()
    cache_salt: Raw = Raw()
    extra_key: Raw = Raw()
    system: Raw = Raw()
    tools: Raw = Raw()
    messages: Raw = Raw()
    text: Raw = Raw()
    prompt: Raw = Raw()
    input_ids: Raw = Raw()
    input: Raw = Raw()
    query: Raw = Raw()


def keys_of(body: bytes) -> list[int]:
    """Nothing is tokenized: as a conversation grows, so does its JSON, at the end."""
    try:
        fields = msgspec.structs.astuple(msgspec.json.decode(body, type=_CacheFields))
    except (ValueError, RecursionError):  # whichever replica gets it says what is wrong
        return []
    return prefix_keys(b"".join(fields[4:]), b",".join(fields[:4]))


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    def initialize_state(self, method: str) -> None:
        self._router: ReplicaRouter[Any] = ReplicaRouter(method, _GUESSED_CACHE_TOKENS)

    def update_replicas(self, replicas: list[Any]) -> None:
        super().update_replicas(replicas)
        self._router.keep_only(self.curr_replicas.keys())
        sizes = [replica.routing_stats.get("cache_tokens") for replica in replicas]
        self._router.cache_tokens = min(filter(None, sizes), default=self._router.cache_tokens)

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        """In ranks: the policy's choice, and if that is full or silent, the least loaded."""
        if pending_request is None:
            return [candidate_replicas]
        context = pending_request.routing_context
        has_tried, context.should_backoff = context.should_backoff, True
        available = self.select_available_replicas(candidate_replicas)
        if has_tried or not available:
            return [candidate_replicas]
        by_id = {replica.replica_id: replica for replica in available}
        loads = {name: self.replica_queue_len_cache.get(name) or 0 for name in by_id}
        chosen = self._router.choose(loads, self._keys(pending_request))
        return [[by_id[chosen]], candidate_replicas]

    def on_request_routed(self, pending_request: Any, replica_id: Any, result: Any) -> None:
        self._router.record(replica_id, self._keys(pending_request))

    def _keys(self, pending_request: Any) -> list[int]:
        return pending_request.kwargs.get("keys", []) if self._router.reads_prompts else []
