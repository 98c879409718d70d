"""Draft heads as they are published: their configs and tensors, and how they are loaded."""
