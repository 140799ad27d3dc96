"""Access control: `Host` and `Origin` checks against pages in the user's browser, and a token."""

import base64
import re
import secrets
from typing import Literal

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

TOKEN_PARAMETER = "token"

type TokenLocation = Literal["query", "header"]

# Any port matches, since an SSH tunnel may change it.
_LOOPBACK_HOST = re.compile(r"(127(\.\d+){3}|\[::1\]|localhost)(:\d+)?")
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; object-src 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_token() -> str:
    return secrets.token_urlsafe(24)


class AuthMiddleware:
    """Rejects a foreign `Host`, a foreign `Origin` and a wrong token, and adds security headers.

    Args:
        token: Required in each request, or None to require none. It is not a cookie, because browsers
            send cookies to every local port.
        token_location: `"query"` suits a page on loopback. `"header"` reads `Authorization`, as a bearer
            token or the password of Basic authentication, and accepts any `Host` if `token` is set.
        public_prefixes: Path prefixes that need no token.
    """

    def __init__(
        self, app: ASGIApp, token: str | None, token_location: TokenLocation, public_prefixes: tuple[str, ...]
    ) -> None:
        self._app = app
        self._token = token
        self._token_location = token_location
        self._public_prefixes = public_prefixes
        self._accepts_any_host = token is not None and token_location == "header"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        rejection = None if scope["type"] == "lifespan" else self._check_access(HTTPConnection(scope))
        app = rejection or self._app
        await app(scope, receive, send_with_headers)

    def _check_access(self, request: HTTPConnection) -> Response | None:
        """Return the error response, or None if the request is allowed."""
        host = request.headers.get("host", "")
        if not self._accepts_any_host and not _LOOPBACK_HOST.fullmatch(host):  # Prevents DNS rebinding.
            return PlainTextResponse("This server answers only as 127.0.0.1 or localhost.", 403)
        if request.headers.get("origin") not in (None, f"http://{host}"):
            return PlainTextResponse("This server answers no cross-origin request.", 403)
        if self._token is None or request.scope["path"].startswith(self._public_prefixes):
            return None
        if self._token_location == "header":
            return _check_header_token(request, self._token)
        return _check_query_token(request, self._token)


def _check_query_token(request: HTTPConnection, token: str) -> Response | None:
    if secrets.compare_digest(request.query_params.get(TOKEN_PARAMETER, "").encode(), token.encode()):
        return None
    message = "Open the whole address that the command printed. Its token changes at each start."
    return PlainTextResponse(message, 403)


def _check_header_token(request: HTTPConnection, token: str) -> Response | None:
    if secrets.compare_digest(_parse_authorization(request.headers.get("authorization", "")), token.encode()):
        return None
    message = (
        "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN', "
        "or Basic authentication with the token as the password."
    )
    # A `Basic` challenge would make a browser ask for the token and cache it.
    return PlainTextResponse(message, 401, {"WWW-Authenticate": "Bearer"})


def _parse_authorization(header: str) -> bytes:
    """Return the bearer token or Basic password in `header`, or empty bytes if it has neither."""
    scheme, _, credentials = header.partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode()
    if scheme.lower() != "basic":
        return b""
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
