"""Sapwood's own CPU kernels. All but `extension` and `threads` need the C++ in csrc/ built."""
