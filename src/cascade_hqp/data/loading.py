"""`load_detection_dataset`: source resolution, reading, and reporting of label problems."""

import gc
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict, load_dataset, load_from_disk
from datasets import config as datasets_config
from datasets.exceptions import DatasetsError
from huggingface_hub.constants import HF_HUB_CACHE

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import AnnotationSet, ImageAnnotation
from cascade_hqp.data.assembly import build_datasets
from cascade_hqp.data.box_formats import BOX_FORMATS
from cascade_hqp.data.classes import find_similar_names, unify_classes
from cascade_hqp.data.crowds import CROWD_HINT, clear_crowd_flags, find_crowd_only_classes
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.discovery import read_annotation_file, read_dataset_directory
from cascade_hqp.data.formats.hub_directories import create_lookup_locator, create_validating_locator
from cascade_hqp.data.formats.hub_layouts import read_hub_splits
from cascade_hqp.data.formats.project import read_project
from cascade_hqp.data.formats.unsupported import FORMATS, NoLabelsError
from cascade_hqp.data.leakage import warn_about_leakage
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.project_manifest import is_project
from cascade_hqp.data.schema import class_names, get_column
from cascade_hqp.data.splits import SPLITS
from cascade_hqp.io.images import IMAGE_SUFFIXES

logger = logging.getLogger(__name__)

AnyPath = str | os.PathLike[str]


def load_detection_dataset(
    source: AnyPath | Dataset | Mapping[str, Dataset],
    *,
    box_format: str | None = None,
    images: AnyPath | Sequence[AnyPath] | None = None,
    crowds_as_objects: bool = False,
) -> DatasetDict:
    """Read a detection dataset as it is, without decoding its images.

    Args:
        source: A directory, an annotation file, a Hub id or a loaded dataset. `owner/name:config` names one of a
            Hub dataset's configurations, and `directory:voc` one of several sets of labels in a directory.
        box_format: The format of the stored boxes, if it cannot be inferred: `xywh`, `xyxy`, `cxcywh` or `yxyx`,
            in pixels or, with the ending `-normalized`, as fractions of the image.
        images: Directories outside the dataset that hold its images. No others are read.
        crowds_as_objects: Clear `iscrowd`, which mask tools set on every object.

    Returns:
        The splits that exist of `train`, `validation` and `test`, with one class list and the columns of
        `create_detection_features`. A dataset without splits is all `train`.

    Raises:
        InputError: With the file, the location in it and the fix.
    """
    if box_format is not None and box_format not in BOX_FORMATS:
        raise InputError(f"Unknown box format '{box_format}'. Choose one of: {', '.join(BOX_FORMATS)}.")
    if isinstance(images, str | os.PathLike):
        images = [images]
    image_directories = [_get_absolute_path(path) for path in images or ()]
    missing = [directory for directory in image_directories if not directory.is_dir()]
    if missing:
        raise InputError(
            f"{missing[0]} is not a directory. Give --images the directory that holds the images."
        )
    splits: Mapping[str, Dataset]
    with _disable_garbage_collection():
        if isinstance(source, Dataset | Mapping):
            name = "The dataset"
            splits = read_hub_splits(source, name, box_format)
        else:
            name = str(source)
            splits = _read_source(source, image_directories, box_format)
    order = [split for split in dict.fromkeys([*SPLITS, *splits]) if len(splits.get(split, ()))]
    if not order:
        raise InputError(f"{name} has no labelled images. Check that it holds {FORMATS}.")
    splits = unify_classes({split: splits[split] for split in order})
    if crowds_as_objects:
        splits = {split: clear_crowd_flags(rows) for split, rows in splits.items()}
    _report_problems(name, splits)
    return DatasetDict(splits)


def load_images_or_dataset(source: AnyPath, **options: Any) -> DatasetDict:
    """Like `load_detection_dataset`, but plain images give a `train` split without objects."""
    path = _get_absolute_path(source)
    if path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
        image_paths = [path]
    else:
        try:
            return load_detection_dataset(source, **options)
        except NoLabelsError:
            image_paths = sorted(DatasetDirectory(path).list_files(*IMAGE_SUFFIXES))
    if not image_paths:
        raise InputError(f"{source} has no images. Pass a directory of images, or a dataset.")
    annotation_set = AnnotationSet(
        source, [ImageAnnotation(image_path, []) for image_path in image_paths], {}, None
    )
    return DatasetDict(build_datasets({"train": annotation_set}, None))


def parse_source(source: AnyPath) -> tuple[str, str | None]:
    """Return the path or Hub id in `source`, and the name after its colon, if any."""
    parts = re.fullmatch(r"(.{2,}):([^:\\]+)", os.fspath(source))
    return (
        (parts[1], parts[2])
        if parts and not _get_absolute_path(source).exists()
        else (os.fspath(source), None)
    )


def _read_source(
    source: AnyPath, image_directories: Sequence[Path], box_format: str | None
) -> Mapping[str, Dataset]:
    location, choice = parse_source(source)
    path = _get_absolute_path(location)
    if not path.exists():
        is_hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", location)
        if not is_hub_id or path.parent.is_dir():
            raise InputError(
                f"{source} doesn't exist. Pass a directory, an annotation file or a Hub id (owner/name)."
            )
        caches = DatasetDirectory(
            _get_absolute_path(datasets_config.HF_DATASETS_CACHE),
            [_get_absolute_path(HF_HUB_CACHE), *image_directories],
        )
        return read_hub_splits(
            _download_dataset(location, choice), source, box_format, create_validating_locator(caches, source)
        )
    if not path.is_dir():
        return read_annotation_file(DatasetDirectory(path.parent, image_directories), path, box_format)
    directory = DatasetDirectory(path, image_directories)
    if is_project(path):
        return build_datasets(read_project(path), "xyxy")
    if (path / "dataset_dict.json").exists() or any(path.glob("data-00000-of-*.arrow")):
        return read_hub_splits(
            load_from_disk(str(path)), path, box_format, create_lookup_locator(directory, path / "data")
        )
    return read_dataset_directory(directory, choice, box_format)


def _download_dataset(name: str, config: str | None) -> DatasetDict:
    try:
        return load_dataset(name, config) if config else load_dataset(name)
    except (OSError, ValueError, RuntimeError, DatasetsError) as error:
        # `datasets` raises a plain `ValueError` that lists the configurations if `config` is missing or unknown.
        listing = re.search(r"(?is)config.*?(?:available|in the cache)[^:]*:\s*([^\n]+)", str(error))
        if isinstance(error, ValueError) and listing:
            raise InputError(
                f"'{name}' has these configurations: {listing[1]}. Name one, as in {name}:CONFIG."
            ) from error
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"'{name}' is not a path here, and cannot be loaded from the Hub: {cause}\n"
            "Check the name and your connection. For a gated or private dataset, run `hf auth login`."
        ) from error


def _report_problems(name: str, splits: Mapping[str, Dataset]) -> None:
    first = next(iter(splits.values()))
    similar_names = find_similar_names(class_names(first))
    if similar_names:
        logger.warning(
            "%s has separate classes that are spelt almost alike: %s.",
            name,
            format_truncated_list(similar_names),
        )
    crowds = find_crowd_only_classes(first)
    if crowds:
        logger.warning(
            "%s has classes whose objects are all crowds, so are neither learned nor scored: %s. %s",
            *(name, format_truncated_list(crowds, limit=20), CROWD_HINT),
        )
    warn_about_leakage(splits)
    files: dict[str, list[str]] = {}
    for rows in splits.values():
        if "label_problems" in rows.column_names:
            cells = get_column(rows, "label_problems")
            for file, cell in zip(get_column(rows, "file_name"), cells, strict=True):
                for problem in cell or ():
                    files.setdefault(problem, []).append(file)
    if files:
        lines = [
            f"  {problem}: {len(names)} (in {format_truncated_list(list(dict.fromkeys(names)))})"
            for problem, names in files.items()
        ]
        logger.warning("%s has label problems:\n%s", name, "\n".join(lines))


def _get_absolute_path(path: AnyPath) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 - Links are kept.


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable garbage collection: the readers allocate millions of acyclic objects, and it doubles their time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
