"""Runs an application on a TCP port, by default on loopback."""

import errno
import ipaddress
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from cascade_hqp.core.errors import InputError
from cascade_hqp.web.auth import TOKEN_PARAMETER

LOOPBACK_HOST = "127.0.0.1"

_SHUTDOWN_TIMEOUT_SECONDS = 5


def is_loopback_host(host: str) -> bool:
    """Whether a server that listens on `host` is reachable only from this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bind_socket(port: int | None, default_port: int, host: str = LOOPBACK_HOST) -> socket.socket:
    """Listen on `port` or, if it is None, on `default_port` or else any free port.

    Requests queue on the socket until `run_server` accepts them.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, default_port if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return bind_socket(0, default_port, host)
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            remedy = "Choose another with --port, or 0 for any free port."
            raise InputError(f"Cannot listen on port {port}: {os.strerror(error.errno)}. {remedy}") from error
        raise InputError(f"Cannot listen on {host!r}, port {port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(listener: socket.socket, token: str | None = None) -> str:
    query = f"?{TOKEN_PARAMETER}={token}" if token else ""
    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"http://{host}:{port}/{query}"


@contextmanager
def run_server(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    """Serve `app` on a thread until the block ends."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,  # It would contain the token.
        ws="none",
        lifespan="off",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="Serving", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def print_url_and_wait(url: str) -> None:
    """Print `url` on standard output, flushed, and return at SIGINT or SIGTERM. Main thread only."""
    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(url, flush=True)
        while True:
            time.sleep(60)
