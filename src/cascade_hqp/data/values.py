"""Parsing the values in annotation files: coordinates, sizes, flags and class names."""

import math
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

MAX_COORDINATE = 1e9
# Excludes 1,234, where the comma may group thousands.
_DECIMAL_COMMA = re.compile(r"\s*(?!-?[1-9]\d{0,2},\d{3}\s*$)-?\d+,\d+([eE][-+]?\d+)?\s*")
_INVISIBLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u200b\ud800-\udfff\ufeff\ufffe\uffff]")


def parse_numbers(values: Sequence[Any]) -> list[float]:
    """Return coordinates as floats. A string may have an unambiguous decimal comma.

    Raises:
        ValueError: If one is not a finite number.
    """
    try:
        numbers = list(map(_parse_number, values))
    except (TypeError, ValueError, OverflowError):
        numbers = [math.nan]
    if not sum(map(abs, numbers)) < MAX_COORDINATE:
        raise ValueError(f"expected numbers such as 12.5, got {str(values)[:80]}")
    return numbers


def parse_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Return the declared `(width, height)`, or None unless both are positive numbers."""
    try:
        size = float(width), float(height)
    except (TypeError, ValueError, OverflowError):
        return None
    return size if size[0] > 0 and size[1] > 0 else None


def parse_optional_number(value: Any) -> float:
    """Return `value` as a float, or NaN if it is None or empty."""
    return math.nan if value is None or value == "" else float(value)


def parse_flag(value: object) -> bool:
    """Return a flag that was saved as 1, "1", true or "True"."""
    return bool(value) and value != "0" and str(value).strip().lower() in ("1", "1.0", "true", "yes")


def parse_class_name(declared: object) -> str:
    """Like `normalize_class_name`, but raise `ValueError` if there is no name."""
    name = normalize_class_name("" if declared is None else declared)
    if not name:
        raise ValueError("its class name is empty")
    return name


def normalize_class_name(name: object) -> str:
    """Return a class name with single spaces and with accents in one Unicode form."""
    return _clean_text(str(name))


@lru_cache(maxsize=4096)  # A few names recur in a million objects.
def _clean_text(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub(" ", text).split()))


def _parse_number(value: Any) -> float:
    if isinstance(value, str) and "," in value and _DECIMAL_COMMA.fullmatch(value):
        value = value.replace(",", ".")
    return float(value)
