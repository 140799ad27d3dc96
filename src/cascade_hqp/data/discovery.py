"""Detection of the label formats in a directory or file, and dispatch to their readers."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import AnnotationSet
from cascade_hqp.data.assembly import build_datasets
from cascade_hqp.data.directories import ARCHIVE_SUFFIXES, DatasetDirectory
from cascade_hqp.data.formats import box_table, coco, createml, cvat, label_studio, labelme, via, voc
from cascade_hqp.data.formats.hub_directories import find_shard_sets, group_shards_by_split, read_shard_set
from cascade_hqp.data.formats.hub_layouts import read_metadata_files
from cascade_hqp.data.formats.text_labels import TEXT_FORMATS, find_text_labels, read_text_labels
from cascade_hqp.data.formats.unsupported import NoLabelsError as NoLabelsError
from cascade_hqp.data.formats.unsupported import build_unsupported_error
from cascade_hqp.data.formats.yolo import read_yolo
from cascade_hqp.data.formats.yolo_config import CONFIG_SUFFIXES, find_yolo_configs
from cascade_hqp.data.formats.yolo_files import find_yolo_labels
from cascade_hqp.data.grouping import read_annotation_files
from cascade_hqp.data.parsing import peek_file
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.io.images import IMAGE_SUFFIXES

logger = logging.getLogger(__name__)

# Metadata files that labelling tools write beside their labels.
_SIDECAR_PATTERN = re.compile(r"notes\.json|label_sources\.json|dataset_infos?\.json|.*class.*\.csv", re.I)


class _Format(NamedTuple):
    """`matches_format` takes a file and its `peek_file` text."""

    title: str
    suffixes: tuple[str, ...]
    matches_format: Callable[[Path, str], bool]
    read: Callable[[DatasetDirectory, Sequence[Path]], dict[str, AnnotationSet]]


def _is_metadata_file(file: Path, _: str) -> bool:
    return file.name.lower() == "metadata.jsonl"


# The first matching format wins. An explicitly passed file defaults to the last format for its suffix.
_FORMATS = {
    "labelme": _Format("LabelMe", (".json",), labelme.matches_format, labelme.read_labelme),
    "label-studio": _Format(
        "Label Studio",
        (".json",),
        label_studio.matches_format,
        partial(read_annotation_files, label_studio.read_label_studio),
    ),
    "createml": _Format("Create ML", (".json",), createml.matches_format, createml.read_createml),
    "via": _Format(
        "VIA", (".json", ".csv", ".tsv"), via.matches_format, partial(read_annotation_files, via.read_via)
    ),
    "coco": _Format("COCO", (".json",), coco.matches_format, partial(read_annotation_files, coco.read_coco)),
    "cvat": _Format("CVAT", (".xml",), cvat.matches_format, partial(read_annotation_files, cvat.read_cvat)),
    "voc": _Format("VOC", (".xml",), voc.matches_format, voc.read_voc),
    "csv": _Format(
        "CSV",
        (".csv", ".tsv"),
        box_table.matches_format,
        partial(read_annotation_files, box_table.read_box_table),
    ),
    "metadata": _Format("metadata", (".jsonl",), _is_metadata_file, read_metadata_files),
}
_SUFFIXES = tuple(dict.fromkeys(suffix for format_ in _FORMATS.values() for suffix in format_.suffixes))


class _LabelSet(NamedTuple):
    """One set of labels in a directory, selected by `DIRECTORY:name`."""

    name: str
    description: str
    files: Sequence[Path]
    read: Callable[[], Mapping[str, Dataset]]


def read_annotation_file(
    directory: DatasetDirectory, file: Path, box_format: str | None
) -> Mapping[str, Dataset]:
    """Read one annotation file in `directory`."""
    suffix = file.suffix.lower()
    if suffix == ".parquet":
        return read_shard_set(directory, group_shards_by_split(directory.root, [file]), box_format)
    if suffix in CONFIG_SUFFIXES:
        return _read_and_build(directory, partial(read_yolo, directory, file, box_format), box_format)
    if suffix in _SUFFIXES:
        name = (
            _detect_format(file) or [name for name, other in _FORMATS.items() if suffix in other.suffixes][-1]
        )
        return _read_and_build(directory, partial(_FORMATS[name].read, directory, [file]), box_format)
    if suffix in ARCHIVE_SUFFIXES:
        advice = "Unpack it and pass the directory."
    else:
        advice = "Pass its directory, or export the annotations as COCO JSON."
    suffixes = ", ".join([*_SUFFIXES, *CONFIG_SUFFIXES, ".parquet"])
    raise InputError(f"{file} is not an annotation file ({suffixes}). {advice}")


def read_dataset_directory(
    directory: DatasetDirectory, choice: str | None, box_format: str | None
) -> Mapping[str, Dataset]:
    """Read the one set of labels in `directory`, or the one that `choice` names.

    Raises:
        InputError: If there are several sets and `choice` does not select exactly one.
    """
    label_sets = _find_label_sets(directory, choice, box_format)
    chosen = [labels for labels in label_sets if choice in (None, labels.name)]
    known = {file for labels in (chosen if choice is None else label_sets) for file in labels.files}
    unread = [
        file
        for file in directory.list_files(*_SUFFIXES, ".parquet")
        if file not in known and not _SIDECAR_PATTERN.fullmatch(file.name)
    ]
    if not label_sets:
        raise build_unsupported_error(directory)
    if len(chosen) != 1:
        problem = "holds several sets of labels" if chosen else f"has no labels called '{choice}', but has"
        listing = format_truncated_list(
            [labels.description for labels in chosen or label_sets], limit=10, separator="; "
        )
        names = [labels.name for labels in label_sets]
        unique = [f"{directory.root}:{name}" for name in names if names.count(name) == 1]
        raise InputError(
            f"{directory.root} {problem}: {listing}. Pass the file or directory of the one to use"
            + (f", or choose as in {format_truncated_list(unique)}." if unique else ".")
        )
    splits = chosen[0].read()
    if unread:
        logger.warning(
            "Ignoring %d files that are no part of these labels: %s.",
            len(unread),
            format_truncated_list(unread),
        )
    return splits


def _find_label_sets(
    directory: DatasetDirectory, choice: str | None, box_format: str | None
) -> list[_LabelSet]:
    def create_label_set(name: str, description: str, files: Sequence[Path], read: partial) -> _LabelSet:
        return _LabelSet(
            name,
            description,
            files,
            partial(_read_and_build, directory, read, box_format, covers_directory=True),
        )

    by_format: dict[str | None, list[Path]] = {}
    for file in directory.list_files(*_SUFFIXES):
        by_format.setdefault(_detect_format(file), []).append(file)
    label_sets = []
    for name, format_ in _FORMATS.items():
        files = by_format.get(name)
        if files:
            read = partial(format_.read, directory, files)
            label_sets.append(
                create_label_set(name, f"{format_.title} in {_format_location(files)}", files, read)
            )
    text_labels = find_text_labels(directory)
    for name, files in text_labels.items():
        read = partial(read_text_labels, TEXT_FORMATS[name], directory, files)
        label_sets.append(
            create_label_set(name, f"{TEXT_FORMATS[name].title} in {_format_location(files)}", files, read)
        )
    for name, shards in find_shard_sets(directory, choice).items():
        files = [shard for split_shards in shards.values() for shard in split_shards]
        read_set = partial(read_shard_set, directory, shards, box_format)
        label_sets.append(_LabelSet(name, f"Parquet in {_format_location(files)}", files, read_set))
    other_labels = {file for files in text_labels.values() for file in files}
    labels = [
        file
        for file in find_yolo_labels(directory, is_only_format=not label_sets)
        if file not in other_labels
    ]
    configs = find_yolo_configs(directory)
    if labels or (configs and not label_sets):
        candidates: Sequence[Path | None] = configs or (None,)
        for config in candidates:
            read_labels = partial(read_yolo, directory, config, box_format, is_discovered=True)
            label_sets.append(
                create_label_set("yolo", f"YOLO in {config or _format_location(labels)}", [], read_labels)
            )
    return label_sets


def _detect_format(file: Path) -> str | None:
    text = peek_file(file)
    for name, format_ in _FORMATS.items():
        if file.suffix.lower() in format_.suffixes and format_.matches_format(file, text):
            return name
    return None


def _format_location(files: Sequence[Path]) -> str:
    if len(files) <= 3:
        return format_truncated_list(files)
    return os.path.commonpath({file.parent for file in files})


def _read_and_build(
    directory: DatasetDirectory,
    read: Callable[[], dict[str, AnnotationSet]],
    box_format: str | None,
    *,
    covers_directory: bool = False,
) -> dict[str, Dataset]:
    """Build the datasets of `read()`. With `covers_directory`, report unlisted images in all of `directory`."""
    annotation_sets = read()
    for part in annotation_sets.values():
        directory.require_inside(
            (sample.image for sample in part.annotations if not sample.content), part.source
        )
    splits = build_datasets(annotation_sets, box_format)
    used = {sample.image for part in annotation_sets.values() for sample in part.annotations}
    used_directories = {image.parent for image in used}
    expected_images = set(directory.list_files(*IMAGE_SUFFIXES) if covers_directory else ())
    unused = [
        image
        for image in directory.image_index.files
        if image not in used and (image in expected_images or image.parent in used_directories)
    ]
    if unused:
        logger.warning(
            "Leaving out %d images that the labels don't list: %s.",
            len(unused),
            format_truncated_list(unused),
        )
    return splits
