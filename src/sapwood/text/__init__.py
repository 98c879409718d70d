"""Text in and out: tokenizers, chat templates, detokenizing and stop strings."""
