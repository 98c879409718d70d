"""What the store raises. The messages reach clients, so they name no path."""


class StorageError(Exception):
    """The folder cannot be read or written."""


class NotFoundError(StorageError):
    def __init__(self, kind: str, given_id: str) -> None:
        super().__init__(f"no {kind} has the id {given_id[:80]!a}")


class FullError(StorageError):
    """A limit on what is stored has been reached."""
