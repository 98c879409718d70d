"""HTTP: the native and the OpenAI-style routes, each a thin layer on the engine's core."""
