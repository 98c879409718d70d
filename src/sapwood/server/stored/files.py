"""/v1/files."""

import errno
import os
from collections.abc import Iterator
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any, BinaryIO, Literal, TypedDict

from msgspec import Meta, Struct, field
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response, StreamingResponse

from sapwood.protocol.errors import RequestError, renamed
from sapwood.protocol.schema import convert, doc
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes
from sapwood.server.stored.access import Deleted, Lifetime, Page, PageQuery, in_store
from sapwood.storage.files import File, Files

_MAX_FORM_FIELDS = 8
_CHUNK_BYTES = 1 << 20

_Filename = Annotated[str, Meta(max_length=512)]
_BINARY = Meta(extra_json_schema={"type": "string", "format": "binary"})


class UploadForm(Struct):
    file: Annotated[Any, _BINARY, doc("Requests, one JSON object a line.")]
    purpose: Literal["batch"] = "batch"
    anchor: str | None = field(default=None, name="expires_after[anchor]")
    seconds: str | None = field(default=None, name="expires_after[seconds]")

    def lifetime_s(self) -> int | None:
        if self.anchor is None and self.seconds is None:
            return None
        with renamed({"expires_after": "expires_after"}):
            given = {"anchor": self.anchor, "seconds": self.seconds}
            lifetime: Lifetime = convert(given, Lifetime, "expires_after", strict=False)
        return lifetime.seconds


class FileQuery(PageQuery):
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    purpose: str | None = None


class FileReply(TypedDict):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    status: Literal["processed"]


def routes(files: Files) -> Routes:
    routes = Routes()

    @routes.add("POST", "/v1/files", upload=("multipart/form-data", UploadForm))
    async def upload_file(call: HttpCall) -> FileReply:
        """Stores a batch's input."""
        await in_store(files.check_room, call.tenant)
        form = await _read_form(call)
        try:
            given: UploadForm = convert({**form}, UploadForm)
            if not isinstance(given.file, UploadFile):
                raise RequestError("file", "must be an uploaded file, with a filename")
            # Only ever a label: the content is kept under its id.
            name, content = convert(given.file.filename, _Filename, "filename"), given.file.file
            lifetime_s = given.lifetime_s()
            file = await in_store(
                files.add, call.tenant, _content(content), name, "batch", lifetime_s
            )
        finally:
            await form.close()
        return _shown(file)

    @routes.add("GET", "/v1/files")
    async def list_files(call: HttpCall, query: FileQuery) -> Page[FileReply]:
        """Lists the files, newest first."""
        found = await in_store(files.page, call.caller, *query.wanted, query.purpose)
        return query.page(list(map(_shown, found)))

    @routes.add("GET", "/v1/files/{file_id}")
    async def retrieve_file(call: HttpCall, file_id: str) -> FileReply:
        """Describes a file."""
        return _shown(await in_store(files.get, call.caller, file_id))

    @routes.add(
        "GET", "/v1/files/{file_id}/content", reply=bytes, reply_type="application/octet-stream"
    )
    async def download_file(call: HttpCall, file_id: str) -> Response:
        """Downloads a file."""
        content = await in_store(files.open, call.caller, file_id)
        headers = {
            "content-length": str(os.fstat(content.fileno()).st_size),
            "content-disposition": f'attachment; filename="{file_id}.jsonl"',
            "x-content-type-options": "nosniff",
        }
        return StreamingResponse(_content(content), 200, headers, "application/octet-stream")

    @routes.add("DELETE", "/v1/files/{file_id}")
    async def delete_file(call: HttpCall, file_id: str) -> Deleted:
        """Deletes a file. A batch that reads it runs on."""
        await in_store(files.delete, call.caller, file_id)
        return Deleted(file_id, "file")

    return routes


async def _read_form(call: HttpCall) -> FormData:
    """A large file goes to a nameless temporary one, not into memory."""
    request = call.request
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError("body", "must be multipart/form-data, with the fields file and purpose")
    async with aclosing(call.chunks()) as stream:
        parser = MultiPartParser(request.headers, stream, max_files=1, max_fields=_MAX_FORM_FIELDS)
        try:
            return await parser.parse()
        except (MultiPartException, ValueError) as error:  # the latter from older Starlettes
            raise RequestError("body", f"not a valid form ({error!s:.100})") from None
        except OSError as error:
            message = f"the upload cannot be kept in the temporary folder ({error.strerror})"
            if error.errno == errno.ENOSPC:
                message = f"the disk is full: {message}"
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message) from None


def _content(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")


def _shown(file: File) -> FileReply:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.num_bytes,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }
