"""All that one folder holds."""

from contextlib import closing
from pathlib import Path

from sapwood.protocol.errors import StartupError
from sapwood.storage.batches import Batches
from sapwood.storage.errors import StorageError
from sapwood.storage.files import Files
from sapwood.storage.folder import Folder
from sapwood.storage.responses import Responses


class Store:
    def __init__(self, path: Path | str, max_bytes: int) -> None:
        """Responses pile up unasked, so they get a budget of their own and crowd out no file."""
        self._folder = Folder(path)
        self.responses = Responses(self._folder, max_bytes // 4)
        self.files = Files(self._folder, max_bytes - max_bytes // 4)
        self.batches = Batches(self._folder, self.files)

    def purge(self) -> None:
        self.files.purge()
        self.batches.purge()
        self.responses.purge()

    def close(self) -> None:
        """Gives up this server's batches to any other."""
        self._folder.close()


def check_folder(path: Path | str) -> None:
    """Raises StartupError if it holds what this version cannot use. Makes no folder."""
    try:
        with closing(Folder(path)) as folder, folder.transaction():
            pass
    except StorageError as error:
        raise StartupError(str(error)) from error
