"""Loading and splitting of a run's training and validation images."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from random import Random
from typing import Self

from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.classes import reindex_classes
from cascade_hqp.data.crowds import require_objects
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.problems import check_images, iterate_image_cells
from cascade_hqp.data.schema import (
    GROUP_COLUMN,
    class_names,
    find_model_labelled_rows,
    get_coco_category_ids,
    get_column,
    get_ground_truths,
    get_object_columns,
)
from cascade_hqp.data.splits import combine, training_splits
from cascade_hqp.io.provenance import TrainingRecord, identify_images
from cascade_hqp.training.folds import MAX_HELD_OUT_IMAGES, ImageInfo, assign_folds

logger = logging.getLogger(__name__)

type DatasetSource = str | PathLike[str] | Dataset | Mapping[str, Dataset]

_VALIDATION_IMAGES = range(100, 1001)
HELD_OUT_IMAGES = range(20, MAX_HELD_OUT_IMAGES + 1)  # For the kernel head fit.
_VALIDATION_FOLD_COUNT = 10


@dataclass(frozen=True)
class TrainingData:
    """The `train` split with the `images` that describe its rows, and any `validation` split.

    Attributes:
        is_validation_scored: False if the validation images are model-labelled or were trained on. They then serve
            calibration and model selection only.
    """

    train: Dataset
    validation: Dataset | None
    images: list[ImageInfo]
    is_validation_scored: bool = True

    @classmethod
    def from_sources(cls, data: DatasetSource | Sequence[DatasetSource], limit: int | None) -> Self:
        """Load the datasets, and decode every image, so that a damaged one is reported before training starts."""
        sources = data if isinstance(data, list | tuple) else [data]
        datasets = [load_detection_dataset(source) for source in sources]
        pairs = [_select_splits(splits) for splits in datasets]
        train = combine([split.select(range(len(split))[:limit]) for split, _ in pairs])
        require_objects(train, "The training data")
        train = _remove_empty_classes(train)
        validation = None
        validation_splits = [split for _, split in pairs if split]
        if validation_splits:
            validation = reindex_classes(combine(validation_splits), class_names(train))
            validation = _subsample_validation(validation, len(train))
            require_objects(validation, "The validation data")
            check_images(validation)
        return cls(train, validation, describe_images(train))

    @property
    def digests(self) -> list[str]:
        return [image.identity.digest for image in self.images]

    def shuffle_rows(self, seed: int) -> list[int]:
        """Return the rows of `train` in the order in which they join folds: those with true labels first."""
        rows = Random(seed).sample(range(len(self.train)), len(self.train))
        return sorted(rows, key=lambda row: self.images[row].is_model_labelled)

    def remove_leaked_images(self, record: TrainingRecord) -> Self:
        """Drop the validation images that copy a training image, of this run or of the starting checkpoint's `record`.

        Model-labelled ones are dropped too, unless there are no others.
        """
        if self.validation is None:
            return self
        images = describe_images(self.validation)
        record = record.with_images([image.identity for image in self.images])
        is_seen = record.find_seen_images(image.identity for image in images)
        if any(is_seen):
            logger.warning(
                f"Leaving out {sum(is_seen):,} of {len(images):,} validation images, which are copies or near copies "
                "of training images, those of the starting checkpoint included."
            )
        unseen = [index for index in range(len(images)) if not is_seen[index]]
        return self._select_validation_rows(self.validation, images, unseen)

    def with_validation(self, seed: int, record: TrainingRecord) -> Self:
        """Return the data with a validation split, which is one fold of `train` if there is none."""
        if self.validation is not None:
            return self
        rows = Random(seed).sample(range(len(self.train)), len(self.train))
        rows.sort(key=lambda row: not self.images[row].has_objects)  # So that the first fold has objects.
        folds = assign_folds(
            [self.images[row] for row in rows],
            record,
            fold_count=_VALIDATION_FOLD_COUNT,
            max_held_out=_VALIDATION_FOLD_COUNT * _VALIDATION_IMAGES[-1],
        )
        assignments = sorted(zip(rows, folds.assignments, strict=True), key=lambda pair: pair[0])
        train_rows = [row for row, assignment in assignments if assignment.fold != 0]
        held_out = [row for row, assignment in assignments if assignment.fold == 0 and assignment.is_held_out]
        data = self._select_validation_rows(self.train, self.images, held_out)
        if data.validation is None:
            raise InputError(
                "Training needs at least two images with objects that are not near copies of each other, "
                "one of them for validation. Add more."
            )
        logger.warning(
            f"No separate validation split: holding out {len(rows) - len(train_rows):,} of the {len(rows):,} images "
            f"(seed {seed})."
        )
        train = self.train.select(train_rows, keep_in_memory=True)
        require_objects(train, "The training data")
        return replace(
            data,
            train=train,
            validation=_subsample_validation(data.validation, len(train)),
            images=[self.images[row] for row in train_rows],
            is_validation_scored=data.is_validation_scored and folds.holds_out_unseen_images,
        )

    def limit_validation(self, record: TrainingRecord) -> Self:
        """Keep the validation images that the kernel head fit needs, or none if cross-validation is preferable."""
        if self.validation is None:
            return self
        is_large = len(self.validation) >= HELD_OUT_IMAGES[0]
        can_score_folds = any(
            image.has_objects and not image.is_model_labelled and image.identity.digest not in record.digests
            for image in self.images
        )
        if can_score_folds and not (is_large and self.is_validation_scored):
            return replace(self, validation=None)
        if not is_large and not self.is_validation_scored:
            return replace(self, validation=None)
        return replace(self, validation=_select_evenly_spaced_rows(self.validation, HELD_OUT_IMAGES[-1]))

    def compute_fingerprint(self) -> str:
        """Identify the classes, the labels and the training images, wherever they are stored."""
        digest = hashlib.sha256(repr((class_names(self.train), self.digests)).encode())
        for split in filter(None, (self.train, self.validation)):
            columns, counts = get_object_columns(split)
            digest.update(repr(counts).encode() + b"".join(column.tobytes() for column in columns.values()))
        return digest.hexdigest()[:16]

    def _select_validation_rows(
        self, source: Dataset, images: Sequence[ImageInfo], rows: Sequence[int]
    ) -> Self:
        """Validate on those `rows` of `source` that are not model-labelled or, if none has objects, on all of them."""
        human_labelled_rows = [row for row in rows if not images[row].is_model_labelled]
        for selected_rows, is_scored in ((human_labelled_rows, True), (rows, False)):
            if any(images[row].has_objects for row in selected_rows):
                validation = source.select(selected_rows, keep_in_memory=True)
                return replace(self, validation=validation, is_validation_scored=is_scored)
        return replace(self, validation=None)


def describe_images(dataset: Dataset) -> list[ImageInfo]:
    """Decode each image, and return its metadata for `assign_folds`."""
    ground_truths = get_ground_truths(dataset)
    identities = identify_images(iterate_image_cells(dataset), ground_truths)
    has_groups = GROUP_COLUMN in dataset.column_names
    groups = get_column(dataset, GROUP_COLUMN) if has_groups else [None] * len(dataset)
    rows = zip(identities, ground_truths, find_model_labelled_rows(dataset), groups, strict=True)
    return [
        ImageInfo(identity, bool(ground_truth.is_evaluated.any()), bool(is_model_labelled), group=group)
        for identity, ground_truth, is_model_labelled, group in rows
    ]


def _select_splits(splits: Mapping[str, Dataset]) -> tuple[Dataset, Dataset | None]:
    if "train" in splits:
        return splits["train"], splits.get("validation")
    if "validation" in splits:
        return splits["validation"], None
    return training_splits(splits)  # Its error names the missing split.


def _remove_empty_classes(train: Dataset) -> Dataset:
    used_labels = set(get_object_columns(train)[0]["category"].tolist())
    names = class_names(train)
    if len(used_labels) < len(names):
        empty_names = ", ".join(name for label, name in enumerate(names) if label not in used_labels)
        logger.warning(
            f"These classes have no objects to learn from, so the model will not have them: {empty_names}."
        )
    # The ids are those of the whole dataset, whose offset may depend on a class that is dropped here.
    ids, labels = get_coco_category_ids(train), sorted(used_labels)
    return reindex_classes(train, [names[label] for label in labels], [ids[label] for label in labels])


def _subsample_validation(validation: Dataset, train_image_count: int) -> Dataset:
    """Limit `validation` to half of `train_image_count`, clamped to `_VALIDATION_IMAGES`, to bound its cost."""
    image_count = min(max(train_image_count // 2, _VALIDATION_IMAGES[0]), _VALIDATION_IMAGES[-1])
    return _select_evenly_spaced_rows(validation, image_count)


def _select_evenly_spaced_rows(dataset: Dataset, count: int) -> Dataset:
    count = min(count, len(dataset))
    return dataset.select([index * len(dataset) // count for index in range(count)])
