"""Identifies image files by their content, whatever their names and timestamps."""

import hashlib
import io
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.images import find_files

Content = Path | bytes

_SAMPLE_BYTES = 4096


def compute_digest(content: Content) -> str:
    """Return the SHA-256 digest of all of `content`."""
    with _open_content(content) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(content: Content) -> str:
    """Hash the size and three samples of `content`. Equal fingerprints need a comparison of the digests."""
    with _open_content(content) as file:
        size = file.seek(0, os.SEEK_END)
        fingerprint = hashlib.sha256(str(size).encode())
        for offset in (0, size // 2, max(size - _SAMPLE_BYTES, 0)):
            file.seek(offset)
            fingerprint.update(file.read(_SAMPLE_BYTES))
    return fingerprint.hexdigest()


def get_signature(path: Path) -> str:
    """Return a value that changes when the file is written or replaced, even if its mtime is restored."""
    status = path.stat()
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _open_content(content: Content) -> io.BufferedIOBase:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


@dataclass
class ImageFile:
    """A file that is found again if it is renamed or moved within the directory `root`.

    Attributes:
        fingerprint: None if the file was unreadable when it was listed.
        digest: Known only once another file has had the same fingerprint.
    """

    path: Path
    root: Path
    signature: str | None = None
    fingerprint: str | None = None
    digest: str | None = None

    @classmethod
    def from_path(cls, path: Path, root: Path) -> "ImageFile":
        try:
            return cls(path, root, get_signature(path), compute_fingerprint(path))
        except OSError:  # Decoding the image reports the cause.
            return cls(path, root)

    def locate_path(self) -> Path:
        """Return the current path of the content.

        Raises:
            InputError: If no file below `root` has it.
        """
        if self.fingerprint is None:
            return self.path
        with suppress(OSError):
            if get_signature(self.path) == self.signature:
                return self.path
        if self._adopt_path(self.path) or any(map(self._adopt_path, find_files(self.root))):
            return self.path
        raise InputError(
            f"{self.path} was changed, deleted or moved out of {self.root}. Restore it, or restart teach."
        )

    def _adopt_path(self, path: Path) -> bool:
        """Make `path` the file's path if it has the same content, and return whether it does."""
        try:
            if not path.is_file() or compute_fingerprint(path) != self.fingerprint:
                return False
            if self.digest is not None and compute_digest(path) != self.digest:
                return False
            self.path, self.signature = path, get_signature(path)
        except OSError:
            return False
        return True


class ContentIndex:
    """Maps content to image ids. A file is read in full only if another has the same fingerprint."""

    def __init__(self) -> None:
        self.files: dict[str, ImageFile] = {}
        self._unhashed_ids: dict[str, list[str]] = defaultdict(list)
        self._ids_by_digest: dict[str, list[str]] = defaultdict(list)

    def add_file(self, image_id: str, file: ImageFile) -> None:
        """Add an image, or replace its file with a copy."""
        if image_id in self.files:
            file.digest = self.files[image_id].digest
        elif file.fingerprint is not None:
            self._unhashed_ids[file.fingerprint].append(image_id)
        self.files[image_id] = file

    def find_ids(self, content: Content, fingerprint: str) -> list[str]:
        """Return the ids of the files that equal `content`, whose fingerprint is `fingerprint`."""
        if fingerprint not in self._unhashed_ids:
            return []
        unhashed_ids, self._unhashed_ids[fingerprint] = self._unhashed_ids[fingerprint], []
        for image_id in unhashed_ids:
            file = self.files[image_id]
            with suppress(InputError, OSError):  # A missing file equals nothing.
                file.digest = compute_digest(file.locate_path())
                self._ids_by_digest[file.digest].append(image_id)
        return list(self._ids_by_digest.get(compute_digest(content), ()))
