"""The import path that SGLang's tutorials use."""
