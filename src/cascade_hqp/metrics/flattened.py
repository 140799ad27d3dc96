"""The detections and ground truth of a dataset as flat arrays, the input of every metric."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from cascade_hqp.core.errors import InputError
from cascade_hqp.structures.box_arrays import DetectionArrays, GroundTruthArrays

if TYPE_CHECKING:
    from cascade_hqp.structures.detections import Detections, GroundTruth


@dataclass(frozen=True)
class FlattenedResults:
    """Detections and ground truth concatenated over all images, with the image index of each row."""

    detections: DetectionArrays
    detection_image_indices: np.ndarray
    ground_truth: GroundTruthArrays
    ground_truth_image_indices: np.ndarray
    image_count: int

    @classmethod
    def from_images(
        cls,
        detections: Sequence[Detections | DetectionArrays],
        ground_truths: Sequence[GroundTruth | GroundTruthArrays],
    ) -> Self:
        if len(detections) != len(ground_truths) or not ground_truths:
            raise InputError(
                "Expected detections and true objects for the same images, at least one; "
                f"got {len(detections)} and {len(ground_truths)}."
            )
        all_detections = DetectionArrays.concatenate(detections)
        if not (np.isfinite(all_detections.boxes_xyxy).all() and np.isfinite(all_detections.scores).all()):
            raise InputError("Some detections are NaN or infinite. Check the model's weights and precision.")
        all_ground_truth = GroundTruthArrays.concatenate(ground_truths)
        return cls(
            all_detections,
            _get_image_indices(detections),
            all_ground_truth,
            _get_image_indices(ground_truths),
            len(ground_truths),
        )


def _get_image_indices(records: Sequence[Sized]) -> np.ndarray:
    return np.repeat(np.arange(len(records)), [len(record) for record in records])
