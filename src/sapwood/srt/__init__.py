"""SGLang's import paths. Everything here is defined elsewhere."""
