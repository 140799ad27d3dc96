# mypy: ignore-errors
"""The image processor's steps before and after the network, in ONNX Script.

PyTorch's exporter can't trace their loops, so each step restates the function that its docstring names, and
the tests compare the two. Sizes are float32, because WebGPU has no float64, and are multiplied
before they are divided, so that ties stay exact. Detections are float32 rows of
four corners, a score and a label.
"""

import numpy as np
from onnxscript import BOOL, FLOAT, INT64, UINT8, script
from onnxscript import opset20 as op

from cascade_hqp.processing import postprocessing, resizing
from cascade_hqp.processing.tiling import MAX_MAGNIFICATION
from cascade_hqp.structures import tiling

TILE_STRIDE_PERCENT = float(round(100 * (1 - tiling.TILE_OVERLAP)))
NO_TILES, NO_DETECTIONS = np.zeros((0, 5), np.float32), np.zeros((0, 6), np.float32)
ROWS_PER_BLOCK = 128  # Keeps the pairwise intersections of a block within a CPU's cache.
# ONNX Script reads only plain names, not attributes of modules.
UNCUT_BOX_FRACTION = tiling.UNCUT_BOX_FRACTION
EDGE_TOLERANCE = tiling.EDGE_TOLERANCE
LEVEL_RATIO = tiling.LEVEL_RATIO
MIN_INPUT_SIZE = resizing.MIN_INPUT_SIZE
CONFLICTING_CLASS_MAX_SCORE = postprocessing.CONFLICTING_CLASS_MAX_SCORE
SAME_OBJECT_IOU = postprocessing.SAME_OBJECT_IOU


@script()
def compute_fill_size(window_size: FLOAT[2], size: FLOAT[2], max_elongation: FLOAT) -> FLOAT[2]:
    """`compute_resized_shape` for a `height` and `width`, as `(width, height)` and not yet rounded."""
    elongation = op.Sqrt(op.Clip(window_size[:1] / window_size[1:], 1 / max_elongation, max_elongation))
    return op.Concat(size[:1] * elongation, size[1:] / elongation, axis=0)


@script()
def compute_fit_size(window_size: FLOAT[2], shortest_edge: FLOAT, longest_edge: FLOAT) -> FLOAT[2]:
    """`compute_resized_shape` for a `shortest_edge`, likewise."""
    by_shortest = window_size * shortest_edge / op.ReduceMin(window_size)
    by_longest = window_size * longest_edge / op.ReduceMax(window_size)
    return op.Max(op.Min(by_shortest, by_longest), MIN_INPUT_SIZE)


@script()
def build_tile_pyramid(size: FLOAT[2], view_size: FLOAT[2], max_zoom: FLOAT) -> FLOAT[None, 5]:
    """`CascadeHqpImageProcessor.get_tiles`. A row holds a tile's window and its `min_box_size`."""
    native_zoom = op.Sqrt(size[0] * size[1] / (view_size[0] * view_size[1]))
    zoom = op.Min(max_zoom, op.Max(MAX_MAGNIFICATION * native_zoom, 1))
    tiles = op.Identity(NO_TILES)
    min_box_size = 0 * size[:1]
    is_zoomed = zoom > 1
    while is_zoomed:
        area = size[0] * size[1] / (zoom * zoom)
        short_side = op.Min(op.Sqrt(area), op.ReduceMin(size))
        window_size = op.Max(op.Round(op.Min(size, area / short_side)), 1)
        counts = 1 + op.Ceil(100 * (size - window_size) / (window_size * TILE_STRIDE_PERCENT))
        index = op.Unsqueeze(op.Range(0, counts[0] * counts[1], 1), [1])
        column = op.Floor(index / counts[1])
        grid_indices = op.Concat(column, index - column * counts[1], axis=1)
        starts = op.Round((size - window_size) * grid_indices / op.Max(counts - 1, 1))
        level = op.Concat(starts, starts + window_size, op.Expand(min_box_size, op.Shape(index)), axis=1)
        tiles = op.Concat(tiles, level, axis=0)
        min_box_size = UNCUT_BOX_FRACTION * short_side
        zoom = zoom / LEVEL_RATIO
        is_zoomed = zoom > 1
    return op.Concat(tiles, op.Unsqueeze(op.Concat(0 * size, size, min_box_size, axis=0), [0]), axis=0)


@script()
def resize_image(image: UINT8[None, None, 3], size: FLOAT[2]) -> UINT8[1, None, None, 3]:
    """Pillow's bilinear resize to `(width, height)`, as a batch of one."""
    shape = op.Concat([1], op.Cast(op.Gather(size, [1, 0]), to=INT64.dtype), [3], axis=0)
    shape = op.Reshape(shape, [4])  # In a loop, ONNX Runtime 1.23 would take an unknown length for 0.
    return op.Resize(
        op.Unsqueeze(image, [0]), None, None, shape, mode="linear", antialias=1, exclude_outside=1
    )


@script()
def sort_by_score(detections: FLOAT[None, 6], count: INT64[1]) -> FLOAT[None, 6]:
    _, order = op.TopK(detections[:, 4], op.Min(count, op.Shape(detections, end=1)))
    return op.Gather(detections, order)


@script()
def select_top_candidates(
    logits: FLOAT[None, None], boxes: FLOAT[None, 4], tile: FLOAT[5], size: FLOAT[2], count: INT64[1]
) -> FLOAT[None, 6]:
    """`postprocessing.select_top_candidates`. A box that is not assigned to `tile` gets a score of 0."""
    window, min_box_size = op.Split(tile, [4, 1])
    window_size = op.Tile(window[2:] - window[:2], [2])
    centers, sides = op.Split(boxes, axis=1, num_outputs=2)
    normalized_boxes = op.Clip(op.Concat(centers - sides / 2, centers + sides / 2, axis=1), 0.0, 1.0)
    corners = normalized_boxes * window_size + op.Tile(window[:2], [2])

    is_inner = tile[:4] != op.Concat(0 * size, size, axis=0)
    is_near = (corners - window) * [1.0, 1.0, -1.0, -1.0] < EDGE_TOLERANCE * window_size
    is_large = op.ReduceMax(corners[:, 2:] - corners[:, :2], [1]) >= min_box_size
    is_cut = op.ReduceMax(op.CastLike(is_near & is_inner, boxes), [1])
    scores = op.Reshape(op.Sigmoid(logits) * op.CastLike(is_large, boxes) * (1 - is_cut), [-1])

    top_scores, pair_indices = op.TopK(scores, op.Min(count, op.Shape(scores)))
    classes = op.Shape(logits, start=1)
    labels = op.CastLike(pair_indices % classes, boxes)
    return op.Concat(
        op.Gather(corners, pair_indices / classes),
        op.Unsqueeze(top_scores, [1]),
        op.Unsqueeze(labels, [1]),
        axis=1,
    )


@script()
def apply_classwise_nms(
    detections: FLOAT[None, 6], classes: FLOAT[None, 1], iou_threshold: FLOAT
) -> FLOAT[None, 6]:
    """`boxes.apply_classwise_nms`, which here also drops the scores of 0. `classes` lists the labels."""
    class_scores = op.Where(classes == detections[:, 5], detections[:, 4], 0.0)
    selected = op.NonMaxSuppression(
        op.Unsqueeze(detections[:, :4], [0]),
        op.Unsqueeze(class_scores, [0]),
        op.Shape(detections, end=1),
        iou_threshold,
        0.0,
    )
    kept_indices, _ = op.TopK(selected[:, 2], op.Shape(selected, end=1), largest=0)
    return op.Gather(detections, kept_indices)


@script()
def penalize_scores(
    detections: FLOAT[None, 6], start: INT64[1], nesting_penalty: FLOAT, class_conflicts: BOOL[None, None]
) -> FLOAT[None, 6]:
    """`postprocessing.compare_with_higher_scores` and `penalize_scores`. Returns the rows from `start` on."""
    rows = op.Slice(detections, start, op.Shape(detections, end=1))
    left, top, right, bottom, score, label = op.Split(rows, axis=1, num_outputs=6)
    lefts, tops, rights, bottoms, _scores, labels = op.Split(op.Transpose(detections), num_outputs=6)
    area = (right - left) * (bottom - top)
    areas = (rights - lefts) * (bottoms - tops)
    width = op.Relu(op.Min(right, rights) - op.Max(left, lefts))
    height = op.Relu(op.Min(bottom, bottoms) - op.Max(top, tops))
    intersection = op.Trilu(width * height, start[0] - 1, upper=0)

    containment = op.ReduceMax(
        intersection / op.Max(op.Min(area, areas), 1e-12) * op.CastLike(label == labels, area), [1]
    )
    is_same_object = intersection > SAME_OBJECT_IOU * (area + areas - intersection)
    row_conflicts = op.Gather(class_conflicts, op.Cast(label[:, 0], to=INT64.dtype))
    is_conflict = op.Gather(row_conflicts, op.Cast(labels[0], to=INT64.dtype), axis=1)
    has_conflict = op.ReduceMax(op.CastLike(is_same_object & is_conflict, area), [1]) > 0
    reduced = score * (1 - nesting_penalty * containment * containment)
    squashed = CONFLICTING_CLASS_MAX_SCORE * (
        0.98 * op.Tanh(reduced / CONFLICTING_CLASS_MAX_SCORE) + 0.01 * reduced
    )
    return op.Concat(left, top, right, bottom, op.Where(has_conflict, squashed, reduced), label, axis=1)


@script()
def penalize_scores_in_blocks(
    detections: FLOAT[None, 6], nesting_penalty: FLOAT, class_conflicts: BOOL[None, None]
) -> FLOAT[None, 6]:
    """`penalize_scores` for the thousands of boxes that tiles give."""
    penalized = op.Identity(NO_DETECTIONS)
    for _block in range((op.Shape(detections)[0] + ROWS_PER_BLOCK - 1) / ROWS_PER_BLOCK):
        start = op.Shape(penalized, end=1)
        preceding_rows = op.Slice(detections, [0], start + ROWS_PER_BLOCK)
        penalized = op.Concat(
            penalized, penalize_scores(preceding_rows, start, nesting_penalty, class_conflicts), axis=0
        )
    return penalized
