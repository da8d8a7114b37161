"""The listening socket. It is bound before the model is loaded, so that a busy port is reported at once."""

import errno
import ipaddress
import socket

from affectnet.errors import InputError

MAX_PORT = 65_535


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a TCP socket that listens on ``host`` and ``port``. Port 0 selects a free one."""
    if not 0 <= port <= MAX_PORT:
        raise InputError(f"--port must be between 0 and {MAX_PORT}, got {port}.")
    if not host:  # An empty string would mean all interfaces.
        raise InputError("--host must not be empty. Use 127.0.0.1 for this machine, or 0.0.0.0 for all interfaces.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use. Stop the other program, or choose another --port.") from error
        raise InputError(f"Cannot listen on --host {host} and --port {port} ({error.strerror}).") from error
    # Connections inherit this option. Nagle's algorithm would delay each response body by about 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def is_loopback_socket(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def format_url(listener: socket.socket) -> str:
    """Return the URL at which a browser on this machine reaches ``listener``."""
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
