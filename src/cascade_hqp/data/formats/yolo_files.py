"""Matching the images of a YOLO dataset to their label files."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.directories import IMAGE_DIRECTORY_HINT, DatasetDirectory
from cascade_hqp.data.formats.yolo_rows import has_yolo_rows, starts_like_yolo
from cascade_hqp.data.lookup import FileIndex, have_same_content
from cascade_hqp.data.parsing import (
    peek_file,
    read_image_list,
)
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.io.images import find_images

logger = logging.getLogger(__name__)


def find_yolo_labels(directory: DatasetDirectory, *, is_only_format: bool) -> list[Path]:
    """Return the YOLO label files. Unless `is_only_format`, both the stem and the first row must match."""
    texts = directory.list_files(".txt")
    stems = {image.stem.casefold() for image in directory.image_index.files} if texts else set()
    named_files = [file for file in texts if file.stem.casefold() in stems]
    if not is_only_format or not named_files:
        return list(filter(has_yolo_rows, texts if is_only_format else named_files))
    # Captions and other tools' formats are also named after their images.
    has_rows = any(has_yolo_rows(file) or starts_like_yolo(peek_file(file)) for file in named_files)
    return named_files if has_rows or not any(peek_file(file).strip() for file in named_files) else []


class LabelFileIndex:
    """Finds each image's label file: in the default directories or, if those have none, anywhere in the dataset."""

    def __init__(self, directory: DatasetDirectory) -> None:
        self.directory = directory
        self._text_files = FileIndex(directory.list_files(".txt"), [directory.root])
        self._default_indices: dict[Path, list[tuple[Path, FileIndex]]] = {}
        self._has_default_labels: dict[Path, bool] = {}
        self._images_by_directory = defaultdict(list)
        for image in directory.image_index.files:
            self._images_by_directory[image.parent].append(image)

    def find_label_file(self, image: Path) -> Path | None:
        label = self._find_default_label(image)
        if label:
            return label
        if self.has_default_labels(image.parent):
            return None
        label = self._text_files.find_file(f"{image.stem}.txt", image, self.directory.infer_split(image))
        if label is None:
            return None
        labelled_image = self.directory.image_index.find_file(
            image.name, label, self.directory.infer_split(label)
        )
        return label if labelled_image == image else None

    def has_default_labels(self, images: Path) -> bool:
        if images not in self._has_default_labels:
            self._has_default_labels[images] = any(
                map(self._find_default_label, self._images_by_directory[images])
            )
        return self._has_default_labels[images]

    def match_images(self, images: Sequence[Path], *, is_discovered: bool) -> dict[Path, Path]:
        """Return the label file of each image that has one, and warn of unmatched label files."""
        self.directory.require_inside(
            images, self.directory.root
        )  # Before any directory outside the dataset is listed.
        labels = {}
        for image in images:
            label = self.find_label_file(image)
            if label:
                labels[image] = label
        used = set(labels.values())
        unmatched = [file for file in self._text_files.files if file not in used and has_yolo_rows(file)]
        if not labels and unmatched:
            example = f", such as {images[0].name}" if images else ""
            raise InputError(
                f"No label file, such as {unmatched[0]}, is named like an image{example}. Name each like its image "
                f"and put the images in {self.directory.root}, or {IMAGE_DIRECTORY_HINT}.{self.directory.archive_hint}"
            )
        if images and not labels:
            tried = [
                location / f"{images[0].stem}.txt" for location in _list_label_directories(images[0].parent)
            ]
            raise InputError(
                f"No image has a label file. For {images[0]}, add one of: {format_truncated_list(tried)}."
            )
        if is_discovered:
            self._reject_conflicting_files(unmatched, labels)
        if unmatched:
            logger.warning(
                "Leaving out %d label files whose images are missing or in no split: %s.",
                *(len(unmatched), format_truncated_list(unmatched)),
            )
        return labels

    def _reject_conflicting_files(self, unmatched_files: Sequence[Path], labels: Mapping[Path, Path]) -> None:
        """Raise if one of `unmatched_files` has different labels for an image that is already in `labels`."""
        for file in unmatched_files:
            image = self.directory.find_image_for_label(file, "")
            matched_file = labels.get(image) if image else None
            if matched_file is None or self.directory.infer_split(matched_file) != self.directory.infer_split(
                file
            ):
                continue
            if not have_same_content(matched_file, file):
                raise InputError(
                    f"{self.directory.root} holds several sets of labels, such as {matched_file} and {file}. Pass "
                    "the directory or the data.yaml of the one to use, or remove the other."
                )

    def _has_labels_for(self, images: Path) -> bool:
        return any(self._text_files.find_by_stem(image.name) for image in self._images_by_directory[images])

    def _find_default_label(self, image: Path) -> Path | None:
        if image.parent not in self._default_indices:
            directories = _list_label_directories(image.parent)
            # If `root` is a label directory, its files take precedence over those beside the images.
            if not image.is_relative_to(self.directory.root) and self._has_labels_for(image.parent):
                directories = [
                    location for location in directories if location.is_relative_to(self.directory.root)
                ]
            self._default_indices[image.parent] = [
                (location / "labels", FileIndex(location.glob("[!.]*.[tT][xX][tT]")))
                for location in directories
            ]
        for label_path, index in self._default_indices[image.parent]:
            label = index.find_file(f"{image.stem}.txt", label_path) or index.find_file(
                f"{image.name}.txt", label_path
            )
            if label:
                # A label file found under an upload name may belong to another image of exactly that name.
                is_renamed = label.stem.casefold() not in (image.stem.casefold(), image.name.casefold())
                return (
                    None if is_renamed and self.directory.find_image_for_label(label, "") != image else label
                )
        return None


def list_split_images(location: Path, labels: LabelFileIndex, split: str) -> list[Path]:
    if location.is_dir():
        images = find_images(location)
        if not images:
            logger.warning("%s has no images.", location)
        return images
    directory = labels.directory
    lines = read_image_list(location, split)
    names = [line for _, line in lines]
    matches = directory.find_images(names, location, split)
    if not all(image and labels.has_default_labels(image.parent) for image in matches):
        # Darknet reads the label file beside each image, so prefer the copy that has one.
        labelled = [image for image in directory.image_index.files if labels.has_default_labels(image.parent)]
        duplicates = FileIndex(labelled, [directory.root]).find_files(names, location, split)
        for index, (name, image, duplicate) in enumerate(zip(names, matches, duplicates, strict=True)):
            is_unlabelled = not image or not (
                labels.has_default_labels(image.parent) or labels.find_label_file(image)
            )
            is_declared_path = str(image) == os.path.normpath(location.parent / name)
            if (
                duplicate
                and is_unlabelled
                and (not image or not is_declared_path or have_same_content(image, duplicate))
            ):
                matches[index] = duplicate
    for (number, name), image in zip(lines, matches, strict=True):
        if image is None:
            raise InputError(
                f"{location}:{number}: the image '{name}' was not found. Put the images in {directory.root}, "
                f"{IMAGE_DIRECTORY_HINT}, or remove the line."
            )
    return [image for image in matches if image]


def _list_label_directories(images: Path) -> list[Path]:
    """Return `images` with its last `images` component replaced by `labels`, if any, and `images` itself."""
    parts = images.parts
    last = max((i for i, part in enumerate(parts) if part.lower() in ("images", "jpegimages")), default=None)
    return [images] if last is None else [Path(*parts[:last], "labels", *parts[last + 1 :]), images]
