"""Overlapping tiles of a large image, and the assignment of boxes to tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from cascade_hqp.structures.backends import create_like, get_array_module
from cascade_hqp.structures.views import Size, View, Window, compute_edge_margins

if TYPE_CHECKING:
    from torch import Tensor

TILE_OVERLAP = 0.2
# A box smaller than the overlap lies fully inside some tile. The factor is a margin for imprecise boxes.
UNCUT_BOX_FRACTION = 0.7 * TILE_OVERLAP
# The smallest box assigned to a coarser level is then about 5% of its tile size, which exceeds one patch.
LEVEL_RATIO = 4
EDGE_TOLERANCE = 0.01


@dataclass(frozen=True)
class Tile:
    """A `window` of an image of `image_size`. Boxes shorter than `min_box_size` are assigned to finer tiles."""

    window: Window
    image_size: Size
    min_box_size: float = 0.0

    @property
    def has_all_boxes(self) -> bool:
        """Whether this is the only tile of its image, so that `is_assigned` is true for every box."""
        return self.window == (0, 0, *self.image_size) and not self.min_box_size

    def denormalize_boxes[Boxes: (np.ndarray, Tensor)](self, normalized_xyxy: Boxes) -> Boxes:
        """Convert boxes that are normalized to the tile to pixels of the image."""
        return View(self.window, self.image_size).denormalize_boxes(normalized_xyxy)

    def truncates_boxes[Boxes: (np.ndarray, Tensor)](self, boxes_xyxy: Boxes) -> Boxes:
        """Return which of the image's boxes reach an edge of the tile that is not an edge of the image."""
        (margins,) = compute_edge_margins(boxes_xyxy, create_like(boxes_xyxy, [self.window]), self.image_size)
        return margins < EDGE_TOLERANCE

    def is_assigned[Boxes: (np.ndarray, Tensor)](self, boxes_xyxy: Boxes) -> Boxes:
        """Return which of the image's boxes to report from this tile. Every object has such a tile."""
        long_edges = get_array_module(boxes_xyxy).amax(boxes_xyxy[:, 2:] - boxes_xyxy[:, :2], 1)
        return ~self.truncates_boxes(boxes_xyxy) & (long_edges >= self.min_box_size)


def compute_grid_windows(size: Size, window_size: Size, counts: Size) -> list[Window]:
    """Return a grid of `counts` columns and rows of evenly spaced windows that spans an image of `size`."""
    spans = []
    for length, window_length, count in zip(size, window_size, counts, strict=True):
        starts = (round((length - window_length) * index / max(count - 1, 1)) for index in range(count))
        spans.append([(start, start + window_length) for start in starts])
    return [(left, top, right, bottom) for (left, right), (top, bottom) in product(*spans)]


def build_tile_pyramid(size: Size, zoom: float) -> list[Tile]:
    """Return the tiles that magnify an image by `zoom`, then coarser levels, and last the whole image.

    The finest tiles have `1 / zoom ** 2` of the image's area, and are square if the image allows it.
    """
    tiles: list[Tile] = []
    min_box_size = 0.0
    while zoom > 1:
        tile_area = math.prod(size) / zoom**2
        short_edge = min(math.sqrt(tile_area), *size)
        width, height = (max(round(min(length, tile_area / short_edge)), 1) for length in size)
        counts = _count_tiles(size[0], width), _count_tiles(size[1], height)
        tiles += [
            Tile(window, size, min_box_size) for window in compute_grid_windows(size, (width, height), counts)
        ]
        min_box_size = UNCUT_BOX_FRACTION * short_edge
        zoom /= LEVEL_RATIO
    return [*tiles, Tile((0, 0, *size), size, min_box_size)]


def _count_tiles(image_length: int, tile_length: int) -> int:
    """Return how many tiles cover one axis with at least `TILE_OVERLAP`."""
    return math.ceil((image_length - tile_length) / (tile_length * (1 - TILE_OVERLAP)) - 1e-6) + 1
