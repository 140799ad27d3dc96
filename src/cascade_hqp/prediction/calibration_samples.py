"""The images on which CQTR is calibrated."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from cascade_hqp.detector.cqtr.settings import CALIBRATION_IMAGES
from cascade_hqp.detector.stream import read_source
from cascade_hqp.io.images import ImageSource, load_reduced_image

if TYPE_CHECKING:
    from datasets import Dataset


def sample_files(files: Sequence[Path], stride: int) -> Iterator[ImageSource]:
    """Yield readable images, spread over `files`. Videos give their first frames."""
    sampled_files = files[:: _compute_sample_step(len(files))]
    for file in sampled_files:
        batches = read_source(file, load_reduced_image, batch_size=1, stride=stride, on_error=lambda _: None)
        yield from (item.source for (item,) in islice(batches, CALIBRATION_IMAGES // len(sampled_files)))


def sample_dataset(dataset: Dataset) -> Iterator[ImageSource]:
    """Yield images, spread over `dataset`."""
    from cascade_hqp.data.problems import iterate_image_cells  # Imports datasets, which is slow.

    yield from iterate_image_cells(dataset.select(range(0, len(dataset), _compute_sample_step(len(dataset)))))


def _compute_sample_step(count: int) -> int:
    return math.ceil(count / CALIBRATION_IMAGES)
