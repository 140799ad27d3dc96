# mypy: disable-error-code="union-attr, arg-type, index"
"""Cross-layer equalization and bias correction (Nagel et al. 2019), from measured activations.

An activation has one quantization scale for all its channels, whose ranges in a MobileNet differ by orders of
magnitude. Dividing a channel in the convolution that writes it, and multiplying it in those that read it, evens the
ranges out and leaves the float32 result unchanged.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from cascade_hqp.export.convolutions import INPUT_NAME, scale_convolution

# A channel that is inactive on the calibration images may be active on others, so its gain is limited.
_MIN_RELATIVE_RANGE = 1 / 16
# A dense convolution's weights absorb the scales, so the imbalance is split between weights and activations.
_DENSE_EXPONENT = 0.5
_MAX_QUANTIZED_WEIGHT = 64  # That of ONNX Runtime's quantizer with reduce_range.


def equalize_channels(model: ir.Model, calibration_inputs: Sequence[np.ndarray]) -> None:
    """Rescale the channels of each activation that one convolution writes and only convolutions read."""
    activations = {}
    for node in model.graph:
        if node.op_type != "Conv":
            continue
        activation = node.outputs[0]
        if [consumer.op_type for consumer in activation.consumers()] == ["Relu"]:
            activation = activation.consumers()[0].outputs[0]
        if {consumer.op_type for consumer in activation.consumers()} == {"Conv"}:
            activations[node] = activation
    statistics = _measure_channels(
        model, list(activations.values()), calibration_inputs, lambda values: np.abs(values).max((0, 2, 3))
    )
    for (producer, activation), maxima in zip(activations.items(), statistics, strict=True):
        ranges = maxima.max(0)
        scales = np.maximum(ranges / max(ranges.max(), 1e-12), _MIN_RELATIVE_RANGE)
        if any(consumer.attributes.get_int("group") == 1 for consumer in activation.consumers()):
            scales **= _DENSE_EXPONENT
        scale_convolution(producer, 1 / scales, 0)
        for consumer in activation.consumers():
            weight = consumer.inputs[1]
            weight.const_value = ir.tensor(weight.const_value.numpy() * _expand_to_weight(consumer, scales))


def round_weights(model: ir.Model, convolutions: Sequence[ir.Node], inputs: Sequence[np.ndarray]) -> None:
    """Round the weights to the quantizer's grid, and subtract the mean error that this causes from each bias."""
    activations = list(dict.fromkeys(node.inputs[0] for node in convolutions))
    statistics = _measure_channels(model, activations, inputs, lambda values: values.mean((0, 2, 3)))
    means = {value: per_input.mean(0) for value, per_input in zip(activations, statistics, strict=True)}
    for node in convolutions:
        features, weight, bias = node.inputs
        values = weight.const_value.numpy()
        steps = np.maximum(np.abs(values).max((1, 2, 3), keepdims=True), 1e-12) / _MAX_QUANTIZED_WEIGHT
        rounded = np.round(values / steps) * steps
        errors = ((rounded - values) * _expand_to_weight(node, means[features])).sum((1, 2, 3))
        weight.const_value = ir.tensor(rounded)
        bias.const_value = ir.tensor(bias.const_value.numpy() - errors)


def _measure_channels(
    model: ir.Model,
    activations: Sequence[ir.Value],
    inputs: Sequence[np.ndarray],
    reduce: Callable[[np.ndarray], np.ndarray],
) -> list[np.ndarray]:
    """Return the `(inputs, channels)` results of `reduce` for each activation."""
    names = [activation.name for activation in activations]
    proto = ir.to_proto(model)
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Idle threads would spin while NumPy reduces the activations.
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    results = [list(map(reduce, session.run(names, {INPUT_NAME: images}))) for images in inputs]
    return [np.stack(per_input) for per_input in zip(*results, strict=True)]


def _expand_to_weight(convolution: ir.Node, channel_values: np.ndarray) -> np.ndarray:
    """Arrange one value for each input channel so that it broadcasts against the weight of `convolution`."""
    group_count = convolution.attributes.get_int("group")
    filters_per_group = len(convolution.inputs[1].const_value.numpy()) // group_count
    return channel_values.reshape(group_count, -1).repeat(filters_per_group, axis=0)[:, :, None, None]
