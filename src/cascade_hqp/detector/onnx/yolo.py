"""The preprocessing and postprocessing that the yolo layout leaves to its caller."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from cascade_hqp.detector.onnx.metadata import ExportMetadata
from cascade_hqp.detector.onnx.session import CPU_PROVIDER
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.processing.postprocessing import CANDIDATES_PER_RESULT
from cascade_hqp.processing.resizing import compute_resized_shape, render_view
from cascade_hqp.processing.tiling import merge_candidates, split_into_tiles
from cascade_hqp.structures.boxes import cxcywh_to_xyxy, scale_boxes
from cascade_hqp.structures.detections import Detections
from cascade_hqp.structures.tiling import Tile
from cascade_hqp.structures.views import View, Window

# These bound memory when images are tiled.
_CPU_BATCH_SIZE = 4
_GPU_BATCH_SIZE = 16


class _InputRow(NamedTuple):
    """One row of a batch: a `tile` of the image at `image_index`, resized as `view` specifies."""

    image_index: int
    tile: Tile
    view: View


class YoloLayoutRunner:
    """Resizes each image or tile as the checkpoint's processor does, and pads it at the right and the bottom."""

    def __init__(self, session: Any, metadata: ExportMetadata, top_k: int) -> None:
        self._session = session
        self._metadata = metadata
        self._top_k = top_k
        (input_node,) = session.get_inputs()
        self._input_name = input_node.name
        batch_axis, _, _, self._input_size = input_node.shape
        self._fixed_batch_size = batch_axis if isinstance(batch_axis, int) else None
        default_batch_size = (
            _CPU_BATCH_SIZE if session.get_providers()[0] == CPU_PROVIDER else _GPU_BATCH_SIZE
        )
        self._batch_size = self._fixed_batch_size or default_batch_size

    def detect_objects(self, images: Sequence[LoadedImage], min_score: float) -> list[Detections]:
        """Return each image's detections as arrays. Candidates below `min_score` are dropped before NMS."""
        candidates_by_image: list[list[Detections]] = [[] for _ in images]
        for rows in batched(self._iterate_rows(images), self._batch_size):
            (outputs,) = self._session.run(None, {self._input_name: self._render_batch(images, rows)})
            for row, output in zip(rows, outputs, strict=False):
                candidates_by_image[row.image_index].append(self._select_candidates(output, row, min_score))
        return [
            merge_candidates(
                candidates,
                self._top_k,
                nms_threshold=self._metadata.nms_threshold,
                nesting_penalty=self._metadata.nesting_penalty,
                overlapping_classes=self._metadata.overlapping_classes,
            )
            for candidates in candidates_by_image
        ]

    def _iterate_rows(self, images: Sequence[LoadedImage]) -> Iterator[_InputRow]:
        for image_index, image in enumerate(images):
            size = image.width, image.height
            untiled_view = self._create_view((0, 0, *size))
            for tile in split_into_tiles(size, untiled_view.size, self._metadata.zoom):
                yield _InputRow(image_index, tile, self._create_view(tile.window))

    def _create_view(self, window: Window) -> View:
        left, top, right, bottom = window
        size = {"shortest_edge": self._input_size, "longest_edge": self._input_size}
        height, width = compute_resized_shape(
            right - left, bottom - top, size, size_multiple=self._metadata.size_divisor
        )
        return View(window, (min(width, self._input_size), min(height, self._input_size)))

    def _render_batch(self, images: Sequence[LoadedImage], rows: Sequence[_InputRow]) -> np.ndarray:
        batch_size = self._fixed_batch_size or len(rows)
        batch = np.zeros((batch_size, 3, self._input_size, self._input_size), np.float32)
        for index, row in enumerate(rows):
            pixels = np.asarray(render_view(images[row.image_index], row.view))
            width, height = row.view.size
            # One pass transposes, converts, scales and pads.
            np.divide(pixels.transpose(2, 0, 1), np.float32(255), out=batch[index, :, :height, :width])
        return batch

    def _select_candidates(self, output: np.ndarray, row: _InputRow, min_score: float) -> Detections:
        """Return the best anchor-class pairs of a `(4 + classes, anchors)` output, in pixels of the image."""
        anchors = output[:, output[4:].max(0) >= min_score].T
        width, height = row.view.size
        normalized_cxcywh = scale_boxes(anchors[:, :4], 1 / width, 1 / height)
        boxes_xyxy = row.tile.denormalize_boxes(cxcywh_to_xyxy(normalized_cxcywh).clip(0, 1))
        is_in_padding = (normalized_cxcywh[:, :2] > 1).any(1)
        is_valid = ~is_in_padding & row.tile.is_assigned(boxes_xyxy)

        scores = anchors[is_valid, 4:].ravel()
        pair_indices = np.flatnonzero(scores >= min_score)
        max_count = CANDIDATES_PER_RESULT * self._top_k
        if len(pair_indices) > max_count:
            pair_indices = pair_indices[np.argpartition(-scores[pair_indices], max_count)[:max_count]]
        anchor_indices, labels = np.divmod(pair_indices, len(output) - 4)
        candidate_boxes = boxes_xyxy[is_valid][anchor_indices].astype(np.float32)
        columns: tuple[Any, ...] = candidate_boxes, scores[pair_indices], labels
        return Detections(*columns)
