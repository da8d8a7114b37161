"""The routes of the server."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from affectnet.errors import InputError
from affectnet.inference.server.limits import Limits
from affectnet.inference.server.options import RequestOptions
from affectnet.inference.server.recordings import validate_recording, write_playback_wav
from affectnet.inference.server.security import SecurityMiddleware
from affectnet.inference.server.service import PredictionService
from affectnet.inference.server.uploads import UploadReceiver, read_upload
from affectnet.inference.server.worker import Worker

log = logging.getLogger(__name__)

STATIC_DIRECTORY = Path(__file__).with_name("static")
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Each of these threads holds one upload in memory.
DECODER_THREAD_COUNT = 2
RESPONSE_CHUNK_BYTES = 1 << 20

type UploadHandler = Callable[[Request, RequestOptions], Awaitable[Response]]


def create_app(service: PredictionService, worker: Worker, limits: Limits, is_loopback: bool) -> ASGIApp:
    """Create the ASGI application. ``is_loopback`` says whether it is bound to a loopback address."""
    receiver, handlers = UploadReceiver(limits), UploadHandlers(service, worker, limits)
    description = service.describe_model() | asdict(limits)
    routes = [
        *_create_static_routes(),
        Route("/info", JSONResponse(description), methods=["GET"]),
        Route("/predict", UploadEndpoint(receiver, handlers.predict_rows), methods=["POST"]),
        Route("/analyze", UploadEndpoint(receiver, handlers.stream_analysis), methods=["POST"]),
        Route("/decode", UploadEndpoint(receiver, handlers.decode_recording), methods=["POST"]),
    ]
    exception_handlers = dict.fromkeys((HTTPException, InputError, Exception), _create_error_response)
    app = Starlette(routes=routes, exception_handlers=exception_handlers)
    app.router.redirect_slashes = False
    return SecurityMiddleware(app, is_loopback)


class UploadEndpoint:
    """An ASGI endpoint whose uploads stay open until the response, which may be streamed, has been sent."""

    def __init__(self, receiver: UploadReceiver, handler: UploadHandler) -> None:
        self._receiver, self._handler = receiver, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with suppress(ClientDisconnect):
            async with self._receiver.open_form(request) as form:
                response = await self._handler(request, RequestOptions.from_form(form))
                await response(scope, receive, send)


class UploadHandlers:
    """The handlers of the requests that upload a recording. An invalid one is rejected before it is queued."""

    def __init__(self, service: PredictionService, worker: Worker, limits: Limits) -> None:
        self._service, self._worker, self._limits = service, worker, limits
        self._decoders = ThreadPoolExecutor(DECODER_THREAD_COUNT, "affectnet-decode")

    async def predict_rows(self, request: Request, options: RequestOptions) -> Response:
        """Respond with the rows of ``Predictor.predict`` as a JSON list."""
        await self._run_in_decoder(self._validate_request, options)
        with self._worker.submit_job(partial(self._service.predict_rows, options)) as job:
            async for _ in job.iter_progress():
                if await request.is_disconnected():
                    raise ClientDisconnect
            return JSONResponse(job.get_result())

    async def stream_analysis(self, request: Request, options: RequestOptions) -> Response:
        """Respond with lines of JSON: ``progress`` events, and then either a ``result`` or an ``error``."""
        await self._run_in_decoder(self._validate_request, options)

        async def iter_events() -> AsyncIterator[str]:
            # Starlette cancels this generator when the client disconnects.
            with self._worker.submit_job(partial(self._service.analyze_recording, options)) as job:
                async for progress in job.iter_progress():
                    yield _format_event(progress=progress)
                try:
                    last_event = _format_event(result=job.get_result())
                except Exception as error:  # The status has been sent already.
                    if not isinstance(error, HTTPException | InputError):
                        log.exception("The analysis failed.")
                    last_event = _format_event(error=_to_http_exception(error).detail)
            yield last_event

        return StreamingResponse(iter_events(), media_type="application/x-ndjson")

    async def decode_recording(self, request: Request, options: RequestOptions) -> Response:
        """Respond with the recording as a 16 kHz WAV file, which is mono unless ``speakers`` is "channels"."""
        await self._run_in_decoder(self._validate_request, options)
        output = await self._run_in_decoder(_create_playback_file, options)
        return StreamingResponse(_iter_chunks(output), media_type="audio/wav")

    def _validate_request(self, options: RequestOptions) -> None:
        duration = validate_recording(read_upload(options.audio), self._limits)
        options.validate_workload(duration, self._limits.max_seconds)

    async def _run_in_decoder[Result](
        self, function: Callable[[RequestOptions], Result], options: RequestOptions
    ) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._decoders, function, options)


def _create_static_routes() -> Iterator[Route]:
    """Yield a route with the content of each of the page's files, so that no request path reaches the file system."""
    for suffix, media_type in MEDIA_TYPES.items():
        for path in STATIC_DIRECTORY.glob(f"*{suffix}"):
            response = Response(path.read_bytes(), media_type=media_type)
            yield Route("/" if path.name == "index.html" else f"/{path.name}", response, methods=["GET"])


def _create_playback_file(options: RequestOptions) -> IO[bytes]:
    output = TemporaryFile()  # noqa: SIM115 (_iter_chunks closes it)
    write_playback_wav(read_upload(options.audio), output, keep_channels=options.speakers == "channels")
    return output


def _iter_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(partial(file.read, RESPONSE_CHUNK_BYTES), b"")


def _format_event(**event: Any) -> str:
    return json.dumps(event, allow_nan=False) + "\n"


def _to_http_exception(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, InputError):
        return HTTPException(HTTPStatus.BAD_REQUEST, str(error))
    return HTTPException(HTTPStatus.INTERNAL_SERVER_ERROR, "An internal error occurred. The server's log has details.")


async def _create_error_response(request: Request, error: Exception) -> Response:
    exception = _to_http_exception(error)
    return JSONResponse({"error": exception.detail}, exception.status_code, exception.headers)
