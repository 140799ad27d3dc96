"""Splits that are declared by image lists, such as `ImageSets/Main/train.txt`."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.lookup import FileIndex
from cascade_hqp.data.parsing import read_image_list
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.splits import infer_split_from_name

logger = logging.getLogger(__name__)

_LIST_NAME = re.compile(r"(train|val|valid|validation|test|trainval)([_-]?list)?")
_CLASS_LIST_NAME = re.compile(r".+_(train|val|test|trainval)")


def parse_image_list_name(path: Path) -> str | None:
    """Return `val` for an image list such as `val.txt` or `val_list.txt`, and None for other files."""
    match = _LIST_NAME.fullmatch(path.stem.lower())
    return match[1] if match else None


def group_listed_files(directory: DatasetDirectory, files: Sequence[Path]) -> dict[str, list[Path]]:
    """Group `files` by the image lists of each VOC devkit under `directory`. The result is empty without lists."""

    @cache
    def find_lists(base: Path) -> tuple[Path, ...]:
        is_inside = base.is_relative_to(directory.root)
        candidates = [base / "ImageSets" / "Main", base / "ImageSets"]
        if is_inside:
            candidates.append(base)
        for list_directory in candidates:
            texts = sorted(list_directory.glob("[!.]*.[tT][xX][tT]"))
            matches = list(filter(parse_image_list_name, texts))
            if (
                not matches and list_directory != base
            ):  # VoTT writes only the lists of each class, such as `cat_val`.
                matches = [path for path in texts if _CLASS_LIST_NAME.fullmatch(path.stem.lower())]
            if matches:
                return tuple(matches)
        # The search ends one level above `root`, which may be the `Annotations` directory.
        return find_lists(base.parent) if is_inside and base != base.parent else ()

    by_devkit: dict[tuple[Path, ...], list[Path]] = defaultdict(list)
    for file in files:
        by_devkit[find_lists(file.parent)].append(file)
    by_split: dict[str, list[Path]] = defaultdict(list)
    for paths, devkit_files in by_devkit.items():
        if not paths:
            continue
        lists = defaultdict(list)
        for path in paths:
            lists[parse_image_list_name(path) or path.stem.lower().rpartition("_")[2]].append(path)
        for split, chosen in _read_lists(lists, FileIndex(devkit_files, [directory.root])).items():
            by_split[split] += chosen
    listed = {file for chosen in by_split.values() for file in chosen}
    unlisted = [file for file in files if file not in listed]
    if listed and unlisted:
        logger.warning(
            "Leaving out %d files that no split lists: %s.", len(unlisted), format_truncated_list(unlisted)
        )
    return by_split


def _read_lists(lists: Mapping[str, Sequence[Path]], index: FileIndex) -> dict[str, list[Path]]:
    def read_split(name: str) -> list[Path]:
        return list(dict.fromkeys(file for path in lists[name] for file in _read_list(path, index)))

    splits = {infer_split_from_name(name) or name: read_split(name) for name in lists if name != "trainval"}
    splits = {split: files for split, files in splits.items() if files}
    missing_splits = [split for split in ("train", "validation") if split not in splits]
    if missing_splits and "trainval" in lists:
        assigned_files = {file for files in splits.values() for file in files}
        splits[missing_splits[0]] = [file for file in read_split("trainval") if file not in assigned_files]
    return splits


def _read_list(path: Path, index: FileIndex) -> list[Path]:
    def find_file(line: str) -> Path | None:
        # A line is a name, perhaps with spaces, or several columns such as "000012 1" and "a.jpg a.xml".
        names = (line, line.rsplit(maxsplit=1)[0], line.split()[0])
        return next(
            filter(None, (index.find_file(name, path, split, any_suffix=True) for name in names)), None
        )

    split = infer_split_from_name(path.stem)
    matches = [(number, line, find_file(line)) for number, line in read_image_list(path, split)]
    if split == "test" and matches and not any(file for _, _, file in matches):
        logger.warning("Ignoring %s, whose images have no labels.", path)
        return []
    for number, line, file in matches:
        if file is None:
            raise InputError(
                f"{path}:{number}: there are no labels for '{line}'. Add them or remove the line."
            )
    return [file for _, _, file in matches if file]
