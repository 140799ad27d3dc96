"""The disk cache: its sections, their size limits, and entries that are directories.

An entry is named by a digest of its inputs and appears atomically. It is validated when read and rebuilt if
damaged. Each write evicts the least recently used entries over the limit, so callers never prune.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from cachetools import LRUCache
from filelock import BaseFileLock, FileLock, Timeout
from huggingface_hub import constants

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.atomic import PARTIAL_PREFIX, write_atomically

CacheSection = Literal["proposals", "features", "datasets", "starter", "digests"]
CACHE_SECTIONS: dict[CacheSection, str] = {
    "proposals": "SAM's proposals",
    "features": "Backbone features",
    "datasets": "Unpacked datasets",
    "starter": "Pretrained models",
    "digests": "Local SAMs' digests",
}
_DEFAULT_LIMITS_GB: dict[CacheSection, float] = {
    "proposals": 1,
    "features": 8,
    "datasets": 20,
    "starter": 1,
    "digests": 0.01,
}
_BLOCK_BYTES = 4096  # The minimum that a file occupies on disk.
_PARTIAL_TIMEOUT_SECONDS = 24 * 3600
_MANIFEST_NAME = ".manifest.json"
_LEASE_PREFIX = ".lease-"
# Matched by name, because `$CASCADE_HQP_CACHE` may be a directory that has the user's own `datasets`.
_ENTRY_NAME = re.compile(rf"[0-9a-f]{{16,}}(\.safetensors|\.lock)?|{re.escape(PARTIAL_PREFIX)}.+")

# A lease is released when its lock object is dropped, at the latest when the process exits.
_leases: LRUCache[Path, BaseFileLock] = LRUCache(maxsize=32)
_leases_lock = threading.Lock()


def get_cache_root() -> Path:
    """Return `$CASCADE_HQP_CACHE`, or else a directory among Hugging Face's cached assets."""
    default = Path(constants.HF_ASSETS_CACHE, "cascade-hqp")
    return Path(os.environ.get("CASCADE_HQP_CACHE") or default).expanduser()


def get_size_limit(section: CacheSection) -> int:
    """Return the limit of `section` in bytes. `$CASCADE_HQP_CACHE_<SECTION>_GB` overrides the default."""
    variable = f"CASCADE_HQP_CACHE_{section.upper()}_GB"
    gigabytes = os.environ.get(variable) or _DEFAULT_LIMITS_GB[section]
    try:
        return int(float(gigabytes) * 1e9)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{variable} must be a number of gigabytes, got {gigabytes!r}.") from error


def compute_content_digest(files: Iterable[Path]) -> str:
    """Return a hexadecimal digest of the files' bytes, in order, whatever their names."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def get_or_create_cache_directory(section: CacheSection, digest: str, fill: Callable[[Path], None]) -> Path:
    """Return the directory that a hexadecimal `digest` names. If it is absent or damaged, `fill` writes it.

    The entry is not evicted while this process runs, since data loader workers reopen its files by path.
    """
    directory = get_cache_root() / section / digest
    if _is_intact(directory):
        _acquire_lease(directory)
        return directory
    size_limit = get_size_limit(section)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not _is_intact(directory):
            with write_atomically(directory) as partial:
                partial.mkdir()
                fill(partial)
                _write_manifest(partial)
                _remove_entry(directory)
        _acquire_lease(directory)
    evict_entries(directory.parent, size_limit)
    return directory


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a temporary directory in the cache. The system's is often a tmpfs, too small for a dataset."""
    parent = get_cache_root() / "datasets"
    parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=parent, ignore_cleanup_errors=True) as name,
        FileLock(Path(name, f"{_LEASE_PREFIX}{os.getpid()}")),
    ):
        directory = Path(name, "scratch")
        directory.mkdir()
        yield directory


def evict_entries(directory: Path, size_limit: int) -> None:
    """Delete the least recently used entries of `directory` until the others fit in `size_limit` bytes.

    Leased entries are kept. Partial entries that a killed process left are deleted after a day.
    """
    entries = []
    for path in _list_entries(directory):
        with suppress(OSError):  # Another process may have evicted it.
            last_used = path.stat().st_mtime
            if path.name.startswith(PARTIAL_PREFIX):
                if time.time() - last_used > _PARTIAL_TIMEOUT_SECONDS and not _is_leased(path):
                    _remove_entry(path)
            elif path.suffix != ".lock":
                entries.append((last_used, max(_measure_size(path), _BLOCK_BYTES), path))
    total_size = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total_size <= size_limit:
            return
        with suppress(OSError):
            if not _is_leased(path):
                _remove_entry(path)
                total_size -= size
                path.with_suffix(".lock").unlink(missing_ok=True)


def get_cache_usage(section: CacheSection) -> tuple[int, int]:
    """Return the number of entries and their bytes, with what killed runs left behind."""
    entries = _list_section_entries(section)
    return sum(entry.suffix != ".lock" for entry in entries), sum(map(_measure_size, entries))


def clear_cache(section: CacheSection) -> None:
    for entry in _list_section_entries(section):
        _remove_entry(entry)


def _list_entries(directory: Path) -> list[Path]:
    return [path for path in directory.glob("*") if _ENTRY_NAME.fullmatch(path.name)]


def _list_section_entries(section: CacheSection) -> list[Path]:
    directory = get_cache_root() / section
    parents = [directory, *directory.glob("[0-9a-f][0-9a-f]")]
    return [entry for parent in parents for entry in _list_entries(parent)]


def _measure_size(entry: Path) -> int:
    if not entry.is_dir():
        return entry.stat().st_size
    return sum(file.stat().st_size for file in entry.rglob("*") if file.is_file())


def _remove_entry(entry: Path) -> None:
    with _leases_lock:
        _leases.pop(entry, None)  # Windows cannot delete an open lock file.
    if entry.is_dir():
        shutil.rmtree(entry)
    else:
        entry.unlink(missing_ok=True)


def _write_manifest(directory: Path) -> None:
    manifest = {}
    for file in filter(Path.is_file, directory.rglob("*")):
        name = file.relative_to(directory).as_posix()
        manifest[name] = [file.stat().st_size, file.stat().st_mtime_ns, compute_content_digest([file])]
    (directory / _MANIFEST_NAME).write_text(json.dumps(manifest))


def _is_intact(directory: Path) -> bool:
    """Compare the files with the manifest. A file is hashed only if its modification time has changed."""
    try:
        manifest = json.loads((directory / _MANIFEST_NAME).read_bytes())
        for name, (size, modified_ns, digest) in manifest.items():
            status = (directory / name).stat()
            if status.st_size != size:
                return False
            if status.st_mtime_ns != modified_ns and compute_content_digest([directory / name]) != digest:
                return False
    except (OSError, ValueError, TypeError, AttributeError):
        return False
    return bool(manifest)


def _acquire_lease(directory: Path) -> None:
    """Mark `directory` as the most recently used entry, and as in use by this process."""
    with _leases_lock, suppress(OSError):  # Nothing is evicted from a read-only cache.
        os.utime(directory)
        if _leases.get(directory) is None:
            lease = FileLock(directory / f"{_LEASE_PREFIX}{os.getpid()}", thread_local=False)
            lease.acquire(blocking=False)
            _leases[directory] = lease


def _is_leased(entry: Path) -> bool:
    for path in entry.glob(f"{_LEASE_PREFIX}*"):
        try:
            with FileLock(path, blocking=False):
                continue
        except Timeout:
            return True
    return False
