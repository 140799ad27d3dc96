"""Assignment of annotated images to splits, by file names, directory names or image lists."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation, assign_class_ids
from cascade_hqp.data.box_formats import BOX_FORMATS
from cascade_hqp.data.directories import IMAGE_DIRECTORY_HINT, DatasetDirectory
from cascade_hqp.data.image_lists import group_listed_files
from cascade_hqp.data.lookup import have_same_content
from cascade_hqp.data.path_hints import normalize_path
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.splits import infer_split_from_name

logger = logging.getLogger(__name__)


# Reads the annotation file of many images, given the split that its name or directory mentions.
AnnotationSetReader = Callable[[DatasetDirectory, Path, str | None], AnnotationSet]
# Reads the label file of one image. The result's `image` is the unresolved reference.
ImageAnnotationReader = Callable[[Path], ImageAnnotation]


def read_annotation_files(
    read: AnnotationSetReader, directory: DatasetDirectory, files: Sequence[Path]
) -> dict[str, AnnotationSet]:
    """Read files that each label many images, such as COCO's, and sort their images into splits."""
    file_splits = {file: infer_split_from_name(file.stem) or directory.infer_split(file) for file in files}
    trainval_files = [file for file in files if "trainval" in file.stem.lower()]
    has_train = any(split == "train" and file not in trainval_files for file, split in file_splits.items())
    redundant = [file for file in files if has_train and (not file_splits[file] or file in trainval_files)]
    parts = {
        file: read(directory, file, None if file in trainval_files else split)
        for file, split in file_splits.items()
        if not (has_train and file in trainval_files)
    }
    for file, part in parts.items():
        entry_counts = Counter(sample.image for sample in part.annotations)
        duplicates = [path for path, count in entry_counts.items() if count > 1]
        if duplicates:
            raise InputError(
                f"{file} has several entries for {format_truncated_list(duplicates)}. Keep one for each."
            )
        for sample in part.annotations:
            sample.split = sample.split or file_splits[file]
    used = [part for file, part in parts.items() if file not in redundant]
    if redundant:
        _require_same_boxes(used, [parts[file] for file in redundant if file in parts])
        logger.warning(
            "Ignoring %s, since another file is the train split.", format_truncated_list(redundant)
        )
    samples = [sample for part in used for sample in part.annotations]
    if not any(sample.split for sample in samples):
        listed = group_listed_files(directory, [sample.image for sample in samples])
        splits = {image: split for split, images in listed.items() for image in images}
        if listed:
            for part in used:
                listed_samples = [sample for sample in part.annotations if sample.image in splits]
                part.annotations = [replace(sample, split=splits[sample.image]) for sample in listed_samples]
        else:
            _assign_splits_by_directory(directory, samples)
    by_split: dict[str, list[AnnotationSet]] = defaultdict(list)
    for part in used:
        for split, group in _group_by_split(part.annotations).items():
            by_split[split].append(replace(part, annotations=group))
    return {split: _merge_annotation_sets(group) for split, group in by_split.items()}


def read_label_files(
    read: ImageAnnotationReader, directory: DatasetDirectory, files: Sequence[Path]
) -> dict[str, list[ImageAnnotation]]:
    """Read per-image label files, such as VOC's: those in the image lists, in order, or all without lists."""
    listed = group_listed_files(directory, files)
    chosen: list[tuple[Path, str | None]] = [
        (file, split) for split, group in listed.items() for file in group
    ]
    stems = {file.stem.casefold() for file in files}
    sources: dict[Path, Path] = {}
    samples, orphans = [], []
    for file, split in chosen or [(file, directory.infer_split(file)) for file in files]:
        sample = replace(read(file), image_id=file.stem)
        sample.split = split or sample.split
        declared = PurePath(normalize_path(sample.image))
        image = directory.find_image_for_label(file, sample.image)
        if not image and declared.stem and declared.stem.casefold() not in stems:
            (image,) = directory.find_images([sample.image], file)
        if sample.content and not (image and directory.is_allowed_path(image)):
            image = file.with_suffix(declared.suffix or ".jpg")
        else:
            sample.content = None
        if image is None:
            orphans.append(file)
        elif sources.setdefault(image, file) != file:
            raise InputError(
                f"{sources[image]} and {file} both label {image}. Pass the directory of one, or remove the other."
            )
        else:
            sample.image = image
            samples.append(sample)
    if orphans and (listed or not samples):
        raise InputError(
            f"No image was found for {len(orphans)} label files: {format_truncated_list(orphans)}. "
            "Name the images like "
            f"these files and put them in {directory.root}, or {IMAGE_DIRECTORY_HINT}.{directory.archive_hint}"
        )
    if orphans:
        logger.warning(
            "Leaving out %d label files that have no image: %s.", len(orphans), format_truncated_list(orphans)
        )
    if not any(sample.split for sample in samples):
        _assign_splits_by_directory(directory, samples)
    return _group_by_split(samples)


def build_annotation_sets(
    source: Path,
    splits: Mapping[str, list[ImageAnnotation]],
    default_format: str,
    *,
    possible_formats: Sequence[str] = BOX_FORMATS,
    classes: Mapping[str, int] | None = None,
) -> dict[str, AnnotationSet]:
    """Wrap the result of `read_label_files`. `classes` defaults to the names used in any split."""
    all_samples = [sample for samples in splits.values() for sample in samples]
    if classes is None:
        classes = assign_class_ids(all_samples)
    for sample in all_samples:
        # COCO metrics apply a crowd only to detections of its class, so a region is repeated for each class.
        for coordinates in sample.ignore_regions:
            sample.boxes += [
                BoxAnnotation(coordinates, name, iscrowd=True, difficult=True) for name in classes
            ]
    return {
        split: AnnotationSet(source, samples, classes, default_format, possible_formats)
        for split, samples in splits.items()
    }


def _group_by_split(samples: Sequence[ImageAnnotation]) -> dict[str, list[ImageAnnotation]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.split or "train"].append(sample)
    return groups


def _assign_splits_by_directory(directory: DatasetDirectory, samples: Sequence[ImageAnnotation]) -> None:
    splits = [directory.infer_split(sample.image) for sample in samples]
    if "train" in splits:  # Without a train directory, one named `test` need not be a split.
        for sample, split in zip(samples, splits, strict=True):
            sample.split = split


def _require_same_boxes(used: Sequence[AnnotationSet], redundant: Sequence[AnnotationSet]) -> None:
    """Raise if a file in `redundant`, such as `trainval.json`, has other boxes for an image than `used` has."""

    def get_box_keys(sample: ImageAnnotation) -> list[tuple[object, ...]]:
        return sorted((box.name, *map(round, box.coordinates)) for box in sample.boxes)

    labelled = {sample.image: (part, sample) for part in used for sample in part.annotations}
    for other in redundant:
        for sample in other.annotations:
            part, duplicate = labelled.get(sample.image, (other, sample))
            if get_box_keys(duplicate) != get_box_keys(sample):
                raise _build_conflict_error(part, other, sample)


def _merge_annotation_sets(parts: Sequence[AnnotationSet]) -> AnnotationSet:
    if len(parts) == 1:
        return parts[0]
    classes: dict[str, int] = {}
    sets_by_image: dict[Path, AnnotationSet] = {}
    by_name: dict[str, Path] = {}
    for part in parts:
        # Two versions of a dataset may each have their own copy of the images.
        paths = [sample.image for sample in part.annotations]
        duplicates = [path if path in sets_by_image else by_name.get(path.name) for path in paths]
        pairs = [
            (duplicate, sample)
            for duplicate, sample in zip(duplicates, part.annotations, strict=True)
            if duplicate
        ]
        same = [pair for pair in pairs if pair[0] == pair[1].image]
        if same or (
            2 * len(pairs) > len(duplicates) and all(have_same_content(a, b.image) for a, b in pairs)
        ):
            duplicate, sample = (same or pairs)[0]
            raise _build_conflict_error(sets_by_image[duplicate], part, sample)
        if part.default_format != parts[0].default_format:
            raise InputError(
                f"{parts[0].source} and {part.source} state their boxes in different ways. Pass one of them."
            )
        sets_by_image |= {sample.image: part for sample in part.annotations}
        by_name |= {sample.image.name: sample.image for sample in part.annotations}
        for name, id_ in part.classes.items():
            classes.setdefault(name, max(classes.values()) + 1 if id_ in classes.values() else id_)
    samples = [sample for part in parts for sample in part.annotations]
    return replace(parts[0], annotations=samples, classes=classes or parts[0].classes)


def _build_conflict_error(first: AnnotationSet, second: AnnotationSet, sample: ImageAnnotation) -> InputError:
    return InputError(
        f"{first.source} and {second.source} both label {sample.image.name}. "
        "Pass one of the two files, or remove the one that is out of date."
    )
