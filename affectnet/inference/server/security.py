"""Protection against requests from other web sites, and the security headers of every response."""

import ipaddress
import re
from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
SECURITY_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_PORT_SUFFIX = re.compile(r":\d+$")


class SecurityMiddleware:
    """Reject cross-origin requests, and add ``SECURITY_HEADERS`` to each response.

    Args:
        app: The wrapped application.
        is_loopback: Whether the server is bound to a loopback address. The ``Host`` header must then name one, because
            another site could otherwise reach the server by DNS rebinding.
    """

    def __init__(self, app: ASGIApp, is_loopback: bool) -> None:
        self._app, self._is_loopback = app, is_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        error = self._find_header_error(Headers(scope=scope))
        app = JSONResponse({"error": error}, HTTPStatus.FORBIDDEN) if error else self._app
        await app(scope, receive, send_with_headers)

    def _find_header_error(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if self._is_loopback and not is_loopback_host(host):
            return f"The Host header must name a loopback address, got {host!r}. Use localhost, or set --host."
        if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
            return f"Cross-origin requests are not allowed, got Origin {origin!r} for Host {host!r}."
        return None


def is_loopback_host(host: str) -> bool:
    """Return whether the value of a ``Host`` header denotes this machine without a DNS lookup.

    >>> [is_loopback_host(host) for host in ("localhost", "127.0.0.1:80", "[::1]:80", "127.0.0.1.example.org", "")]
    [True, True, True, False, False]
    """
    name = _PORT_SUFFIX.sub("", host).strip("[]").lower()
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
