"""Triton kernels for NVIDIA cards."""
