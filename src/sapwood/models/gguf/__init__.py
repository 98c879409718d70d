"""GGUF files, read as the checkpoints that llama.cpp made them from."""
