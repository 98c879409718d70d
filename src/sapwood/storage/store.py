"""All that one folder holds."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ServerSettings
from sapwood.protocol.tenants import ANONYMOUS
from sapwood.storage.batches import Batches
from sapwood.storage.errors import DiskFullError, StorageError
from sapwood.storage.files import Files
from sapwood.storage.folder import Folder
from sapwood.storage.quota import Quota
from sapwood.storage.responses import Responses
from sapwood.storage.schema import BUDGETS


class Store:
    def __init__(
        self,
        path: Path | str,
        max_bytes: int,
        tenants: Sequence[str] = (ANONYMOUS,),
        response_lifetime_s: float | None = None,
        *,
        is_disabled: bool = False,
    ) -> None:
        """The `tenants` share `max_bytes`, and the first inherits a store of format 1.

        Responses pile up unasked, so they get a budget of their own and crowd out no file.
        """
        self._folder = Folder(path, tenants[0], is_disabled)
        for_responses = Quota("responses", max_bytes // 4, len(tenants))
        for_files = Quota("files", max_bytes - for_responses.max_bytes, len(tenants))
        self.responses = Responses(self._folder, for_responses, response_lifetime_s)
        self.files = Files(self._folder, for_files)
        self.batches = Batches(self._folder, self.files, for_files)

    def transfer(self, giver: str, taker: str) -> dict[str, int]:
        """Hands all that one tenant has stored to another. Returns how many of each kind."""
        kept = {"files": "expires_at IS NOT 0", "batches": "TRUE", "responses": "NOT is_deleted"}
        with self._folder.transaction() as connection:
            query = "SELECT count(*) FROM {} WHERE tenant = ? AND {}"
            counts = {
                table: connection.execute(query.format(table, condition), [giver]).fetchone()[0]
                for table, condition in kept.items()
            }
            # Whoever runs such a batch may lack the taker's key.
            connection.execute("UPDATE batches SET owner = NULL WHERE tenant = ?", [giver])
            for table in BUDGETS:
                query = f"UPDATE {table} SET tenant = ? WHERE tenant = ?"
                connection.execute(query, [taker, giver])
        return counts

    def purge(self) -> None:
        """Erases what has expired, and catches up on what a full disk has held up."""
        self.files.purge()
        self.batches.purge()
        self.responses.purge()
        self._folder.scrub(only_if_due=True)

    def close(self) -> None:
        """Gives up this server's batches to any other."""
        self._folder.close()


def check_folder(path: Path | str) -> None:
    """Raises StartupError for a folder that was named wrongly. Makes and upgrades nothing.

    Neither a full disk nor a working directory that is read-only is a reason not to serve chat.
    """
    folder = Folder(path)
    try:
        with suppress(DiskFullError):
            if str(path) != ServerSettings.file_storage_path:
                folder.check_writable()
        with suppress(DiskFullError):
            folder.check_format()
    except StorageError as error:
        raise StartupError(str(error)) from error
