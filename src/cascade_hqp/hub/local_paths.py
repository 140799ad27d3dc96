"""Redaction of local paths, which may contain user, client and project names."""

import re
from pathlib import Path, PureWindowsPath
from typing import Any

from cascade_hqp.io.cards import is_local_model

_PLACEHOLDER = "local-path"
_ABSOLUTE_PATH_PATTERN = re.compile(r"(~|[A-Za-z]:|file:)?[/\\]")
_COMPONENT = r"""[/\\]+[^\s/\\"'`<>|()\[\]{},;]+"""
_COMMON_ROOTS = frozenset({"home", "Users", "root", "mnt", "media", "Volumes", "scratch", "tmp"})
# Open Images' class names, such as /m/01g317, look like paths.
_CLASS_KEYS = ("id2label", "label2id", "classes", "class_names")


def redact_settings(value: Any, key: str = "") -> Any:
    """Return JSON settings without local paths. A checkpoint includes its backbone's weights, so needs none."""
    if key in _CLASS_KEYS:
        return value
    if isinstance(value, dict):
        return {name: redact_settings(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [redact_settings(item, key) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if key.endswith("name_or_path"):
        return "" if is_local_model(value) else value
    if _ABSOLUTE_PATH_PATTERN.match(value) or (
        key in ("backbone", "backbone_name") and is_local_model(value)
    ):
        return None
    return redact_text(value)


def redact_file_name(name: str) -> str:
    """Return `name` if it is relative to the dataset, and otherwise its base name."""
    parts = PureWindowsPath(name).parts  # Splits at both separators.
    # Names are relative to the images' common directory, which one outside image can make the file system root.
    has_user_name = len(parts) > 2 and (parts[0] in ("home", "Users") or Path.home().name in parts[:-1])
    return (
        PureWindowsPath(name).name
        if _ABSOLUTE_PATH_PATTERN.match(name) or ".." in parts or has_user_name
        else name
    )


def redact_text(text: str) -> str:
    """Replace each absolute path in `text` with a placeholder. URLs and relative paths are kept."""
    if "/" not in text and "\\" not in text:
        return text
    home = re.escape(str(Path.home()))  # Matched literally, because it may contain spaces.
    prefix = rf"(?:{home}|(?:~|[A-Za-z]:|file:|(?=/[^/])){_COMPONENT})"
    pattern = rf"(?<![\w/\\.:<*\]-]){prefix}(?:{_COMPONENT})+"
    return re.sub(pattern, lambda match: _PLACEHOLDER if _is_local_path(match[0]) else match[0], text)


def _is_local_path(path: str) -> bool:
    """Distinguish a local path such as `/home/ann/images` from a URL path such as `/datasets/owner/name`."""
    if not path.startswith("/"):
        return True
    root = path.split("/")[1][:255]
    return root in _COMMON_ROOTS or (root.isascii() and Path("/", root).is_dir())
