"""Anthropic's Messages API. Each request is translated to a chat request."""
