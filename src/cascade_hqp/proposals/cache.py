"""Proposals on disk: one small file for each image, named by a digest of its pixels and SAM's settings."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from PIL import Image

from cascade_hqp.io.tensor_cache import TensorCache
from cascade_hqp.structures.detections import Proposals

_cache = TensorCache("proposals")
_is_writable = ContextVar("is_proposal_cache_writable", default=True)


def compute_cache_key(method_key: str, image: Image.Image) -> str:
    """Return the digest of these pixels and of `method_key`, a string that identifies the weights and settings."""
    digest = hashlib.sha256(f"{method_key} {image.size}".encode())
    digest.update(image.tobytes())
    return digest.hexdigest()


def read_entry(key: str) -> Proposals | None:
    tensors = _cache.read_tensors(key)
    return None if tensors is None else Proposals(**tensors)


def write_entry(key: str, proposals: Proposals) -> None:
    if _is_writable.get():
        _cache.write_tensors(key, vars(proposals))


@contextmanager
def disable_cache_writes() -> Iterator[None]:
    """Store no proposals in this context. Video frames are seen once, and would evict reusable entries."""
    token = _is_writable.set(False)
    try:
        yield
    finally:
        _is_writable.reset(token)
