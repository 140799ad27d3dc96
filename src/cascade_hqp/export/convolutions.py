# mypy: disable-error-code="union-attr, arg-type, index"
"""The nano model's convolutions as an ONNX graph for any input size.

`torch.onnx.export` takes many times as long as the rest of an export, writes no opset under 18, and accepts
operators that NPUs lack. This tracer records one forward pass instead, and translates only operators that they have.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from cascade_hqp.core.errors import InputError
from cascade_hqp.export.graph import IR_VERSION
from cascade_hqp.export.graph_builder import GraphBuilder
from cascade_hqp.model.nano.network import STRIDES, NanoNetwork

INPUT_NAME = "images"
_OUTPUT_NAMES = [f"{kind}_{stride}" for kind in ("logits", "log_distances") for stride in STRIDES]
_ELEMENTWISE_OPERATORS = {
    "add": "Add",
    "mul": "Mul",
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "hardtanh": "Clip",
}


def trace_convolutions(network: NanoNetwork, opset: int, *, float16: bool = False) -> ir.Model:
    """Return a graph from `images` to each level's logits, then its log distances, with BatchNorm folded.

    Args:
        float16: Compute in float16. The input and the outputs stay float32.
    """
    images = ir.val(INPUT_NAME, ir.DataType.FLOAT, ["batch", 3, "height", "width"])
    graph = ir.Graph([images], [], nodes=[], opset_imports={"": opset}, name="nano")
    builder = GraphBuilder(graph, np.float16 if float16 else np.float32)
    tracer = _Tracer(builder)
    example = torch.zeros(1, 3, 64, 64)
    tracer.values[example] = builder.add_node("Cast", images, to=ir.DataType.FLOAT16) if float16 else images
    with torch.no_grad(), tracer:
        embeddings, log_distances = network.eval().extract_levels(example)
        results = [*map(network.classifier, embeddings), *log_distances]
    for name, result in zip(_OUTPUT_NAMES, results, strict=True):
        output = tracer.values[result]
        if float16:
            output = builder.add_node("Cast", output, to=ir.DataType.FLOAT)
        output.name = name
        output.dtype = ir.DataType.FLOAT
        output.shape = ir.Shape([None] * 4)
        graph.outputs.append(output)
    return ir.Model(graph, ir_version=IR_VERSION)


class _Tracer(TorchDispatchMode):
    """Appends a node for each ATen operator. `values` maps each tensor that depends on the input to its value."""

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        self.builder = builder
        self.values = WeakTensorKeyDictionary()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if any(isinstance(argument, Tensor) and argument in self.values for argument in args):
            name = operator.overloadpacket.__name__.strip("_")  # An in-place operator ends in "_".
            arguments = [self._convert_argument(argument) for argument in args]
            output = result[0] if isinstance(result, tuple) else result
            self.values[output] = self._translate_operator(name, arguments)
        return result

    def _convert_argument(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        return self.values[argument] if argument in self.values else argument.numpy(force=True)

    def _translate_operator(self, name: str, arguments: Sequence[Any]) -> ir.Value:
        add_node = self.builder.add_node
        match name, arguments:
            case "convolution", [features, weight, bias, strides, padding, dilations, False, _, groups]:
                return add_node(
                    "Conv",
                    features,
                    weight,
                    np.zeros(len(weight)) if bias is None else bias,
                    kernel_shape=weight.shape[2:],
                    strides=strides,
                    pads=[*padding, *padding],
                    dilations=dilations,
                    group=groups,
                )
            case "native_batch_norm", [features, weight, bias, mean, variance, False, _, epsilon] if (
                features.producer().op_type == "Conv"
            ):
                scales = weight / np.sqrt(variance + epsilon)
                scale_convolution(features.producer(), scales, bias - mean * scales)
                return features
            case "upsample_nearest2d", [features, _, row_scale, column_scale]:
                scales = self.builder.add_constant([1.0, 1.0, row_scale, column_scale], np.float32)
                attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
                return add_node("Resize", features, None, scales, mode="nearest", **attributes)
            case "silu", [features]:
                return add_node("Mul", features, add_node("Sigmoid", features))
            case "mean", [features, [2, 3], True]:
                return add_node("GlobalAveragePool", features)
            case _ if name in _ELEMENTWISE_OPERATORS:
                return add_node(_ELEMENTWISE_OPERATORS[name], *arguments)
        raise InputError(
            f"This model's backbone uses the operator '{name}', which export does not support. "
            "Train with the default backbone_name."
        )


def scale_convolution(convolution: ir.Node, scales: np.ndarray, offsets: np.ndarray | float) -> None:
    """Fold a per-channel `output * scales + offsets` into the weight and the bias of `convolution`."""
    _, weight, bias = convolution.inputs
    dtype = weight.dtype.numpy()
    weight.const_value = ir.tensor((weight.const_value.numpy() * scales[:, None, None, None]).astype(dtype))
    bias.const_value = ir.tensor((bias.const_value.numpy() * scales + offsets).astype(dtype))
