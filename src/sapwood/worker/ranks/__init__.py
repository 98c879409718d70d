"""Tensor parallelism. Rank 0 plans and samples, and the others repeat its calls of the model."""
