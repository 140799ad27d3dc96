"""A view of an image: a window of it, resized and optionally flipped."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from cascade_hqp.structures.backends import create_like, get_array_module
from cascade_hqp.structures.box_arrays import compute_box_area
from cascade_hqp.structures.boxes import compute_intersection_area, scale_boxes
from cascade_hqp.structures.cropping import crop_window

if TYPE_CHECKING:
    from torch import Tensor

Size = tuple[int, int]  # width, height
Window = tuple[int, int, int, int]  # pixel xyxy


@dataclass(frozen=True)
class View:
    """The `window` of an image, resized to `size` for the detector."""

    window: Window
    size: Size
    horizontal_flip: bool = False

    @property
    def window_size(self) -> Size:
        """The window's width and height in the image."""
        left, top, right, bottom = self.window
        return right - left, bottom - top

    @property
    def magnification(self) -> float:
        """Input pixels per image pixel along one axis. Below 1, the view is downsampled."""
        return math.sqrt(math.prod(self.size) / math.prod(self.window_size))

    def crop_image(self, image: Image.Image) -> Image.Image:
        """Return the window of `image`, flipped if required but not resized."""
        crop = crop_window(image, self.window, image.size)
        return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.horizontal_flip else crop

    def denormalize_boxes[Boxes: (np.ndarray, Tensor)](self, normalized_xyxy: Boxes) -> Boxes:
        """Convert boxes that are normalized to the view to pixels of the image."""
        return scale_boxes(self._apply_flip(normalized_xyxy), *self.window_size) + self._get_origin(
            normalized_xyxy
        )

    def normalize_boxes[Boxes: (np.ndarray, Tensor)](self, boxes_xyxy: Boxes) -> Boxes:
        """Invert `denormalize_boxes`."""
        width, height = self.window_size
        return self._apply_flip(scale_boxes(boxes_xyxy - self._get_origin(boxes_xyxy), 1 / width, 1 / height))

    def compute_visible_fraction(self, boxes_xyxy: Tensor) -> Tensor:
        """Return the fraction of each box's area that lies inside the window."""
        intersection = compute_intersection_area(boxes_xyxy, boxes_xyxy.new_tensor(self.window))
        return intersection / compute_box_area(boxes_xyxy).clamp(min=1e-12)

    def _get_origin[Boxes: (np.ndarray, Tensor)](self, like: Boxes) -> Boxes:
        return create_like(like, self.window[:2] * 2)

    def _apply_flip[Boxes: (np.ndarray, Tensor)](self, normalized_xyxy: Boxes) -> Boxes:
        if not self.horizontal_flip:
            return normalized_xyxy
        flipped = get_array_module(normalized_xyxy).empty_like(normalized_xyxy)
        flipped[..., [1, 3]] = normalized_xyxy[..., [1, 3]]
        flipped[..., [0, 2]] = 1 - normalized_xyxy[..., [2, 0]]
        return flipped


def compute_edge_margins[Boxes: (np.ndarray, Tensor)](
    boxes_xyxy: Boxes, windows_xyxy: Boxes, image_size: Size
) -> Boxes:
    """Return `(windows, boxes)` distances from a box to the nearest window edge, as fractions of the window.

    A distance is negative if the box extends past the edge. Edges on the image's border are ignored.
    """
    array_module = get_array_module(boxes_xyxy)
    windows = windows_xyxy[:, None]
    window_sizes = array_module.tile(windows[..., 2:] - windows[..., :2], (2,))
    margins = (boxes_xyxy - windows) * create_like(boxes_xyxy, [1, 1, -1, -1]) / window_sizes
    is_image_border = windows == create_like(boxes_xyxy, [0, 0, *image_size])
    return array_module.amin(array_module.where(is_image_border, math.inf, margins), -1)
