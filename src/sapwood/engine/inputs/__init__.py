"""From a `GenerateInput` to a `Request`: checks, tokens, media, grammars and sessions."""
