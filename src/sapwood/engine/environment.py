"""The environment of the processes that Sapwood starts."""

import os
from pathlib import Path

_KEYS = ("SAPWOOD_API_KEY", "SAPWOOD_ADMIN_API_KEY")  # of which a child has no need
_INSTALLED = ("site-packages", "dist-packages")  # those must follow the standard library

# By default OpenMP's threads spin for milliseconds, which stalls a CPU that others share, and
# OpenBLAS's spin on every core while NumPy is imported.
QUIET_THREADS = {"GOMP_SPINCOUNT": "3000", "OPENBLAS_THREAD_TIMEOUT": "16"}


def child_environment() -> dict[str, str]:
    """Makes the child import this same Sapwood, even if it is not installed."""
    environment = {name: value for name, value in os.environ.items() if name not in _KEYS}
    environment = QUIET_THREADS | environment
    root = Path(__file__).resolve().parents[2]
    if root.name not in _INSTALLED:
        paths = [str(root), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment
