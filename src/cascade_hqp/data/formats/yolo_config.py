"""The class names and split paths of a YOLO dataset, whose paths may be those of another machine."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.directories import IMAGE_DIRECTORY_HINT, DatasetDirectory
from cascade_hqp.data.image_lists import parse_image_list_name
from cascade_hqp.data.parsing import MAX_LABEL_FILE_BYTES, MAX_YAML_BYTES, peek_file, read_lines, read_yaml
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.splits import infer_split_from_directory, infer_split_from_name
from cascade_hqp.data.values import normalize_class_name

logger = logging.getLogger(__name__)

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_NAMES_KEY = re.compile(r"""\bnames["']?\s*[:=]""")
_NAME_FILES = ("classes.txt", "labels.txt", "_classes.txt", "_darknet.labels")


@dataclass(frozen=True)
class YoloConfig:
    """Class `names` by id, and each split's image directories or image lists."""

    source: Path
    names: dict[int, str] | None
    splits: dict[str, list[Path]]
    has_keypoints: bool = False


def find_yolo_configs(directory: DatasetDirectory) -> list[Path]:
    """Return the shallowest YAML or Darknet files that declare class names, preferring `data` and `dataset`."""
    files = [
        file
        for file in directory.list_files(*CONFIG_SUFFIXES)
        if file.stem.lower() == "data"
        or (file.stat().st_size <= MAX_YAML_BYTES and _NAMES_KEY.search(peek_file(file)))
    ]
    ranks = {
        file: (len(file.parts), file.stem.lower() not in ("data", "dataset"), file.suffix == ".data")
        for file in files
    }
    return [file for file in files if ranks[file] == min(ranks.values())]


def read_yolo_config(directory: DatasetDirectory, file: Path | None) -> YoloConfig:
    """Read `file`; without one, look for a file of class names and for lists such as `train.txt`."""
    if file is None:
        lists = [path for path in directory.list_files(".txt") if path.parent == directory.root]
        listed = {
            _normalize_split_name(path.stem): [path]
            for path in lists
            if parse_image_list_name(path) in _SPLIT_KEYS
        }
        return YoloConfig(*_find_names(directory), listed)
    settings = _read_darknet(file) if file.suffix.lower() == ".data" else read_yaml(file)
    if not isinstance(settings, dict) or not settings.get("names"):
        raise InputError(f"{file}: there are no class names. Add a line such as `names: [cat, dog]`.")
    settings = {key.lower(): value for key, value in settings.items()}
    splits: dict[str, list[Path]] = {}
    entries_by_location: dict[Path, str] = {}
    for key in _SPLIT_KEYS:
        declared = settings.get(key) or []
        for entry in declared if isinstance(declared, list) else [declared]:
            if entry in ("null", "~"):
                continue
            try:
                location = _resolve_path(directory, file, key, entry, settings.get("path"))
            except InputError as error:
                if key != "test":  # Exports declare a test split even if it does not exist.
                    raise
                logger.warning("%s", error)
                continue
            if PurePath(entries_by_location.setdefault(location, entry)) != PurePath(entry):
                raise InputError(
                    f"{file}: both {entries_by_location[location]} and {entry} resolve to {location}. Give the paths "
                    f"relative to this file or, if the images are elsewhere, {IMAGE_DIRECTORY_HINT}."
                )
            splits.setdefault(_normalize_split_name(key), []).append(location)
    return YoloConfig(file, _read_names(directory, file, settings), splits, "kpt_shape" in settings)


def _read_names(directory: DatasetDirectory, file: Path, settings: dict[str, Any]) -> dict[int, str]:
    declared = settings["names"]
    if isinstance(declared, str):
        names = _resolve_path(directory, file, "names", declared, None)
        if names.parent != directory.root.parent or not _is_name_file(names):
            directory.require_inside([names], file)
        return _read_name_file(names)
    pairs = (
        [(str(i), name) for i, name in enumerate(declared)]
        if isinstance(declared, list)
        else declared.items()
    )
    if not all(key.isdecimal() and isinstance(name, str) and name.strip() for key, name in pairs):
        raise InputError(f"{file}: `names` must be a list such as [cat, dog], or map ids to names: `0: cat`.")
    count = settings.get("nc")
    if isinstance(count, str) and count.isdecimal() and int(count) != len(pairs):
        raise InputError(f"{file}: `nc` is {count}, but `names` has {len(pairs)}. Correct one of the two.")
    return dict(sorted((int(key), normalize_class_name(name)) for key, name in pairs))


def _find_names(directory: DatasetDirectory) -> tuple[Path, dict[int, str] | None]:
    files = list(filter(_is_name_file, directory.list_files(".names", ".txt", ".labels")))
    files = files or list(directory.root.parent.glob("classes.txt"))  # If `root` is the `labels` directory.
    if not files:
        return directory.root, None
    # LabelImg writes a class list into every directory, and appends new classes to it.
    lists = {file: _read_name_file(file) for file in files}
    longest = max(files, key=lambda file: len(lists[file]))
    conflicting_files = [file for file in files if not lists[file].items() <= lists[longest].items()]
    if conflicting_files:
        raise InputError(
            f"{longest} and {conflicting_files[0]} number the classes differently. "
            "Pass their directories as separate datasets, or remove the list that is out of date."
        )
    return longest, lists[longest]


def _is_name_file(file: Path) -> bool:
    return file.suffix.lower() == ".names" or file.name.lower() in _NAME_FILES


def _read_name_file(file: Path) -> dict[int, str]:
    """Map class ids to names. The id is the line index, counting blank lines, unless every line is numbered."""
    lines = read_lines(file, MAX_LABEL_FILE_BYTES)
    if not lines:
        raise InputError(f"{file} is empty. List the class names in it, one a line.")
    numbered = [re.fullmatch(rf"{index}\s*[:,\s]\s*(.+)", line) for index, (_, line) in enumerate(lines)]
    if all(numbered):
        return {index: normalize_class_name(match[1]) for index, match in enumerate(numbered) if match}
    return {number - 1: normalize_class_name(line) for number, line in lines}


def _read_darknet(file: Path) -> dict[str, str]:
    pairs = (line.partition("=") for _, line in read_lines(file, MAX_YAML_BYTES))
    return {key.strip(): value.partition(" #")[0].strip() for key, _, value in pairs}


def _resolve_path(directory: DatasetDirectory, file: Path, key: str, entry: object, base: object) -> Path:
    """Resolve the path `entry` relative to `file`, removing leading components until it exists.

    Paths inside the dataset take precedence, since a copied dataset still declares those of the original.
    """
    if not isinstance(entry, str):
        raise InputError(f"{file}: `{key}` must be a path or a list of paths.")
    declared = PurePath(entry.replace("\\", "/"))
    prefix = base.replace("\\", "/") if isinstance(base, str) else ""
    parts = [part for part in declared.parts if part not in ("..", declared.anchor)]
    trailing_paths = [PurePath(*parts[start:]) for start in range(len(parts))]
    # Keep the split component: a missing `valid/images` must not resolve to the training `images`.
    entry_split = infer_split_from_directory(PurePath(*parts[-2:]))
    trailing_paths = [
        trailing_path
        for trailing_path in trailing_paths
        if entry_split is None or infer_split_from_directory(trailing_path) == entry_split
    ]
    if not declared.is_absolute() and os.path.exists(file.parent / prefix / declared):  # noqa: PTH110
        trailing_paths = trailing_paths[:1]  # `../other/images` exists, so do not fall back to `images`.
    # Roboflow writes `../train/images` for a directory beside `file`, so try that first.
    first = trailing_paths[:1] if declared.parts[:1] == ("..",) and not prefix else []
    locations = [
        *first,
        prefix / declared,
        *trailing_paths,
        PurePath(PurePath(prefix).name) / declared,
        declared,
    ]
    locations += [
        image_directory / trailing_path
        for image_directory in directory.image_directories
        for trailing_path in trailing_paths
    ]
    if key != "names" and not declared.suffix:
        named_splits = {
            image_directory: infer_split_from_directory(PurePath(*image_directory.parts[-2:]))
            for image_directory in directory.image_directories
        }
        locations += [
            image_directory for image_directory, split in named_splits.items() if split == entry_split
        ]
    candidates = list(dict.fromkeys(os.path.normpath(file.parent / location) for location in locations))
    existing_paths = [Path(path) for path in candidates if os.path.exists(path)]  # noqa: PTH110
    if existing_paths:
        # A symlink under `root` counts as inside here, so that the original dataset never replaces it.
        return next(
            (
                path
                for path in existing_paths
                if path.is_relative_to(directory.root) or directory.is_allowed_path(path)
            ),
            existing_paths[0],
        )
    raise InputError(
        f"{file}: `{key}: {entry}` was not found. Tried {format_truncated_list(candidates, limit=10)}. "
        f"Give the path relative to this file, or remove the line. If the images are elsewhere, {IMAGE_DIRECTORY_HINT}."
    )


def _normalize_split_name(key: str) -> str:
    return infer_split_from_name(key) or key
