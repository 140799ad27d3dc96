"""Any detector, run on overlapping tiles of a large image."""

import math
from collections.abc import Sequence

from cascade_hqp.core.defaults import DEFAULT_BATCH_SIZE
from cascade_hqp.core.errors import InputError
from cascade_hqp.detector.base import Detector, reject_proposals
from cascade_hqp.detector.wrapper import DetectorWrapper
from cascade_hqp.io.images import WORKING_SIZE, LoadedImage
from cascade_hqp.processing.tiling import merge_tile_detections
from cascade_hqp.structures.backends import create_like
from cascade_hqp.structures.cropping import crop_window
from cascade_hqp.structures.detections import Detections, Proposals
from cascade_hqp.structures.tiling import Tile, build_tile_pyramid

DEFAULT_TILE_SIZE = 640
MIN_TILE_SIZE = 32
MAX_TILES = 2000
_RESULTS_PER_TILE = 100
_SAME_OBJECT_IOU = 0.5


class TiledDetector(DetectorWrapper):
    """Finds small objects in tiles, and larger ones in coarser tiles and in the whole image.

    A box is reported only by a tile that contains it, so an object on a tile boundary yields one complete box.

    Args:
        tile_size: The edge length of the finest tiles, in pixels of the image. By default `DEFAULT_TILE_SIZE`.
    """

    def __init__(self, detector: Detector, tile_size: int | None = None) -> None:
        super().__init__(detector)
        self.tile_size = DEFAULT_TILE_SIZE if tile_size is None else tile_size
        if self.tile_size < MIN_TILE_SIZE:
            raise InputError(f"The tile size must be at least {MIN_TILE_SIZE} pixels, got {tile_size}.")

    def detect(
        self, images: Sequence[LoadedImage], proposals: Sequence[Proposals] | None
    ) -> list[Detections]:
        reject_proposals(proposals)
        return [detections.to_tensors() for detections in self.detect_with_min_score(images, 0.0)]

    def detect_with_min_score(self, images: Sequence[LoadedImage], min_score: float) -> list[Detections]:
        return [self._detect_in_tiles(image, min_score) for image in images]

    def _detect_in_tiles(self, image: LoadedImage, min_score: float) -> Detections:
        size = image.width, image.height
        tiles = build_tile_pyramid(size, math.sqrt(math.prod(size)) / self.tile_size)
        if len(tiles) == 1:
            return self.detector.detect_with_min_score([image], min_score)[0]
        if len(tiles) > MAX_TILES:
            raise InputError(
                f"A tile size of {self.tile_size} cuts an image of {size[0]} x {size[1]} into {len(tiles):,} "
                f"tiles, and the limit is {MAX_TILES:,}. Choose larger tiles."
            )
        tile_detections = []
        for start in range(0, len(tiles), DEFAULT_BATCH_SIZE):
            batch = tiles[start : start + DEFAULT_BATCH_SIZE]
            crops = [_crop_tile(image, tile) for tile in batch]
            batch_detections = self.detector.detect_with_min_score(crops, min_score)
            for tile, detections in zip(batch, batch_detections, strict=True):
                offset = create_like(detections.boxes_xyxy, tile.window[:2] * 2)
                detections = detections.with_boxes(detections.boxes_xyxy + offset)
                tile_detections.append(detections[tile.is_assigned(detections.boxes_xyxy)])
        return merge_tile_detections(tile_detections, _RESULTS_PER_TILE * len(tiles), _SAME_OBJECT_IOU)


def _crop_tile(image: LoadedImage, tile: Tile) -> LoadedImage:
    """Return `tile` as an image, downscaled to about `WORKING_SIZE` if it is much larger."""
    crop = crop_window(image.image, tile.window, tile.image_size)
    left, top, right, bottom = tile.window
    return LoadedImage(crop.reduce(max(max(crop.size) // WORKING_SIZE, 1)), right - left, bottom - top)
