"""The settings of the cache's lower tiers."""

import os
from dataclasses import dataclass
from typing import Any

from sapwood.protocol.settings.option import setting

_DEFAULT_FOLDER = "~/.cache/sapwood"


@dataclass(init=False, repr=False)
class TierFlags:
    """The cache's tiers

    What leaves the device can stay in host memory, in a folder, and in Valkey or Redis.
    """

    host_cache_gb: float | None = setting(
        None,
        "The most host memory for prefixes, in GiB, shared by this machine's replicas and ranks.",
        unset="two thirds of what is free on a GPU, 0 on a CPU",
        at_least=0,
    )
    cache_dir: str | None = setting(
        None, "A folder that keeps prefixes across restarts. Servers may share it.", unset="none"
    )
    cache_url: str | None = setting(
        None,
        "A Valkey or Redis server that keeps prefixes across machines, as `valkey://host:6379`.",
        unset="`SAPWOOD_CACHE_URL`, or none",
        secret=True,
    )
    max_cache_gb: float = setting(
        32.0,
        "The most that folder may hold, in GiB. Likewise that server, if it has no `maxmemory`.",
        above=0,
    )
    enable_hierarchical_cache: bool = setting(
        False, "Never needed on a GPU. On a CPU it turns on the host tier."
    )
    hicache_size: int = setting(
        0, "The host tier of each rank, in GB. `--host-cache-gb` outranks it.", at_least=0
    )
    hicache_ratio: float | None = setting(
        None, "Or else that tier as a multiple of the device's KV cache.", above=0
    )
    hicache_storage_backend: str | None = setting(
        None,
        "`file` sets `--cache-dir`, to `SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR` or "
        f"`{_DEFAULT_FOLDER}`.",
        choices=("file",),
        instead=dict.fromkeys(
            ("mooncake", "hf3fs", "nixl", "aibrix", "eic", "dynamic"), "--cache-url or --cache-dir"
        ),
    )

    @property
    def has_stores(self) -> bool:
        return bool(self.cache_dir or self.cache_url)

    def has_host_cache(self, device_type: str) -> bool:
        if self.host_cache_gb is not None:
            return self.host_cache_gb > 0
        is_asked = self.enable_hierarchical_cache or self.hicache_size or self.hicache_ratio
        return device_type == "cuda" or bool(is_asked)


def stores_from_environment(given: dict[str, Any]) -> dict[str, Any]:
    """Defaults for those that are not given."""
    defaults = {}
    if url := os.environ.get("SAPWOOD_CACHE_URL"):
        defaults["cache_url"] = url
    if str(given.get("hicache_storage_backend")).lower() == "file":
        folder = os.environ.get("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR")
        defaults["cache_dir"] = folder or _DEFAULT_FOLDER
    return defaults
