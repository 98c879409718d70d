"""Whether the C++ extension was built. Sapwood also runs without it."""

import logging
from functools import cache
from importlib import import_module

logger = logging.getLogger(__name__)

HOW_TO_BUILD = (
    "install a C++20 compiler (such as g++ 11 or later) and Python's headers, then run "
    "`pip install .` in Sapwood's folder again"
)


@cache
def is_built() -> bool:
    """A build that cannot load, say against an older C++ library, counts as none."""
    try:
        import_module("sapwood.kernels.cpu._native")
    except ImportError as error:
        if not isinstance(error, ModuleNotFoundError):
            logger.warning("The CPU kernels cannot be loaded: %s", error)
        return False
    return True
