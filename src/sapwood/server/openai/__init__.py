"""The OpenAI-style routes. Each request is translated to a native one."""
