"""Turns other libraries' tokenizer files into the one kind of tokenizer that Sapwood runs."""
