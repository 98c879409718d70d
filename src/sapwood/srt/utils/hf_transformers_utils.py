from sapwood.lang.loading import get_tokenizer

__all__ = ["get_tokenizer"]
