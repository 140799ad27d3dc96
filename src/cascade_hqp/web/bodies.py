"""Bounded reading of HTTP message bodies."""

import asyncio
from collections.abc import AsyncIterable
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

BODY_TIMEOUT_SECONDS = 60

_DRAIN_TIMEOUT_SECONDS = 5


async def read_chunks(chunks: AsyncIterable[bytes], declared_length: str | None, max_bytes: int) -> bytes:
    """Join `chunks`, or raise the status 413 once they or the `Content-Length` header exceed `max_bytes`."""
    message = f"The body is over the limit of {max_bytes / 10**6:g} MB."
    if int(declared_length or 0) > max_bytes:
        raise HTTPException(413, message)
    content = bytearray()
    async for chunk in chunks:
        content += chunk
        if len(content) > max_bytes:
            raise HTTPException(413, message)
    return bytes(content)


async def read_request_body(request: Request, max_bytes: int) -> bytes:
    """Return the body. Raises the status 413 over `max_bytes`, and 408 after `BODY_TIMEOUT_SECONDS`."""
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            return await read_chunks(request.stream(), request.headers.get("content-length"), max_bytes)
    except TimeoutError as error:
        raise HTTPException(408, f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds.") from error
    except ClientDisconnect as error:
        raise HTTPException(400, "The client disconnected before the end of the body.") from error


class DrainBodyMiddleware:
    """Discards the unread request body after sending a response, for at most a few seconds.

    Closing a socket with unread data resets the connection, so a client that is still sending
    would get a broken pipe in place of the error response.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_unread_body = True

        async def receive_and_track() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_and_drain(message: Message) -> None:
            if message["type"] != "http.response.body" or message.get("more_body") or not has_unread_body:
                await send(message)
                return
            await send({**message, "more_body": True})
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                    while has_unread_body:
                        await receive_and_track()
            await send({"type": "http.response.body"})

        await self._app(scope, receive_and_track, send_and_drain)
