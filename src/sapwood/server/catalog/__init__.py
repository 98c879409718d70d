"""The models that a server offers: their names, their memory, and when each is loaded."""
