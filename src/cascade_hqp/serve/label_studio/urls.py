"""Confines image URLs to the Label Studio address that the user gave."""

import base64

import httpx2

from cascade_hqp.core.errors import InputError

_CLOUD_STORAGE_SCHEMES = ("s3", "gs", "azure-blob")


def parse_base_url(text: str) -> httpx2.URL:
    """Return the value of `--label-studio` as a URL whose path ends with a slash."""
    usage = "--label-studio must be an address such as http://localhost:8080, without credentials or a query."
    try:
        url = httpx2.URL(text.strip())
    except httpx2.InvalidURL as error:
        raise InputError(usage) from error
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or url.fragment:
        raise InputError(usage)
    return url.copy_with(path=url.path.rstrip("/") + "/")


def resolve_image_url(base_url: httpx2.URL, reference: str, task_id: int | None) -> httpx2.URL:
    """Return the URL below `base_url` of a task's image. A path is Label Studio's, never a local file.

    Raises:
        InputError: If `reference` is malformed or points elsewhere.
    """
    try:
        url = httpx2.URL(reference)
        if url.scheme in _CLOUD_STORAGE_SCHEMES and task_id is not None:
            file_uri = base64.urlsafe_b64encode(reference.encode()).decode()
            return base_url.join(f"tasks/{task_id}/resolve/").copy_with(params={"fileuri": file_uri})
        if not url.scheme and not url.host and not url.path.startswith(base_url.path):
            # Behind a reverse proxy, a stored path may lack the prefix of `base_url`.
            url = httpx2.URL(reference.lstrip("/"))
        url = base_url.join(url)
    except (httpx2.InvalidURL, ValueError) as error:
        raise InputError("The image's URL is malformed.") from error
    if not is_below_base_url(url, base_url):
        raise InputError(
            f"The image is at {format_safe_url(url)}, but the server downloads only from {base_url} "
            "(--label-studio). Upload the image to Label Studio, or serve it through a storage's proxy mode."
        )
    return url


def is_below_base_url(url: httpx2.URL, base_url: httpx2.URL) -> bool:
    if (url.scheme, url.host, url.port) != (base_url.scheme, base_url.host, base_url.port) or url.userinfo:
        return False
    # `path` is percent-decoded, so this also finds `%2e%2e`, which a reverse proxy would resolve.
    return url.path.startswith(base_url.path) and ".." not in url.path.replace("\\", "/").split("/")


def format_safe_url(url: httpx2.URL) -> str:
    """Return `url` for a message, truncated and without the credentials and query, which may be secret."""
    return f"{url.scheme}://{url.netloc.decode('ascii')}{url.path}"[:200]
