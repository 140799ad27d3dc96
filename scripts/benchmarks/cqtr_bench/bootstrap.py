"""COCO AP by object size, for the sample and for its bootstrap resamples."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cascade_hqp.metrics.bootstrap import ALL_AREAS, compute_weighted_ap
from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.metrics.scores import MAX_DETECTIONS
from cascade_hqp.structures.detections import Detections, GroundTruth

AREAS = {"AP": ALL_AREAS, "AP small": (0, 32**2), "AP large": (96**2, 1e10)}
RESAMPLE_COUNT = 500


def sample_bootstrap_counts(image_count: int) -> Tensor:
    """Return `(1 + RESAMPLE_COUNT, images)`: how often each image is drawn. The first row is the sample itself."""
    draws = torch.randint(
        image_count, (RESAMPLE_COUNT, image_count), generator=torch.Generator().manual_seed(0)
    )
    counts = torch.zeros(RESAMPLE_COUNT, image_count).scatter_add(
        1, draws, torch.ones(RESAMPLE_COUNT, image_count)
    )
    return torch.cat([torch.ones(1, image_count), counts]).double()


def compute_ap_by_area(
    detections: Sequence[Detections], ground_truths: Sequence[GroundTruth], counts: Tensor
) -> dict[str, Tensor]:
    """Return AP in percent for each of `AREAS` and each row of `counts`; NaN where there is no object."""
    results = FlattenedResults.from_images(detections, ground_truths)
    class_count = int(np.concatenate([results.ground_truth.labels, results.detections.labels]).max()) + 1
    weights = counts.T.contiguous().numpy()
    return {
        name: 100
        * torch.from_numpy(compute_weighted_ap(results, class_count, MAX_DETECTIONS, weights, area_range))
        for name, area_range in AREAS.items()
    }
