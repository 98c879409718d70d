"""GGUF's block types on a card: every bit of a file's blocks, moved into `planar`'s planes."""
