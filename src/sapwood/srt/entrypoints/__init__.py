"""Where later releases of SGLang keep the server."""
