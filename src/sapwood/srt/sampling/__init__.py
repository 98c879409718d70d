"""SGLang's import path."""
