# mypy: ignore-errors
# ruff: noqa: F821
"""The default layout's graph: the image processor's steps around the network."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import FLOAT, INT64, UINT8, OnnxFunction, optimizer, script
from onnxscript import opset20 as op

from cascade_hqp.detector.onnx import MIN_SCORE_NAME, TOP_K_NAME
from cascade_hqp.export.operators import (
    NO_DETECTIONS,
    apply_classwise_nms,
    build_tile_pyramid,
    compute_fill_size,
    compute_fit_size,
    penalize_scores,
    penalize_scores_in_blocks,
    resize_image,
    select_top_candidates,
    sort_by_score,
)
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.processing.postprocessing import CANDIDATES_PER_RESULT, TOP_K, build_class_conflict_matrix
from cascade_hqp.processing.resizing import MAX_ASPECT_RATIO
from cascade_hqp.processing.tiling import RESULTS_PER_TILE

OPSET = op.version
IR_VERSION = 10  # The default is the newest, which older runtimes refuse.


@script()
def run_network(pixels: UINT8[1, None, None, 3]) -> tuple[FLOAT[None, None], FLOAT[None, 4]]:
    """A placeholder for the network, which returns one view's logits and `cxcywh` boxes."""
    return op.Identity(pixels), op.Identity(pixels)


def build_detector_graph(
    network: ir.Model, processor: CascadeHqpImageProcessor, class_count: int, min_score: float
) -> ir.Model:
    """Return a model that does what `detect_objects` does for one image. It consumes `network`.

    Args:
        min_score: Detections that score less are dropped.
    """
    detect_objects = _create_detection_script(processor, class_count)
    model = ir.from_proto(detect_objects.to_model_proto(ir_version=IR_VERSION, producer_name="cascade-hqp"))
    del model.functions[run_network.opset.domain, run_network.name, ""]
    passes.InlinePass()(model)
    fold_constants(network)
    fold_constants(model)
    (placeholder,) = (node for node in model.graph.all_nodes() if node.op_type == run_network.name)
    _inline_network(network.graph, placeholder)

    constants = {MIN_SCORE_NAME: np.array([min_score], np.float32), TOP_K_NAME: np.array([TOP_K], np.int64)}
    for name, value in constants.items():
        constant = model.graph.inputs.pop()
        constant.name, constant.const_value = name, ir.tensor(value)
        model.graph.register_initializer(constant)
    for output, name in zip(model.graph.outputs, ("boxes", "scores", "labels"), strict=True):
        output.name = name
    for cleanup_pass in (
        passes.RemoveUnusedOpsetsPass,
        passes.NameFixPass,
        passes.ClearMetadataAndDocStringPass,
    ):
        cleanup_pass()(model)  # The last pass removes stack traces, which contain local paths.
    return model


def fold_constants(model: ir.Model) -> None:
    """Compute small constants now. ONNX Runtime folds the rest, but warns of each `CastLike` among them."""
    optimizer.fold_constants(
        model, output_size_limit=1024, should_fold=lambda node: None if len(node.outputs) == 1 else False
    )
    optimizer.remove_unused_nodes(model)


def create_view_size_script(processor: CascadeHqpImageProcessor) -> Callable:
    """Return a script that maps a window's `(width, height)` to the size that `processor.create_view` gives it."""
    size, multiple = dict(processor.size), processor.size_divisor
    if "height" not in size:
        compute_size, first, second = (
            compute_fit_size,
            size["shortest_edge"],
            size.get("longest_edge", math.inf),
        )
    elif processor.keep_aspect_ratio:
        compute_size, first, second = (
            compute_fill_size,
            [math.sqrt(size["width"] * size["height"])] * 2,
            MAX_ASPECT_RATIO,
        )
    else:
        compute_size, first, second = compute_fill_size, [size["width"], size["height"]], 1
    first, second = np.array(first, np.float32), np.array(second, np.float32)

    @script()
    def compute_view_size(window_size: FLOAT[2]) -> FLOAT[2]:
        return (
            op.Max(op.Round(compute_size(window_size, op.Identity(first), op.Identity(second)) / multiple), 1)
            * multiple
        )

    return compute_view_size


def _create_detection_script(processor: CascadeHqpImageProcessor, class_count: int) -> OnnxFunction:
    compute_view_size = create_view_size_script(processor)
    is_tiled, zoom = processor.zoom > 1, np.array(processor.zoom, np.float32)
    classes = np.arange(class_count, dtype=np.float32)[:, None]
    class_conflicts = build_class_conflict_matrix(class_count, processor.overlapping_classes).numpy()
    nms_threshold, nesting_penalty = float(processor.nms_threshold), float(processor.nesting_penalty)

    @script()
    def detect_objects(
        image: UINT8["height", "width", 3],
        top_k: INT64[1],
        min_score: FLOAT[1],
    ) -> tuple[FLOAT["detections", 4], FLOAT["detections"], INT64["detections"]]:
        size = op.Cast(op.Gather(op.Shape(image), [1, 0]), to=FLOAT.dtype)
        candidates_per_view = CANDIDATES_PER_RESULT * top_k
        if is_tiled:
            tiles = build_tile_pyramid(size, compute_view_size(size), zoom)
            count = op.Shape(tiles, end=1)
            limit = op.Max(top_k, RESULTS_PER_TILE * count)
            detections = op.Identity(NO_DETECTIONS)
            for index in range(count[0]):
                tile = op.Gather(tiles, index)
                window = op.Cast(tile, to=INT64.dtype)
                crop = op.Slice(image, window[:2], window[2:4], [1, 0])
                logits, boxes = run_network(resize_image(crop, compute_view_size(tile[2:4] - tile[:2])))
                tile_detections = apply_classwise_nms(
                    select_top_candidates(logits, boxes, tile, size, candidates_per_view),
                    classes,
                    nms_threshold,
                )
                detections = sort_by_score(
                    op.Concat(detections, tile_detections, axis=0), op.Max(candidates_per_view, limit)
                )
            detections = penalize_scores_in_blocks(
                apply_classwise_nms(detections, classes, nms_threshold), nesting_penalty, class_conflicts
            )
        else:  # More runtimes support a graph without `Loop`.
            limit = op.Identity(top_k)
            logits, boxes = run_network(resize_image(image, compute_view_size(size)))
            detections = select_top_candidates(logits, boxes, op.Pad(size, [2, 1]), size, candidates_per_view)
            detections = penalize_scores(
                apply_classwise_nms(detections, classes, nms_threshold), [0], nesting_penalty, class_conflicts
            )
        confident_count = op.ReduceSum(op.Cast(detections[:, 4] >= min_score, to=INT64.dtype))
        detections = sort_by_score(detections, op.Min(limit, confident_count))
        return detections[:, :4], detections[:, 4], op.Cast(detections[:, 5], to=INT64.dtype)

    return detect_objects


def _inline_network(network: ir.Graph, placeholder: ir.Node) -> None:
    graph, nodes, outputs = placeholder.graph, list(network), list(network.outputs)
    weights = list(network.initializers.values())
    ir.convenience.replace_all_uses_with(list(network.inputs), placeholder.inputs)
    network.outputs.clear()
    network.initializers.clear()
    network.remove(nodes)
    for value in (*weights, *(output for node in nodes for output in node.outputs)):
        value.name = f"network.{value.name}"
    for weight in weights:
        graph.register_initializer(weight)
    graph.insert_after(placeholder, nodes)
    ir.convenience.replace_all_uses_with(placeholder.outputs, outputs)
    graph.remove(placeholder, safe=True)
