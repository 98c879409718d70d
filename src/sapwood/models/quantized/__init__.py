"""Turns a model's matrices into `Quantized` ones: by rounding them, or from a checkpoint's own."""
