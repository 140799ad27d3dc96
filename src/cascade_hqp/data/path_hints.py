"""Parsing image references into path components, and scoring directories against them."""

import os
import re
from functools import lru_cache
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import unquote

from cascade_hqp.data.splits import infer_split_from_directory, infer_split_from_name
from cascade_hqp.io.file_names import fold_file_name

IMAGE_DIRECTORY_PATTERN = re.compile(r"(jpeg|jpg|png)?[ _-]?(images?|imgs?|photos|frames)|jpe?gs?", re.I)
# Generic names such as `obj_train_data` describe the file type. Specific ones such as `cam2` identify a source.
_GENERIC_DIRECTORY_PATTERN = re.compile(
    r"((jpeg|jpg|png|image|img|photo|picture|frame|obj|data|set|file|upload|media|default|all|raw|label|"
    r"annotation|ann|xml|json|txt|train|training|val|valid|validation|test|testing|20\d\d)s?[ _-]?)+"
)
DERIVED_DIRECTORY_PATTERN = re.compile(
    r"((seg|gt|label|instance|semantic)[ _-]?)?"
    r"(masks|segmentation\w*|depth|thumb(nail)?s|previews?|overlays|vis|visuali[sz]ations?)"
)
# Label Studio prefixes an uploaded file's name with eight hex digits. Dates and counters are excluded.
UPLOAD_PREFIX = re.compile(r"^(?!(19|20)\d\d[01]\d[0-3]\d|0000)[0-9a-f]{8}(-|__)")
_URL = re.compile(r"^(\w+://[^/]*)?/data/(local-files/?\?d=|upload/(\d+/)?)|^\w\w+://[^/]*")

PathParts = tuple[str, ...]  # The components of a directory path, after `fold_file_name`.


class PathHints(NamedTuple):
    """The directories in a reference, and the directory and split of the file that contains the reference."""

    declared_parts: PathParts
    is_absolute: bool
    label_parts: PathParts
    split: str | None


def normalize_path(reference: str) -> str:
    """Return a file's path with forward slashes, also if it is written as a URL."""
    url = _URL.match(reference)
    if url:
        reference = "/" + unquote(reference[url.end() :].partition("?")[0])
    return reference.replace("\\", "/")


def split_reference(reference: str) -> tuple[str, str]:
    directories, slash, name = normalize_path(reference).rpartition("/")
    return directories + slash, name


@lru_cache(maxsize=2**14)
def parse_directories(directories: str) -> tuple[PathParts, bool]:
    parts = tuple(part for part in fold_file_name(directories).split("/") if part not in ("", ".", ".."))
    return parts, directories.startswith("/") or directories[1:2] == ":"


@lru_cache(maxsize=2**14)
def join_directories(label_path: PathParts, declared: str) -> PathParts:
    return split_path(os.path.normpath(PurePath(*label_path, declared)))


def strip_upload_prefix(stem: str) -> tuple[str, bool]:
    """Return `stem` without Label Studio's upload prefix and escaping, and whether it had either."""
    plain = re.split(r"[/\\]", unquote(UPLOAD_PREFIX.sub("", stem)))[-1]
    return re.sub(r"[^-\w.]", "", plain.replace(" ", "_")), plain != stem


@lru_cache(maxsize=2**14)
def score_directory(directory: PathParts, hints: PathHints) -> tuple[int, ...]:
    common_suffix_length = count_common_parts(directory[::-1], hints.declared_parts[::-1])
    common_length = count_common_parts(directory, hints.label_parts)
    # A name such as `WIDER_train` is not a split directory, but still breaks a tie.
    named_splits = {
        infer_split_from_parts(directory[common_length:]),
        *map(infer_split_from_name, directory[common_length:]),
    }
    in_split = hints.split is not None and hints.split in named_splits
    parallel = len(
        set(directory[common_length:]) & {*hints.label_parts[common_length:], *hints.declared_parts}
    )
    is_default = common_length == len(directory) or bool(IMAGE_DIRECTORY_PATTERN.fullmatch(directory[-1]))
    return common_suffix_length, common_length, in_split, parallel, is_default, -len(directory)


def score_file_name(file: Path, declared: str) -> tuple[bool, ...]:
    return (
        file.name == declared,
        declared.startswith(file.stem),
        fold_file_name(file.name) == fold_file_name(declared),
    )


def is_same_suffix(first: str, second: str) -> bool:
    first, second = first.lower(), second.lower()
    return first == second or {first, second} in ({".jpg", ".jpeg"}, {".tif", ".tiff"})


def is_specific_name(part: str) -> bool:
    return not _GENERIC_DIRECTORY_PATTERN.fullmatch(part)


def remove_digits(part: str) -> str:
    return re.sub(r"\d", "", part)


def infer_split_from_parts(directory: PathParts) -> str | None:
    return infer_split_from_directory(PurePath(*directory))


def count_common_parts(first: PathParts, second: PathParts) -> int:
    pairs = zip(first, second, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


def get_directory_parts(file: Path) -> PathParts:
    return split_path(str(file).rpartition(os.sep)[0])


@lru_cache(maxsize=2**14)
def split_path(directory: str) -> PathParts:
    return PurePath(fold_file_name(directory)).parts
