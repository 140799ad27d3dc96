# mypy: disable-error-code="union-attr, arg-type, index, list-item, operator"
"""The network as an ONNX graph, from one view's pixels to its logits and boxes."""

import logging
import re
import warnings
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from cascade_hqp.export.graph import OPSET
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor

logger = logging.getLogger(__name__)

_FIRST_BLOCK = re.compile(r"\.layers?\.0\.")
_MAX_QUANTIZED_WEIGHT = 63  # With all 8 bits, sums would saturate on x86 CPUs that lack VNNI.
_EPSILON = np.array(1e-12, np.float32)


class _SingleViewNetwork(nn.Module):
    def __init__(self, model: nn.Module, processor: CascadeHqpImageProcessor) -> None:
        super().__init__()
        self.model = model
        self.pixel_mean = nn.Buffer(255 * torch.tensor(processor.image_mean)[:, None, None])
        self.pixel_std = nn.Buffer(255 * torch.tensor(processor.image_std)[:, None, None])

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(
            (pixels.permute(0, 3, 1, 2).contiguous().float() - self.pixel_mean) / self.pixel_std
        )
        return outputs.logits[0].masked_fill(outputs.query_mask.T == 0, -1e4), outputs.pred_boxes[0]


def trace_network(model: nn.Module, processor: CascadeHqpImageProcessor) -> ir.Model:
    """Return a graph that takes `(1, height, width, 3)` uint8, in every size that `processor` gives a view."""
    logger.info("Tracing the network, which can take a minute.")
    # Not a square, which a backbone may treat as a special case.
    width, height = processor.create_view((0, 0, 5000, 4000)).size
    example = torch.zeros(1, height, width, 3, dtype=torch.uint8)
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        traced = torch.export.export(
            _SingleViewNetwork(model, processor).eval(),
            (example,),
            dynamic_shapes=(_get_dynamic_dimensions(processor),),
            prefer_deferred_runtime_asserts_over_guards=True,
        )
        # The full optimizer takes minutes, and runtimes repeat its work.
        program = torch.onnx.export(traced, opset_version=OPSET, optimize=False, verbose=False)
    assert program is not None
    _separate_cubic_resizes(program.model)
    return program.model


def _get_dynamic_dimensions(processor: CascadeHqpImageProcessor) -> dict[int, Any]:
    if "height" in dict(processor.size) and not processor.keep_aspect_ratio:
        return {}
    patch = processor.size_divisor
    if patch == 1:
        return dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC)
    return {1: patch * torch.export.Dim("rows", min=2), 2: patch * torch.export.Dim("columns", min=2)}


def _separate_cubic_resizes(network: ir.Model) -> None:
    """Resize position embeddings with two matrix products, since ONNX Runtime's bicubic kernel is slow.

    Resizing one axis of an identity matrix gives that axis's weights.
    """
    for resize in [node for node in network.graph if node.op_type == "Resize"]:
        values, sizes = resize.inputs[0], resize.inputs[-1]
        if (
            resize.attributes["mode"].value != "cubic"
            or not values.shape.is_static()
            or len(resize.inputs) < 4
        ):
            continue
        tape, weights = ir.tape.Tape(), []
        for axis in (2, 3):
            identity = np.eye(values.shape[axis], dtype=np.float32)[None, None]
            length = tape.op("Gather", [sizes, add_constant(tape, np.array([axis]))])
            attributes = {name: x.value for name, x in resize.attributes.items()} | {"axes": [axis]}
            weights.append(tape.op("Resize", [add_constant(tape, identity), None, None, length], attributes))
        _replace_node(resize, tape, tape.op("MatMul", [weights[0], tape.op("MatMul", [values, weights[1]])]))


def quantize_backbone(network: ir.Model) -> bool:
    """Run the backbone's linear layers in 8 bits, and return whether it has any."""
    linears = {}
    for node in network.graph:
        transpose = node.inputs[1].producer() if node.op_type == "MatMul" else None
        if transpose is None or transpose.op_type != "Transpose":
            continue
        weight = transpose.inputs[0]
        if weight.is_initializer() and ".backbone." in str(weight.name):
            linears[node] = weight
    # The first block stays float32, because each subsequent block amplifies its quantization error.
    later_linears = {node: weight for node, weight in linears.items() if not _FIRST_BLOCK.search(weight.name)}
    for matmul, weight in (later_linears or linears).items():
        _quantize_matmul(matmul, weight)
    return bool(linears)


def _quantize_matmul(matmul: ir.Node, weight: ir.Value) -> None:
    """Replace `matmul` with `MatMulInteger`. Its input is quantized dynamically, so it needs no calibration."""
    tape = ir.tape.Tape()
    states = matmul.inputs[0]
    values = weight.const_value.numpy().T
    token_maxima = None
    if values.shape[0] > values.shape[1]:
        # In an MLP's hidden layer a few tokens are far larger than the rest, so each gets its own scale.
        token_maxima = tape.op("ReduceMax", [tape.op("Abs", [states]), add_constant(tape, np.array([-1]))])
        token_maxima = tape.op("Max", [token_maxima, add_constant(tape, _EPSILON)])
        states = tape.op("Div", [states, token_maxima])
    quantized_states, input_scale, zero_point = tape.op_multi_out(
        "DynamicQuantizeLinear", [states], num_outputs=3
    )

    weight_scales = np.maximum(np.abs(values).max(0), _EPSILON) / _MAX_QUANTIZED_WEIGHT
    quantized_values = np.round(values / weight_scales).astype(np.int8, order="C")
    quantized_weight = ir.val(f"{weight.name}.int8", const_value=ir.tensor(quantized_values))
    matmul.graph.register_initializer(quantized_weight)
    sums = tape.op(
        "Cast",
        [tape.op("MatMulInteger", [quantized_states, quantized_weight, zero_point])],
        {"to": ir.DataType.FLOAT},
    )
    result = tape.op("Mul", [sums, tape.op("Mul", [input_scale, add_constant(tape, weight_scales)])])
    _replace_node(matmul, tape, result if token_maxima is None else tape.op("Mul", [result, token_maxima]))


def add_constant(tape: ir.tape.Tape, values: np.ndarray) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(values)})


def _replace_node(node: ir.Node, tape: ir.tape.Tape, result: ir.Value) -> None:
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, [result])
