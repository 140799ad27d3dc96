"""Box coordinate formats: conversion, and inference from the values."""

from collections.abc import Sequence

import numpy as np

from cascade_hqp.core.errors import InputError
from cascade_hqp.structures.boxes import cxcywh_to_xyxy, xywh_to_xyxy, xyxy_to_cxcywh

_ORDERS = ("xywh", "xyxy", "cxcywh", "yxyx")
BOX_FORMATS = (*_ORDERS, *(f"{order}-normalized" for order in _ORDERS))
# Normalized coordinates may slightly exceed 1. Pixel coordinates are never all below this value.
MAX_NORMALIZED_COORDINATE = 1.5


def to_pixel_xyxy(boxes: np.ndarray, sizes: np.ndarray, box_format: str) -> np.ndarray:
    """Convert `(N, 4)` boxes, given the `(N, 2)` width and height of each one's image."""
    order, _, normalized = box_format.partition("-")
    if order == "yxyx":
        boxes = boxes[:, [1, 0, 3, 2]]
    elif order != "xyxy":
        boxes = (xywh_to_xyxy if order == "xywh" else cxcywh_to_xyxy)(boxes)
    return boxes * np.tile(sizes, 2) if normalized else boxes


def enclose_rotated_boxes(xyxy: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Return the axis-aligned bounds of `(N, 4)` pixel boxes that are rotated about their centers."""
    cos = np.abs(np.cos(np.radians(degrees)))[:, None]
    sin = np.abs(np.sin(np.radians(degrees)))[:, None]
    centers, sizes = np.split(xyxy_to_cxcywh(xyxy), 2, axis=1)
    bounds = cxcywh_to_xyxy(np.hstack([centers, sizes * cos + sizes[:, ::-1] * sin]))
    return np.where(degrees[:, None] == 0, xyxy, bounds)


def infer_box_format(
    boxes: np.ndarray,
    sizes: np.ndarray,
    areas: np.ndarray,
    *,
    default_format: str | None,
    possible_formats: Sequence[str],
    source: object,
) -> str:
    """Return the only box format in which `boxes` fit their images.

    `default_format` is kept unless another fits 25% more of at least 10 boxes. `areas` is NaN where unknown.

    Raises:
        InputError: If several conventions fit, or none does.
    """
    if not len(boxes):
        return default_format or "xywh"
    is_normalized = np.abs(boxes).max() <= MAX_NORMALIZED_COORDINATE and boxes.any() and sizes.max() > 2
    candidates: Sequence[str] = BOX_FORMATS[len(_ORDERS) :] if is_normalized else _ORDERS[:3]
    candidates = [name for name in candidates if name in possible_formats] or possible_formats
    corners = {name: to_pixel_xyxy(boxes, sizes, name) for name in candidates}
    misfit_fractions = {name: _compute_misfit_fraction(xyxy, sizes) for name, xyxy in corners.items()}
    min_fraction = min(misfit_fractions.values())
    if default_format in misfit_fractions and (
        len(boxes) < 10 or misfit_fractions[default_format] <= min_fraction + 0.25
    ):
        return default_format
    fitting = [
        name for name, fraction in misfit_fractions.items() if fraction <= min(min_fraction + 0.02, 0.1)
    ]
    # Pixel `cxcywh` is rare, so it is selected only if no other format fits.
    fitting = [name for name in fitting if name != "cxcywh"] or fitting
    if len(fitting) > 1:
        fitting = [name for name in fitting if _matches_areas(corners[name], areas)] or fitting
    if len(fitting) == 1 and default_format is None:
        return fitting[0]
    finding = f"look like {' or '.join(fitting)}" if fitting else "fit their images in no usual convention"
    raise InputError(
        f"{source}: the boxes, such as {boxes[0].round(4).tolist()}, {finding}"
        f"{f', though this format uses {default_format}' if default_format else ''}. State their convention, one of "
        f"{', '.join(BOX_FORMATS)}: run `cascade-hqp convert DATA --box-format NAME --out DIR` and use DIR, "
        "or pass `box_format=` to `load_detection_dataset`."
    )


def _compute_misfit_fraction(xyxy: np.ndarray, sizes: np.ndarray) -> float:
    low, high = xyxy[:, :2], xyxy[:, 2:]
    tolerance = 1 + 0.01 * sizes
    return float(((high <= low) | (low < -tolerance) | (high > sizes + tolerance)).any(axis=1).mean())


def _matches_areas(xyxy: np.ndarray, areas: np.ndarray) -> bool:
    return bool(np.isclose((xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1), areas, rtol=0.02).mean() > 0.9)
