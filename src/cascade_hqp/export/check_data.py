"""The images on which `export` calibrates, verifies and scores a file.

`datasets` takes seconds to import, so it is imported only for a source that may be a dataset.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Self

from cascade_hqp.export.verification import VIEW_BUDGET
from cascade_hqp.io.images import IMAGE_SUFFIXES, ImageSource, check_image
from cascade_hqp.io.outputs import AnyPath

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

MAX_CALIBRATION_IMAGES = 32
type CheckSource = AnyPath | Sequence[ImageSource] | Dataset | DatasetDict


@dataclass(frozen=True)
class CheckData:
    """`labelled_splits` is None unless the source is a dataset with objects."""

    verification_images: Sequence[ImageSource]
    calibration_images: Sequence[ImageSource]
    labelled_splits: DatasetDict | None = None

    @classmethod
    def from_source(cls, source: CheckSource) -> Self:
        """Read a sequence of images, a loaded dataset, or the path of an image, a directory or a dataset."""
        if isinstance(source, list | tuple):
            return cls._from_images(source)

        from datasets import Dataset, DatasetDict

        from cascade_hqp.data.loading import load_detection_dataset, load_images_or_dataset

        if isinstance(source, Dataset | DatasetDict):
            return cls._from_splits(load_detection_dataset(source))
        if not isinstance(source, str | PathLike):
            return cls._from_images(source)
        if Path(source).suffix.lower() not in IMAGE_SUFFIXES or Path(source).is_dir():
            return cls._from_splits(load_images_or_dataset(source))
        return cls._from_images([source])

    @classmethod
    def _from_images(cls, images: Sequence[ImageSource]) -> Self:
        for image in images[:VIEW_BUDGET]:
            check_image(image)
        return cls(images[:VIEW_BUDGET], [images[index] for index in _sample_indices(len(images))])

    @classmethod
    def _from_splits(cls, splits: DatasetDict) -> Self:
        from cascade_hqp.data.schema import get_object_columns
        from cascade_hqp.evaluation.selection import rank_splits

        evaluation_split = splits[rank_splits(splits)[0]]
        calibration_split = splits.get("train") or evaluation_split
        _, object_counts = get_object_columns(evaluation_split)
        return cls(
            _select_images(evaluation_split, range(min(len(evaluation_split), VIEW_BUDGET))),
            _select_images(calibration_split, _sample_indices(len(calibration_split))),
            splits if any(object_counts) else None,
        )


def _sample_indices(count: int) -> list[int]:
    """Return at most `MAX_CALIBRATION_IMAGES` evenly spaced indices below `count`."""
    sample_count = min(count, MAX_CALIBRATION_IMAGES)
    return [index * count // sample_count for index in range(sample_count)]


def _select_images(dataset: Dataset, indices: Sequence[int]) -> list[ImageSource]:
    from cascade_hqp.data.problems import iterate_image_cells

    return list(iterate_image_cells(dataset.select(indices, keep_in_memory=True)))
