"""The server's settings. The command line imports this module for its defaults, so it loads nothing slow."""

import os
import re
from dataclasses import dataclass, field

from cascade_hqp.core.defaults import DEFAULT_BATCH_SIZE
from cascade_hqp.core.errors import InputError

DEFAULT_PORT = 8418
TOKEN_VARIABLE = "CASCADE_HQP_TOKEN"
API_KEY_VARIABLE = "LABEL_STUDIO_API_KEY"
MIN_TOKEN_LENGTH = 16

_TOKEN_HINT = 'To generate one: python -c "import secrets; print(secrets.token_urlsafe())"'


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Access control, limits and batching.

    Attributes:
        token: Required in each request's `Authorization` header, or None to require none.
        threshold: The lowest score to return, or None for the detector's own.
        queue_size: The most requests in progress. Further requests get the status 503.
        max_megabytes: The limit on a request's body, and on an image downloaded from Label Studio.
        label_studio_url: The only address that images are downloaded from, or None to disable that protocol.
        label_studio_api_key: A personal access token or legacy token for that address.
    """

    token: str | None = field(default=None, repr=False)
    threshold: float | None = None
    batch_size: int = DEFAULT_BATCH_SIZE
    queue_size: int = 64
    max_megabytes: int = 50
    max_megapixels: int = 100
    label_studio_url: str | None = None
    label_studio_api_key: str | None = field(default=None, repr=False)

    @property
    def max_body_bytes(self) -> int:
        return self.max_megabytes * 10**6


def read_secret(variable: str) -> str | None:
    """Return the value of an environment variable for use in an HTTP header, or None if it is blank."""
    value = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]*", value):
        raise InputError(f"{variable} must consist of printable ASCII characters without spaces.")
    return value or None


def read_token(*, is_required: bool) -> str | None:
    """Return the server's token. It is not an option, since other users can list a process's arguments."""
    token = read_secret(TOKEN_VARIABLE)
    if token is None and is_required:
        raise InputError(
            f"A --host other than loopback needs a token. Set the environment variable {TOKEN_VARIABLE}. "
            f"{_TOKEN_HINT}"
        )
    if token is not None and len(token) < MIN_TOKEN_LENGTH:
        raise InputError(
            f"{TOKEN_VARIABLE} must have at least {MIN_TOKEN_LENGTH} characters, got {len(token)}. {_TOKEN_HINT}"
        )
    return token
