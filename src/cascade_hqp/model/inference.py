"""Inference from images to detections, shared by `Detector` and `pipeline`."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch

from cascade_hqp.core.batching import group_indices, map_in_threads
from cascade_hqp.core.devices import autocast
from cascade_hqp.io.images import ImageSource, LoadedImage
from cascade_hqp.model.nano.configuration import CascadeHqpNanoConfig
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.processing.inputs import ImageSample, encode_inference_batch
from cascade_hqp.processing.postprocessing import CANDIDATES_PER_RESULT, TOP_K, transfer_top_queries
from cascade_hqp.processing.resizing import load_for_input_size
from cascade_hqp.structures.detections import Detections, Proposals
from cascade_hqp.structures.tiling import Tile

_MAX_GPU_BATCH_SIZE = 128
_MAX_GPU_BATCH_PIXELS = 32 * 512**2
_TYPICAL_WINDOW = (0, 0, 640, 480)


def get_batch_size(model: Any, processor: CascadeHqpImageProcessor) -> int:
    """Return how many images or tiles `detect_objects` runs at once."""
    if model.device.type == "cpu":  # Batching is no faster on a CPU, and its padding adds work.
        return 1
    pixel_count = math.prod(processor.create_view(_TYPICAL_WINDOW).size)
    return min(max(_MAX_GPU_BATCH_PIXELS // pixel_count, 1), _MAX_GPU_BATCH_SIZE)


def load_inference_input(model: Any, processor: CascadeHqpImageProcessor, source: ImageSource) -> LoadedImage:
    """Open an image for `detect_objects`. For the nano model, decoding a large JPEG whole would dominate the time."""
    is_nano = isinstance(model.config, CascadeHqpNanoConfig)
    input_size = dict(processor.size).get("longest_edge") if is_nano else None
    return load_for_input_size(source, input_size, processor.zoom)


@torch.no_grad()
def detect_objects(
    model: Any,
    processor: CascadeHqpImageProcessor,
    images: Sequence[LoadedImage],
    proposals: Sequence[Proposals] | None = None,
    *,
    dtype: torch.dtype,
    top_k: int = TOP_K,
    min_score: float = 0.0,
) -> list[Detections]:
    """Return the detections of each image, which `load_inference_input` opened. Tiles are streamed.

    Args:
        proposals: Boxes to start from instead of running SAM.
        dtype: The precision of matrix products.
        top_k: The most boxes for an image. A tiled one gets more.
        min_score: Candidates below this are dropped before NMS, which leaves the rest unchanged.
    """
    samples = processor.load_samples(images, proposals=proposals)
    tiles = (
        (index, tile) for index, sample in enumerate(samples) for tile in processor.get_tiles(sample.size)
    )

    def crop_tile(item: tuple[int, Tile]) -> ImageSample:
        index, tile = item
        return samples[index].crop_to_view(processor.create_view(tile.window))

    candidates_by_image: list[list[Detections]] = [[] for _ in samples]
    for batch in batched(tiles, get_batch_size(model, processor)):
        crops = map_in_threads(crop_tile, batch)
        batch_tiles = [tile for _, tile in batch]
        with autocast(model.device, dtype):
            batch_candidates = _predict_candidates(model, processor, crops, batch_tiles, top_k, min_score)
        for (index, _), candidates in zip(batch, batch_candidates, strict=True):
            candidates_by_image[index].append(candidates[candidates.scores >= min_score])
    return [
        processor.refine_detections(image, processor.merge_candidates(tile_candidates, top_k))
        for image, tile_candidates in zip(images, candidates_by_image, strict=True)
    ]


def _predict_candidates(
    model: Any,
    processor: CascadeHqpImageProcessor,
    crops: Sequence[ImageSample],
    tiles: Sequence[Tile],
    top_k: int,
    min_score: float,
) -> list[Detections]:
    """Return the candidates of each tile, on the host."""
    # Padding would reach the nano model's convolutions, and make an image's result depend on its batch.
    is_nano = isinstance(model.config, CascadeHqpNanoConfig)
    groups = group_indices(crop.loaded_image.image.size if is_nano else None for crop in crops)
    group_outputs = []
    for indices in groups:
        group_crops = [crops[index] for index in indices]
        inputs = encode_inference_batch(group_crops, processor.image_mean, processor.image_std, model.device)
        group_outputs.append(model(**inputs))
    # Another tile may be assigned any number of a tile's best queries.
    max_count = CANDIDATES_PER_RESULT * top_k if all(tile.has_all_boxes for tile in tiles) else None
    candidates: dict[int, Detections] = {}
    for indices, outputs in zip(groups, group_outputs, strict=True):
        host_outputs = transfer_top_queries(outputs, min_score, max_count)
        group_candidates = processor.select_candidates(
            host_outputs, [tiles[index] for index in indices], top_k
        )
        candidates.update(zip(indices, group_candidates, strict=True))
    return [candidates[index] for index in range(len(crops))]
