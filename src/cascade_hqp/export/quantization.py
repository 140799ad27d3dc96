# mypy: disable-error-code="union-attr"
"""Static int8 quantization of the nano model's convolutions."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
from onnxruntime import quantization

from cascade_hqp.export.convolutions import INPUT_NAME
from cascade_hqp.export.equalization import equalize_channels, round_weights


def quantize_convolutions(model: ir.Model, calibration_inputs: Sequence[np.ndarray]) -> ir.Model:
    """Return `model` in the QDQ format, with per-channel int8 weights and per-tensor uint8 activations.

    Args:
        calibration_inputs: Values of `images`, which determine the range of each activation.
    """
    convolutions = [node for node in model.graph if node.op_type == "Conv"]
    # The first convolution is the most sensitive to rounding, and 256 levels are too few for the last ones'
    # scores and box edges. All of them are cheap.
    float_nodes = [convolutions[0], *(output.producer() for output in model.graph.outputs)]
    equalize_channels(model, calibration_inputs)
    round_weights(model, [node for node in convolutions if node not in float_nodes], calibration_inputs)

    feeds = ({INPUT_NAME: images} for images in calibration_inputs)
    with TemporaryDirectory() as directory:
        source, target = Path(directory, "float32.onnx"), Path(directory, "int8.onnx")
        # Without this entry, the quantizer logs advice to fold constants, of which this graph has none.
        model.metadata_props["onnx.quant.pre_process"] = "onnxruntime.quant"
        ir.save(model, source)
        quantization.quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            reduce_range=True,  # With 8-bit weights, sums saturate on x86 CPUs that lack VNNI.
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=[node.name for node in float_nodes],
            extra_options={"CalibMovingAverage": True, "CalibMovingAverageConstant": 0.1},
        )
        quantized = ir.load(target)
    quantized.metadata_props.clear()
    return quantized
