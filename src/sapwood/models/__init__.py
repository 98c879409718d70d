"""One decoder, a small file for each family of models, and the loading of their checkpoints."""
