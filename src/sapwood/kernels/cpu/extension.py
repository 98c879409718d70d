"""Whether the C++ extension was built. Sapwood also runs without it."""

from importlib.util import find_spec

HOW_TO_BUILD = (
    "install a C++20 compiler (such as g++ 11 or later) and Python's headers, then run "
    "`pip install .` in Sapwood's folder again"
)


def is_built() -> bool:
    return find_spec("sapwood.kernels.cpu._native") is not None
