"""Thumbnails with an SVG overlay of boxes, which stays sharp when enlarged."""

import io
import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.schema import iterate_undecoded_rows
from cascade_hqp.drawing import Color, truncate_class_name
from cascade_hqp.io.images import load_reduced_image
from cascade_hqp.report.page import to_data_uri

GALLERY_SIZE = 24
_MAX_IMAGE_SIZE = 1280
# An overlay fits a 4:3 gallery cell of this width. `_TEXT_HEIGHTS` use the same units.
_OVERLAY_WIDTH = 1000
_TEXT_HEIGHTS = {"small": 38, "large": 17}
_MAX_COVERED_FRACTION = 0.05  # The fraction of any box's area that a label may cover.
_MAX_LABEL_COUNT = 300


class OverlayBox(NamedTuple):
    """One box to show. It is dashed if `ignored`, and a NaN `score` is not written."""

    xyxy: Sequence[float]
    name: str
    score: float
    color: Color
    ignored: bool = False

    @property
    def text(self) -> str:
        return truncate_class_name(self.name) + ("" if math.isnan(self.score) else f" {self.score:.2f}")


@dataclass(frozen=True)
class Thumbnail:
    """One image of a gallery, with coordinates in the units of its overlay.

    Attributes:
        uri: `None` if the image could not be read.
        legend: The caption's phrases, each with its color or `None`.
        labels: For the `small` and the `large` view, the rectangles of the labels that fit.
    """

    uri: str | None
    name: str
    legend: Mapping[str, Color | None]
    size: Sequence[float]
    boxes: list[OverlayBox]
    labels: dict[str, list[OverlayBox]]


def create_thumbnail(
    dataset: Dataset, index: int, boxes: Sequence[OverlayBox], legend: Mapping[str, Color | None]
) -> Thumbnail:
    """Lay `boxes`, in pixels of the original, over a reduced copy of one image of `dataset`."""
    row = next(iterate_undecoded_rows(dataset.select([index])))
    try:
        reduced = load_reduced_image(row["image"])
    except InputError:
        return Thumbnail(None, row["file_name"], legend, (0, 0), [], {})
    reduced.image.thumbnail((_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE))
    jpeg = io.BytesIO()
    reduced.image.save(jpeg, "JPEG", quality=75, comment="")
    scale = _OVERLAY_WIDTH / max(reduced.width, reduced.height * 4 / 3)
    size = reduced.width * scale, reduced.height * scale
    boxes = [box._replace(xyxy=[value * scale for value in box.xyxy]) for box in boxes]
    labels = {view: position_labels(boxes, size, height) for view, height in _TEXT_HEIGHTS.items()}
    return Thumbnail(
        to_data_uri(jpeg.getvalue(), "image/jpeg"), row["file_name"], legend, size, boxes, labels
    )


def position_labels(boxes: Sequence[OverlayBox], size: Sequence[float], height: float) -> list[OverlayBox]:
    """Return the labels that fit above or below their box without hiding an object or another label."""
    occupied_boxes = np.array([box.xyxy for box in boxes]).reshape(-1, 4)
    max_overlap_areas = _MAX_COVERED_FRACTION * (occupied_boxes[:, 2:] - occupied_boxes[:, :2]).prod(axis=1)
    labels = []
    for box in boxes[:_MAX_LABEL_COUNT]:
        width = height * (0.3 + sum(map(_estimate_character_width, box.text)))
        left = max(0.0, min(box.xyxy[0], size[0] - width))
        for top in (max(0.0, box.xyxy[1] - height), min(box.xyxy[3], size[1] - height)):
            label_box = [left, top, left + width, top + height]
            overlap = np.minimum(occupied_boxes[:, 2:], label_box[2:]) - np.maximum(
                occupied_boxes[:, :2], label_box[:2]
            )
            if (overlap.clip(min=0).prod(axis=1) <= max_overlap_areas).all():
                labels.append(box._replace(xyxy=label_box))
                occupied_boxes = np.vstack([occupied_boxes, label_box])
                max_overlap_areas = np.append(max_overlap_areas, 0)
                break
    return labels


def _estimate_character_width(character: str) -> float:
    """Estimate the width in label heights. SVG's `textLength` scales the text to the estimate."""
    if unicodedata.east_asian_width(character) == "W":
        return 0.8
    return 0.55 if character.isupper() else 0.42
