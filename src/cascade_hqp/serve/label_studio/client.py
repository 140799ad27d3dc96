"""Downloads images from Label Studio."""

import asyncio
import time

import httpx2
from starlette.exceptions import HTTPException

from cascade_hqp.serve.label_studio.urls import (
    format_safe_url,
    is_below_base_url,
    parse_base_url,
    resolve_image_url,
)
from cascade_hqp.serve.settings import API_KEY_VARIABLE
from cascade_hqp.web.bodies import BODY_TIMEOUT_SECONDS, read_chunks

_MAX_REDIRECTS = 3
_ACCESS_TOKEN_REUSE_SECONDS = 60  # Label Studio's access tokens expire after five minutes.
_AUTHENTICATION_HINT = f"Set {API_KEY_VARIABLE} to a valid token from Account & Settings in Label Studio."


class LabelStudioClient:
    """Sends requests, and `api_key`, only to URLs below `base_url`. A failed download raises the status 502."""

    def __init__(self, base_url: str, api_key: str | None, max_bytes: int) -> None:
        self._base_url = parse_base_url(base_url)
        self._api_key = api_key
        self._max_bytes = max_bytes
        self._ssl_context = httpx2.create_ssl_context()
        self._access_token = ""
        self._access_token_expiry = float("-inf")
        self._refresh_lock = asyncio.Lock()

    async def download_image(self, reference: str, task_id: int | None) -> bytes:
        """Return the file that `reference`, a value in a task's `data`, names."""
        url = resolve_image_url(self._base_url, reference, task_id)
        # trust_env=False: a proxy from the environment would receive the API key.
        client = httpx2.AsyncClient(verify=self._ssl_context, trust_env=False, timeout=None)
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS), client:
                headers = await self._get_auth_headers(client)
                return await self._download_file(client, url, headers | {"Accept-Encoding": "identity"})
        except TimeoutError as error:
            message = f"{format_safe_url(url)} did not arrive within {BODY_TIMEOUT_SECONDS} seconds."
            raise HTTPException(502, message) from error
        except httpx2.HTTPError as error:
            message = f"Cannot reach Label Studio at {self._base_url}: {str(error) or type(error).__name__}."
            raise HTTPException(502, message) from error

    async def _download_file(
        self, client: httpx2.AsyncClient, url: httpx2.URL, headers: dict[str, str]
    ) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            async with client.stream("GET", url, headers=headers, follow_redirects=False) as response:
                if response.next_request is None:
                    _check_status(response)
                    declared_length = response.headers.get("content-length")
                    return await read_chunks(response.aiter_raw(), declared_length, self._max_bytes)
                url = response.next_request.url
            if not is_below_base_url(url, self._base_url):
                raise HTTPException(
                    502,
                    f"Label Studio redirected to {format_safe_url(url)}, but the server downloads only from "
                    f"{self._base_url}. For cloud storage, turn off pre-signed URLs in the storage's settings.",
                )
        raise HTTPException(502, f"Label Studio redirected more than {_MAX_REDIRECTS} times.")

    async def _get_auth_headers(self, client: httpx2.AsyncClient) -> dict[str, str]:
        if self._api_key is None:
            return {}
        if self._api_key.count(".") != 2:  # A legacy token. A personal access token is a JWT refresh token.
            return {"Authorization": f"Token {self._api_key}"}
        async with self._refresh_lock:
            if time.monotonic() >= self._access_token_expiry:
                self._access_token = await self._request_access_token(client)
                self._access_token_expiry = time.monotonic() + _ACCESS_TOKEN_REUSE_SECONDS
        return {"Authorization": f"Bearer {self._access_token}"}

    async def _request_access_token(self, client: httpx2.AsyncClient) -> str:
        url = self._base_url.join("api/token/refresh/")
        response = await client.post(url, json={"refresh": self._api_key}, follow_redirects=False)
        _check_status(response)
        try:
            return response.json()["access"]
        except (ValueError, LookupError, TypeError) as error:
            raise HTTPException(502, f"{url} returned no access token. Check --label-studio.") from error


def _check_status(response: httpx2.Response) -> None:
    if response.status_code == 200:
        return
    message = f"Label Studio returned the status {response.status_code} for {format_safe_url(response.url)}."
    if response.status_code in (401, 403):
        message += f" {_AUTHENTICATION_HINT}"
    raise HTTPException(502, message)
