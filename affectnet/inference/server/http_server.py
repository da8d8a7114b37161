"""The uvicorn server."""

import socket
from typing import override

import uvicorn
from huggingface_hub import constants as hub_constants

from affectnet.inference.server.app import create_app
from affectnet.inference.server.limits import Limits
from affectnet.inference.server.service import PredictionService
from affectnet.inference.server.sockets import is_loopback_socket
from affectnet.inference.server.worker import Worker

SHUTDOWN_TIMEOUT_SECONDS = 3


class HttpServer(uvicorn.Server):
    """The server of ``service`` on the socket ``listener``."""

    def __init__(self, service: PredictionService, listener: socket.socket, limits: Limits) -> None:
        self._listener, self._worker = listener, Worker()
        config = uvicorn.Config(
            create_app(service, self._worker, limits, is_loopback_socket(listener)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        super().__init__(config)

    def serve_offline(self) -> None:
        """Handle requests until a signal or ``should_exit``. No request can cause a download from the hub."""
        was_offline, hub_constants.HF_HUB_OFFLINE = hub_constants.HF_HUB_OFFLINE, True
        try:
            self.run([self._listener])
        finally:
            hub_constants.HF_HUB_OFFLINE = was_offline

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.cancel_jobs()
        await super().shutdown(sockets)
