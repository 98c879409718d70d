"""What the store raises. The messages reach clients, so they name no path."""


class StorageError(Exception):
    """The folder cannot be read or written."""


class NotFoundError(StorageError):
    def __init__(self, kind: str, given_id: str) -> None:
        super().__init__(f"no {kind} has the id {given_id[:80]!a}")


class FullError(StorageError):
    """A limit on what is stored has been reached."""


class DiskFullError(StorageError):
    def __init__(self) -> None:
        super().__init__("the disk is full: free some space on the one under --file-storage-path")


class DisabledError(StorageError):
    def __init__(self) -> None:
        super().__init__("this server stores nothing: it was started with --disable-storage")
