"""The language's process-wide settings."""

from typing import Any


class GlobalConfig:
    """Not a dataclass, which would cost more to import than the rest of `import sapwood`."""

    def __init__(self) -> None:
        self.default_backend: Any = None
        self.verbosity = 0  # 2 prints each program's final text
        self.skip_special_tokens_in_output = True
        self.spaces_between_special_tokens_in_out = True
        self.enable_precache_with_tracing = True
        self.enable_parallel_encoding = True  # no effect: a join sends no request


global_config = GlobalConfig()
