"""Valid and unique names for output files."""

import os
import re
import unicodedata
from itertools import chain, count
from pathlib import Path

from cascade_hqp.io.file_names import fold_file_name

_UNSAFE_IN_NAMES = re.compile(r'[\x00-\x1f\x7f-\x9f\u2028\u2029<>:"|?*]|^[\s.#]|\s$')
_WINDOWS_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com[1-9]|lpt[1-9])(\.|$)")
_MAX_STEM_BYTES = 200


class UniqueNameAllocator:
    """Allocates names that are distinct even on a case-insensitive file system."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def allocate_name(self, stem: str, suffix: str = "") -> str:
        """Return `a.jpg` at first, then `a-2.jpg`, `a-3.jpg` and so on. `stem` may start with directories."""
        name = stem + suffix
        key = fold_file_name(name)
        while fold_file_name(name) in self._counts:
            self._counts[key] += 1
            name = f"{stem}-{self._counts[key]}{suffix}"
        self._counts[fold_file_name(name)] = 1
        return name


def sanitize_stem(stem: str) -> str:
    """Return a stem that is valid on any file system and survives a round trip through an image list."""
    stem = unicodedata.normalize("NFC", stem).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    stem = _UNSAFE_IN_NAMES.sub("_", stem) or "image"
    return f"_{stem}" if _WINDOWS_DEVICE.match(stem) else stem


def find_unused_path(path: Path) -> Path:
    """Return the first of `a.html`, `a-2.html`, `a-3.html` and so on that does not exist."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(candidate for candidate in chain([path], numbered) if not os.path.lexists(candidate))
