"""File names that are not UTF-8, and names that differ only in case or Unicode form.

Python decodes each invalid byte of a file name to a lone surrogate, which UTF-8, Parquet and HTTP cannot encode.
"""

import re
import unicodedata

_SURROGATE = re.compile("[\ud800-\udfff]")


def escape_file_name(text: str) -> str:
    """Return a file name, or a message that contains one, with `%E9` and so on for its invalid bytes."""
    return _SURROGATE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", text)


def is_utf8_file_name(name: str) -> bool:
    return _SURROGATE.search(name) is None


def fold_file_name(name: str) -> str:
    """Return a key that is equal for names that Windows or macOS treats as the same file."""
    return unicodedata.normalize("NFC", name).casefold()
