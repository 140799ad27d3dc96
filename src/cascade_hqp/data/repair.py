"""Repair of declared boxes: EXIF orientation, corner order and clipping."""

from collections.abc import Iterator, Sequence

import numpy as np

from cascade_hqp.data import problems
from cascade_hqp.data.annotations import ImageAnnotation
from cascade_hqp.io.images import ImageHeader

EDGE_TOLERANCE = 1.0  # In pixels. Rounding and one-based corners overshoot by this much, unreported.


def get_annotated_size(sample: ImageAnnotation, header: ImageHeader) -> tuple[int, int]:
    """Return the `(width, height)` in the orientation that the boxes were drawn in."""
    return (
        (header.height, header.width)
        if _declares_unrotated_size(sample, header)
        else (header.width, header.height)
    )


def count_upright_evidence(
    samples: Sequence[ImageAnnotation], headers: Sequence[ImageHeader], xyxy: np.ndarray
) -> int:
    """Return how many rotated images have boxes that fit only upright, minus those that fit only as stored."""
    return sum(
        _fits_image(boxes, (header.width, header.height)) - _fits_image(boxes, (header.height, header.width))
        for sample, header, boxes in _iterate_images(samples, headers, xyxy)
        if _declares_unrotated_size(sample, header)
    )


def reconcile_sizes(
    samples: Sequence[ImageAnnotation],
    headers: Sequence[ImageHeader],
    xyxy: np.ndarray,
    *,
    prefer_upright: bool,
) -> list[list[str]]:
    """Rotate, in place, the boxes drawn without EXIF rotation. Return each image's size problems.

    Some tools declare the stored size and yet draw on the upright image. `prefer_upright` decides for
    an image whose boxes fit both orientations.
    """
    size_problems: list[list[str]] = []
    for sample, header, boxes in _iterate_images(samples, headers, xyxy):
        if sample.declared_size in (None, (header.width, header.height)):
            size_problems.append([])
            continue
        is_upright = prefer_upright and _fits_image(boxes, (header.width, header.height))
        if (
            not is_upright
            and _declares_unrotated_size(sample, header)
            and _fits_image(boxes, (header.height, header.width))
        ):
            y, x = boxes.reshape(-1, 2).T
            x = header.width - x if header.orientation in (6, 7) else x
            y = header.height - y if header.orientation in (7, 8) else y
            boxes[:] = np.sort(np.stack([x, y], axis=1).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
            size_problems.append([problems.IGNORED_EXIF_ROTATION])
        else:
            size_problems.append([problems.WRONG_SIZE])
    return size_problems


def repair_boxes(xyxy: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Return ordered and clipped boxes, which of them to keep, and which have each problem (one at most)."""
    ordered = np.hstack([np.minimum(xyxy[:, :2], xyxy[:, 2:]), np.maximum(xyxy[:, :2], xyxy[:, 2:])])
    clipped = ordered.clip(0, np.tile(sizes, 2))
    has_area = (ordered[:, 2:] - ordered[:, :2] > 1e-4).all(axis=1)
    keep = (clipped[:, 2:] - clipped[:, :2] > 1e-4).all(axis=1)
    swapped = (ordered != xyxy).any(axis=1)
    problem_masks = {
        problems.NO_AREA: ~has_area,
        problems.OUTSIDE_IMAGE: has_area & ~keep,
        problems.SWAPPED_CORNERS: keep & swapped,
        problems.CLIPPED_TO_IMAGE: keep & ~swapped & (np.abs(clipped - ordered) > EDGE_TOLERANCE).any(axis=1),
    }
    return clipped, keep, problem_masks


def _iterate_images(
    samples: Sequence[ImageAnnotation], headers: Sequence[ImageHeader], xyxy: np.ndarray
) -> Iterator[tuple[ImageAnnotation, ImageHeader, np.ndarray]]:
    """Yield each image with a view of its rows of `xyxy`."""
    end = 0
    for sample, header in zip(samples, headers, strict=True):
        start, end = end, end + len(sample.boxes)
        yield sample, header, xyxy[start:end]


def _fits_image(xyxy: np.ndarray, size: tuple[int, int]) -> bool:
    return bool((xyxy.reshape(-1, 2) - EDGE_TOLERANCE <= size).all())


def _declares_unrotated_size(sample: ImageAnnotation, header: ImageHeader) -> bool:
    """Whether `declared_size` is the size before EXIF rotation, and differs from the upright size."""
    stored = (header.height, header.width)
    return header.orientation >= 5 and header.width != header.height and sample.declared_size == stored
