"""Splitting an image into tiles, and merging the detections of those tiles."""

import math
from collections.abc import Sequence

from cascade_hqp.processing.postprocessing import CANDIDATES_PER_RESULT, filter_by_score, suppress_duplicates
from cascade_hqp.structures.detections import Detections
from cascade_hqp.structures.tiling import Tile, build_tile_pyramid
from cascade_hqp.structures.views import Size

MAX_MAGNIFICATION = 4
RESULTS_PER_TILE = 40


def split_into_tiles(image_size: Size, input_size: Size, max_zoom: float) -> list[Tile]:
    """Return the tiles of an image that, untiled, is resized to `input_size`. The last tile is the whole image.

    `max_zoom` is lowered for a small image, so that no tile is upsampled by more than `MAX_MAGNIFICATION`.
    """
    native_zoom = math.sqrt(math.prod(image_size) / math.prod(input_size))
    return build_tile_pyramid(image_size, min(max_zoom, max(MAX_MAGNIFICATION * native_zoom, 1)))


def merge_tile_detections(
    tile_detections: Sequence[Detections],
    max_candidates: int,
    nms_threshold: float,
    nesting_penalty: float = 0.0,
    overlapping_classes: Sequence[Sequence[int]] | None = None,
) -> Detections:
    """Return one image's detections, sorted by score, from those of its tiles in the image's pixels.

    NMS takes quadratic time, so only the best `max_candidates` boxes reach `suppress_duplicates`, which takes the
    remaining arguments.
    """
    candidates = Detections.concatenate(tile_detections).sort_by_score()[:max_candidates]
    return suppress_duplicates(candidates, nms_threshold, nesting_penalty, overlapping_classes)


def merge_candidates(
    candidates: Sequence[Detections],
    top_k: int,
    threshold: float = 0.0,
    *,
    nms_threshold: float,
    nesting_penalty: float,
    overlapping_classes: Sequence[Sequence[int]] | None,
) -> Detections:
    """Return an image's best `top_k` detections, or more if it is tiled, from each tile's `candidates`."""
    candidates = [detections[detections.scores > threshold] for detections in candidates]
    if len(candidates) > 1:  # NMS takes quadratic time, so it runs on each tile first.
        candidates = [suppress_duplicates(detections, nms_threshold, 0) for detections in candidates]
    max_results = max(top_k, RESULTS_PER_TILE * len(candidates))
    max_candidates = max(CANDIDATES_PER_RESULT * top_k, max_results)
    merged = merge_tile_detections(
        candidates, max_candidates, nms_threshold, nesting_penalty, overlapping_classes
    )
    return filter_by_score(merged, threshold, overlapping_classes)[:max_results]
