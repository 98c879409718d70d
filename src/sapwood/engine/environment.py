"""The environment of the processes that Sapwood starts."""

import os
from pathlib import Path

_KEYS = ("SAPWOOD_API_KEY", "SAPWOOD_ADMIN_API_KEY")  # of which a child has no need
_INSTALLED = ("site-packages", "dist-packages")  # those must follow the standard library


def child_environment() -> dict[str, str]:
    """Makes the child import this same Sapwood, even if it is not installed."""
    environment = {name: value for name, value in os.environ.items() if name not in _KEYS}
    root = Path(__file__).resolve().parents[2]
    if root.name not in _INSTALLED:
        paths = [str(root), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment
