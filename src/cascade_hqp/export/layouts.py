# mypy: disable-error-code="union-attr, arg-type, index, list-item"
"""Box decoding after the nano model's convolutions, for each layout. It restates `NanoNetwork.forward`."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from cascade_hqp.export.graph_builder import GraphBuilder
from cascade_hqp.model.nano.network import MAX_LOG_DISTANCE, STRIDES, create_anchors

YOLO_OPSET = 13  # The oldest with per-channel quantization. NPU toolchains lag behind ONNX Runtime.
YOLO_OUTPUT_NAME = "output0"


def apply_yolo_layout(model: ir.Model, image_size: int, class_count: int) -> None:
    """Give the graph of `trace_convolutions` a fixed size and one `(batch, 4 + classes, anchors)` output."""
    graph = model.graph
    builder = GraphBuilder(graph)
    grid_shapes = [(image_size // stride, image_size // stride) for stride in STRIDES]
    centers, strides = (values.numpy() for values in create_anchors(grid_shapes, torch.device("cpu")))
    cell_counts = [row_count * column_count for row_count, column_count in grid_shapes]
    logits, log_distances = _flatten_outputs(builder, class_count, -1, cell_counts)
    boxes = _decode_boxes(builder, log_distances, centers[None], strides[None, None])
    output = builder.add_node("Concat", boxes, builder.add_node("Sigmoid", logits), axis=1)

    output.name = YOLO_OUTPUT_NAME
    output.dtype = ir.DataType.FLOAT
    output.shape = ir.Shape(["batch", 4 + class_count, len(strides)])
    graph.inputs[0].shape = ir.Shape(["batch", 3, image_size, image_size])
    _replace_outputs(graph, [output])
    model.producer_name = "cascade-hqp"
    model.producer_version = None
    passes.RemoveUnusedOpsetsPass()(model)
    passes.NameFixPass()(model)


def apply_view_layout(model: ir.Model, class_count: int) -> None:
    """Give the graph of `trace_convolutions` the input and outputs of `graph.run_network`."""
    graph = model.graph
    builder = GraphBuilder(graph)
    pixels = ir.val("pixels", ir.DataType.UINT8, [1, "height", "width", 3])
    images = builder.add_node("Cast", pixels, to=ir.DataType.FLOAT)
    images = builder.add_node("Div", builder.add_node("Transpose", images, perm=[0, 3, 1, 2]), 255.0)
    ir.convenience.replace_all_uses_with(graph.inputs[0], images)
    graph.inputs[0] = pixels

    size = builder.add_node("Gather", builder.add_node("Shape", pixels), [2, 1])
    size = builder.add_node("Cast", size, to=ir.DataType.FLOAT)
    logits, log_distances = _flatten_outputs(builder, class_count, 1, [-1] * len(STRIDES))
    boxes = _decode_boxes(builder, log_distances, *_compute_anchors(builder, size))
    logits, boxes = (
        builder.add_node("Transpose", builder.add_node("Squeeze", values, [0]), perm=[1, 0])
        for values in (logits, boxes)
    )
    _replace_outputs(graph, [logits, builder.add_node("Div", boxes, builder.add_node("Tile", size, [2]))])
    graph.sort()
    passes.NameFixPass()(model)


def _flatten_outputs(
    builder: GraphBuilder, class_count: int, batch_size: int, cell_counts: Sequence[int]
) -> tuple[ir.Value, ir.Value]:
    """Return the `(batch, classes, anchors)` logits and the `(batch, 4, anchors)` log distances."""

    def flatten_levels(levels: Sequence[ir.Value], channel_count: int) -> ir.Value:
        flattened = [
            builder.add_node("Reshape", level, [batch_size, channel_count, cell_count])
            for level, cell_count in zip(levels, cell_counts, strict=True)
        ]
        return builder.add_node("Concat", *flattened, axis=2)

    outputs = list(builder.graph.outputs)
    return flatten_levels(outputs[: len(STRIDES)], class_count), flatten_levels(outputs[len(STRIDES) :], 4)


def _compute_anchors(builder: GraphBuilder, size: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`create_anchors` for an input whose `(width, height)` is known only at run time."""
    add_node = builder.add_node
    width, height = (add_node("Gather", size, index) for index in range(2))
    centers, strides = [], []
    for stride in map(float, STRIDES):
        xs = add_node("Reshape", add_node("Range", stride / 2, width, stride), [1, 1, -1])
        ys = add_node("Reshape", add_node("Range", stride / 2, height, stride), [1, -1, 1])
        grid = add_node(
            "Add", add_node("Mul", xs, [[[1.0]], [[0.0]]]), add_node("Mul", ys, [[[0.0]], [[1.0]]])
        )
        centers.append(add_node("Reshape", grid, [2, -1]))
        strides.append(add_node("Expand", stride, add_node("Shape", centers[-1], start=1)))
    return add_node("Concat", *centers, axis=1), add_node("Concat", *strides, axis=0)


def _decode_boxes(builder: GraphBuilder, log_distances: ir.Value, centers: Any, strides: Any) -> ir.Value:
    """Return `(batch, 4, anchors)` `cxcywh` boxes in input pixels."""
    add_node = builder.add_node
    clipped = add_node("Clip", log_distances, -2 * MAX_LOG_DISTANCE, MAX_LOG_DISTANCE)
    distances = add_node("Mul", add_node("Exp", clipped), strides)
    left_top = add_node("Slice", distances, [0], [2], [1])
    right_bottom = add_node("Slice", distances, [2], [4], [1])
    offsets = add_node("Mul", add_node("Sub", right_bottom, left_top), 0.5)
    return add_node(
        "Concat", add_node("Add", offsets, centers), add_node("Add", left_top, right_bottom), axis=1
    )


def _replace_outputs(graph: ir.Graph, outputs: Sequence[ir.Value]) -> None:
    for output in graph.outputs:
        output.shape = None
    graph.outputs.clear()
    graph.outputs.extend(outputs)
