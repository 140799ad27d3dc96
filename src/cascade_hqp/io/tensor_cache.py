"""Cache entries that are single files of tensors.

A section has 256 buckets, one for each first byte of a digest, and each holds an equal part of the section's
size limit. A write therefore scans one bucket, not the whole section, and processes share no state.
"""

import os
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from cascade_hqp.io.atomic import write_atomically
from cascade_hqp.io.caches import CacheSection, evict_entries, get_cache_root, get_size_limit

_BUCKET_COUNT = 256
_CHECKSUM_KEY = "crc32"


class TensorCache:
    """Maps hexadecimal digests to named tensors on disk.

    Args:
        root: The directory to use instead of `get_cache_root()`.
        reserved_disk_bytes: Nothing is written while the disk has less free space than this.
    """

    def __init__(
        self, section: CacheSection, root: Path | None = None, *, reserved_disk_bytes: int = 0
    ) -> None:
        self.section = section
        self.root = root
        self.reserved_disk_bytes = reserved_disk_bytes

    def get_path(self, digest: str) -> Path:
        return (self.root or get_cache_root()) / self.section / digest[:2] / f"{digest}.safetensors"

    def read_tensors(self, digest: str) -> dict[str, Tensor] | None:
        """Return the entry, or None if it is absent or damaged."""
        path = self.get_path(digest)
        try:
            tensors = load(path.read_bytes())
            checksum = tensors.pop(_CHECKSUM_KEY).tolist()
        except (OSError, SafetensorError, KeyError):
            return None
        if checksum != zlib.crc32(save(tensors)):
            return None
        with suppress(OSError):
            os.utime(path)
        return tensors

    def write_tensors(self, digest: str, tensors: dict[str, Tensor]) -> None:
        """Store the entry and evict those over the limit. A full or read-only disk is not an error."""
        path = self.get_path(digest)
        checksum = torch.tensor(zlib.crc32(save(tensors)))
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(path.parent).free > self.reserved_disk_bytes:
                with write_atomically(path) as partial:
                    partial.write_bytes(save({**tensors, _CHECKSUM_KEY: checksum}))
            evict_entries(path.parent, get_size_limit(self.section) // _BUCKET_COUNT)
