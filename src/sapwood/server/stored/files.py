"""/v1/files."""

import errno
import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from typing import BinaryIO, cast

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from sapwood.engine.inputs import fields
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.server.http.body import chunks
from sapwood.server.http.description import described, noted
from sapwood.server.http.guard import caller_of
from sapwood.server.http.responses import json_response
from sapwood.server.stored.access import (
    Page,
    as_number,
    in_store,
    lifetime_s_of,
    page_query,
    page_shape,
)
from sapwood.storage.files import File, Files

MAX_FILENAME_CHARACTERS = 512
_MAX_PAGE = 10_000
_MAX_FORM_FIELDS = 8
_CHUNK_BYTES = 1 << 20

_FILE = {
    "id!": str,
    "object!": "file",
    "bytes!": int,
    "created_at!": int,
    "expires_at": int,
    "filename!": str,
    "purpose!": ("batch", "batch_output"),
    "status!": "processed",
}
_UPLOAD = {
    "file!": noted(bytes, "Requests, one JSON object a line."),
    "purpose": "batch",
    "expires_after[anchor]": "created_at",
    "expires_after[seconds]": int,
}


def routes(files: Files) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/files")
    @described(
        "Stores a batch's input.", body=_UPLOAD, body_type="multipart/form-data", reply=_FILE
    )
    async def upload_file(request: Request) -> Response:
        tenant = caller_of(request).tenant
        await in_store(files.check_room, tenant)
        form = await _read_form(request)
        try:
            upload = form.get("file")
            if not isinstance(upload, UploadFile):
                raise RequestError("file", "must be an uploaded file, with a filename")
            if (purpose := form.get("purpose", "batch")) != "batch":
                raise RequestError("purpose", f"must be batch, not {fields.shown(purpose)}")
            # Only ever a label: the content is kept under its id.
            filename = fields.string("filename", upload.filename, MAX_FILENAME_CHARACTERS)
            content = _content(upload.file)
            file = await in_store(files.add, tenant, content, filename, "batch", _lifetime_s(form))
        finally:
            await form.close()
        return json_response(_shown(file))

    @router.get("/v1/files")
    @described(
        "Lists the files, newest first.",
        query={**page_query(_MAX_PAGE), "order": ("asc", "desc"), "purpose": str},
        reply=page_shape(_FILE),
    )
    async def list_files(request: Request) -> Response:
        page, purpose = Page(request, _MAX_PAGE, _MAX_PAGE), request.query_params.get("purpose")
        found = await in_store(
            files.page, caller_of(request), page.after, page.limit + 1, page.ascends, purpose
        )
        return json_response(page.of(list(map(_shown, found))))

    @router.get("/v1/files/{file_id}")
    @described("Describes a file.", reply=_FILE)
    async def retrieve_file(request: Request, file_id: str) -> Response:
        return json_response(_shown(await in_store(files.get, caller_of(request), file_id)))

    @router.get("/v1/files/{file_id}/content")
    @described("Downloads a file.", reply=bytes, reply_type="application/octet-stream")
    async def download_file(request: Request, file_id: str) -> Response:
        content = await in_store(files.open, caller_of(request), file_id)
        headers = {
            "content-length": str(os.fstat(content.fileno()).st_size),
            "content-disposition": f'attachment; filename="{file_id}.jsonl"',
            "x-content-type-options": "nosniff",
        }
        return StreamingResponse(_content(content), 200, headers, "application/octet-stream")

    @router.delete("/v1/files/{file_id}")
    @described(
        "Deletes a file. A batch that reads it runs on.",
        reply={"id!": str, "object!": "file", "deleted!": bool},
    )
    async def delete_file(request: Request, file_id: str) -> Response:
        await in_store(files.delete, caller_of(request), file_id)
        return json_response({"id": file_id, "object": "file", "deleted": True})

    return router


async def _read_form(request: Request) -> FormData:
    """A large file goes to a nameless temporary one, not into memory."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError("body", "must be multipart/form-data, with the fields file and purpose")
    async with aclosing(cast(AsyncGenerator[bytes, None], chunks(request))) as stream:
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


def _lifetime_s(form: FormData) -> int | None:
    anchor, seconds = form.get("expires_after[anchor]"), form.get("expires_after[seconds]")
    if anchor is None and seconds is None:
        return None
    return lifetime_s_of("expires_after", {"anchor": anchor, "seconds": as_number(seconds)})


def _content(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")


def _shown(file: File) -> Json:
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
