"""Detection of images that occur in more than one split."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from cascade_hqp.data.problems import format_truncated_list

logger = logging.getLogger(__name__)

_SAMPLE_BYTES = 4096


class _ImageEntry(NamedTuple):
    split: str
    name: str
    size: int
    content: pa.BinaryScalar | str  # The embedded bytes, not yet copied, or the file path.


def warn_about_leakage(splits: Mapping[str, Dataset]) -> None:
    """Warn of the images whose bytes are also in an earlier split."""
    if len(splits) < 2:
        return
    groups = [[image for split, dataset in splits.items() for image in _iterate_images(split, dataset)]]
    # The keys are in order of increasing cost, and each eliminates most candidates.
    for key in (lambda image: image.size, _hash_middle_bytes, _hash_all_bytes):
        groups = [subgroup for group in groups for subgroup in _group_across_splits(group, key)]
    shared = defaultdict(list)
    for first, *others in groups:
        for image in others:
            if image.split != first.split:
                shared[image.split, first.split].append(f"{image.name} (as {first.name})")
    for (split, earlier), names in shared.items():
        logger.warning(
            "%d images of the %s split are also in the %s split, which inflates its scores: %s.",
            *(len(names), split, earlier, format_truncated_list(names)),
        )


def _iterate_images(split: str, dataset: Dataset) -> Iterator[_ImageEntry]:
    table = dataset.select_columns(["image", "file_name"]).with_format("arrow")[:]
    contents, paths = (pc.struct_field(table["image"], field) for field in ("bytes", "path"))
    columns = (table["file_name"], pc.binary_length(contents), paths)
    for row, (name, size, path) in enumerate(zip(*(column.to_pylist() for column in columns), strict=True)):
        if size:
            yield _ImageEntry(split, name, size, contents[row])
        elif path:
            with suppress(OSError):  # The error is reported when the image is decoded.
                yield _ImageEntry(split, name, os.path.getsize(path), path)  # noqa: PTH202 - Paths are slow to make.


def _group_across_splits(
    images: list[_ImageEntry], key: Callable[[_ImageEntry], Hashable]
) -> list[list[_ImageEntry]]:
    groups = defaultdict(list)
    for image in images:
        groups[key(image)].append(image)
    return [group for group in groups.values() if group[0].split != group[-1].split]


def _hash_middle_bytes(image: _ImageEntry) -> int:
    return hash(_read_bytes(image, image.size // 2, min(_SAMPLE_BYTES, image.size // 2)))


def _hash_all_bytes(image: _ImageEntry) -> bytes:
    return hashlib.sha256(_read_bytes(image, 0, image.size)).digest()


def _read_bytes(image: _ImageEntry, start: int, count: int) -> bytes:
    if not isinstance(image.content, str):
        return image.content.as_buffer().slice(start, count).to_pybytes()
    with Path(image.content).open("rb") as file:
        file.seek(start)
        return file.read(count)
