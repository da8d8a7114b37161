"""Admission and parsing of multipart requests, within the server's limits."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import PurePosixPath

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Receive

from affectnet.inference.server.limits import Limits
from affectnet.io.memory_file import InMemoryFile

# The allowance for the multipart boundaries, the part headers and the text fields.
FORM_OVERHEAD_BYTES = 16_384
MAX_FILES, MAX_FIELDS, MAX_FIELD_BYTES = 2, 16, 1024
UPLOAD_TIMEOUT_SECONDS = 60
RETRY_AFTER_SECONDS = 5
MAX_NAME_LENGTH = 255
DEFAULT_NAME = "recording"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class UploadReceiver:
    """A parser of multipart requests that counts the open ones.

    Starlette holds a file of over 1 MB in an unnamed temporary file, so a queued request needs little memory.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._request_count = 0

    @asynccontextmanager
    async def open_form(self, request: Request) -> AsyncIterator[FormData]:
        """Receive the form of ``request``. Its files are deleted when the context exits."""
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            message = "The request must be multipart/form-data, with the recording as the file field 'audio'."
            raise HTTPException(HTTPStatus.BAD_REQUEST, message)
        if request.url.query:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "Options must be form fields, got a query string.")
        self._validate_body_size(int(request.headers.get("content-length", 0)))
        if self._request_count >= self._limits.max_requests:
            message = f"The server is busy with {self._request_count} requests. Try again in a moment."
            raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS, message, {"Retry-After": str(RETRY_AFTER_SECONDS)})

        self._request_count += 1
        try:
            limited_request = Request(request.scope, self._limit_body(request.receive))
            async with limited_request.form(
                max_files=MAX_FILES, max_fields=MAX_FIELDS, max_part_size=MAX_FIELD_BYTES
            ) as form:
                yield form
        finally:
            self._request_count -= 1

    def _limit_body(self, receive: Receive) -> Receive:
        """Wrap ``receive`` with a timeout and the size limit. A chunked request declares no size in advance."""
        byte_count = 0

        async def receive_within_limits() -> Message:
            nonlocal byte_count
            try:
                async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                    message = await receive()
            except TimeoutError:
                error = f"The upload sent no data for {UPLOAD_TIMEOUT_SECONDS} s. Try again."
                raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, error) from None
            byte_count += len(message.get("body", b""))
            self._validate_body_size(byte_count)
            return message

        return receive_within_limits

    def _validate_body_size(self, byte_count: int) -> None:
        if byte_count > self._limits.max_bytes + FORM_OVERHEAD_BYTES:
            message = (
                f"The upload exceeds the limit of {self._limits.max_megabytes:g} MB. Compress or split the recording, "
                "or start the server with a larger --max_megabytes."
            )
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def read_upload(upload: UploadFile) -> InMemoryFile:
    """Read ``upload`` into memory. This blocks, so call it in a worker thread."""
    upload.file.seek(0)
    return InMemoryFile(sanitize_file_name(upload.filename or ""), upload.file.read())


def sanitize_file_name(name: str) -> str:
    r"""Return a client's file name without directories and control characters.

    >>> [sanitize_file_name(name) for name in ("C:\\calls\\a.wav", "../b\n.mp3", "..", "")]
    ['a.wav', 'b .mp3', 'recording', 'recording']
    """
    base_name = PurePosixPath(_CONTROL_CHARACTER.sub(" ", name).replace("\\", "/")).name[-MAX_NAME_LENGTH:]
    return base_name if base_name.strip(". ") else DEFAULT_NAME
