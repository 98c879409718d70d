"""OpenAI's API, and the routes that other engines have added beside it."""
