"""Sapwood's own CPU kernels. Ask `extension` whether csrc/ is built before importing them."""
