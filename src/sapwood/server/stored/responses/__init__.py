"""OpenAI's Responses API. Each request is translated to a chat request."""
