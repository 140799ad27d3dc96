"""A FastAPI application with access control, a bounded request body and plain-text errors."""

import errno
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse, Response

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.file_names import escape_file_name
from cascade_hqp.web.auth import AuthMiddleware, TokenLocation


class ConflictError(InputError):
    """A request is based on a state that another request has since changed."""


def create_application(
    *,
    token: str | None,
    max_body_bytes: int | None,
    token_location: TokenLocation = "query",
    public_prefixes: tuple[str, ...] = (),
) -> FastAPI:
    """Return an application without routes. `AuthMiddleware` documents the access parameters.

    An invalid request or an `InputError` gives the status 400, a `ConflictError` 409, a body over
    `max_body_bytes` 413, and an `OSError` 507, which a client may retry. If `max_body_bytes` is None,
    each route must bound the body that it reads.
    """
    exception_handlers: dict[Any, Any] = {
        RequestValidationError: _handle_validation_error,
        HTTPException: _handle_http_error,
        InputError: _handle_input_error,
        OSError: _handle_os_error,
    }
    return FastAPI(
        openapi_url=None,  # The documentation pages load scripts from the network.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        max_body_size=max_body_bytes,
        middleware=[Middleware(AuthMiddleware, token, token_location, public_prefixes)],
        exception_handlers=exception_handlers,
    )


def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"]))
    return PlainTextResponse(escape_file_name(f"{location}: {first_error['msg']}."), 400)


def _handle_http_error(_: Request, error: HTTPException) -> Response:
    return PlainTextResponse(error.detail, error.status_code, error.headers)


def _handle_input_error(_: Request, error: InputError) -> Response:
    status_code = 409 if isinstance(error, ConflictError) else 400
    return PlainTextResponse(escape_file_name(str(error)), status_code)


def _handle_os_error(_: Request, error: OSError) -> Response:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return PlainTextResponse("The disk is full. Free some space.", 507)
    return PlainTextResponse(escape_file_name(str(error)), 507)
