"""Atomic file writes through a staging directory beside the target."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_PREFIX = ".partial-"


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a path to write, which becomes `target` only if the block succeeds.

    A replaced file keeps its mode. Directories that users name go through `create_output_directory` instead.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with create_staging_directory(target.parent) as staging:
        yield staging / target.name
        reset_file_modes(staging)
        if target.is_file():
            shutil.copymode(target, staging / target.name)
        (staging / target.name).replace(target)


def write_file(path: Path, content: str | bytes) -> None:
    """Write a file atomically, text as UTF-8, and fsync it."""
    with write_atomically(path) as partial, partial.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    with suppress(OSError):  # Fsync the directory to persist the rename. Windows cannot open one.
        descriptor = os.open(path.resolve().parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=parent, ignore_cleanup_errors=True) as name:
        # Use a subdirectory, which follows the umask: the temporary directory has mode 0o700.
        staging = Path(name, "new")
        staging.mkdir()
        yield staging


def reset_file_modes(staging: Path) -> None:
    """Apply the umask's default mode to all files. `safetensors` creates files with mode 0o600."""
    mode = staging.stat().st_mode & 0o666
    for path in staging.rglob("*"):
        if path.is_file() and not path.is_symlink():
            with suppress(OSError):  # FAT drives and network shares have no modes.
                path.chmod(mode)
