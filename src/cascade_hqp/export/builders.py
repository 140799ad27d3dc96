"""The ONNX graph of each of our models.

Each builder first applies the settings to `detector`, which is then the reference for verifying the graph.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import onnx_ir as ir
from PIL import ImageOps
from scipy.special import logit

from cascade_hqp.core.errors import InputError
from cascade_hqp.detector.hqp import HqpDetector
from cascade_hqp.export import network
from cascade_hqp.export.convolutions import trace_convolutions
from cascade_hqp.export.graph import OPSET, build_detector_graph
from cascade_hqp.export.layouts import YOLO_OPSET, apply_view_layout, apply_yolo_layout
from cascade_hqp.export.quantization import quantize_convolutions
from cascade_hqp.export.settings import ExportSettings
from cascade_hqp.io.images import ImageSource
from cascade_hqp.model.nano.configuration import CascadeHqpNanoConfig
from cascade_hqp.model.nano.network import STRIDES
from cascade_hqp.processing.resizing import render_view

# Frigate drops scores under a fixed 0.4, and by default those under its `min_score` of 0.5.
YOLO_MIN_THRESHOLD = 0.5
_MIN_MAPPED_THRESHOLD = 1e-3  # Keeps the logit offset finite.
_CALIBRATION_VIEWS_PER_IMAGE = 3


def build_graph(
    detector: HqpDetector, settings: ExportSettings, calibration_images: Sequence[ImageSource]
) -> ir.Model:
    """Return the graph of `detector`, or raise `InputError` before tracing if `settings` don't suit its model."""
    if isinstance(detector.model.config, CascadeHqpNanoConfig):
        return _build_nano_graph(detector, settings, calibration_images)
    return _build_hqp_graph(detector, settings)


def _build_hqp_graph(detector: HqpDetector, settings: ExportSettings) -> ir.Model:
    if settings.layout == "yolo" or settings.float16:
        option = "--layout yolo" if settings.layout == "yolo" else "--float16"
        raise InputError(
            f"{option} needs a nano model, but '{detector.name}' is a Cascade HQP-DETR checkpoint. "
            f"Export it without {option}, or train a nano model with `cascade-hqp train DATA --preset nano`."
        )
    if detector.model.config.region_content and detector.model.config.region_pooling == "max":
        raise InputError(
            "PyTorch cannot export RoIPool. Train with region_pooling=align, which is the default."
        )
    if settings.image_size:
        size = {"height": settings.image_size, "width": settings.image_size}
        detector.image_processor = detector.image_processor.with_settings(size=size)
    elif "max_height" in dict(detector.image_processor.size):
        raise InputError(
            "A processor size of max_height and max_width cannot be exported. Pass --image-size."
        )
    model = network.trace_network(detector.model, detector.image_processor)
    if settings.int8 and not network.quantize_backbone(model):
        raise InputError("This backbone has no linear layers to quantize. Export without --int8.")
    return _add_processing(model, detector, settings)


def _build_nano_graph(
    detector: HqpDetector, settings: ExportSettings, calibration_images: Sequence[ImageSource]
) -> ir.Model:
    if settings.int8 and not calibration_images:
        raise InputError(
            "--int8 calibrates the nano model on images of its task. Pass them, or the dataset, with --check-on."
        )
    image_size = _set_nano_input_size(detector, settings.image_size)
    is_yolo = settings.layout == "yolo"
    detector.model.model.classifier.bias.data += compute_logit_offset(detector, settings)
    if is_yolo:
        detector.score_threshold = max(_get_threshold(detector, settings), YOLO_MIN_THRESHOLD)
    model = trace_convolutions(
        detector.model.model, YOLO_OPSET if is_yolo else OPSET, float16=settings.float16
    )
    if settings.int8:
        inputs = list(_generate_calibration_inputs(detector, calibration_images, image_size))
        model = quantize_convolutions(model, inputs)
    if is_yolo:
        apply_yolo_layout(model, image_size, len(detector.class_names))
        return model
    apply_view_layout(model, len(detector.class_names))
    return _add_processing(model, detector, settings)


def _add_processing(model: ir.Model, detector: HqpDetector, settings: ExportSettings) -> ir.Model:
    min_score = _get_threshold(detector, settings)
    return build_detector_graph(model, detector.image_processor, len(detector.class_names), min_score)


def _set_nano_input_size(detector: HqpDetector, requested_size: int | None) -> int:
    """Make the processor resize the long side to `requested_size`, by default its own, and return that size."""
    image_size = requested_size or max(dict(detector.image_processor.size).values())
    multiple = STRIDES[-1]
    if image_size % multiple:
        raise InputError(
            f"The nano model's image size must be a multiple of {multiple}, got {image_size}. "
            f"Pass --image-size {round(image_size / multiple) * multiple}."
        )
    detector.image_processor = detector.image_processor.with_settings(
        size={"shortest_edge": image_size, "longest_edge": image_size}, size_divisor=multiple
    )
    return image_size


def compute_logit_offset(detector: HqpDetector, settings: ExportSettings) -> float:
    """Return the constant that the yolo layout adds to logits, to raise the threshold to `YOLO_MIN_THRESHOLD`."""
    if settings.layout != "yolo":
        return 0.0
    threshold = np.clip(_get_threshold(detector, settings), _MIN_MAPPED_THRESHOLD, YOLO_MIN_THRESHOLD)
    return float(logit(YOLO_MIN_THRESHOLD) - logit(threshold))


def _get_threshold(detector: HqpDetector, settings: ExportSettings) -> float:
    return detector.score_threshold if settings.threshold is None else settings.threshold


def _generate_calibration_inputs(
    detector: HqpDetector, images: Sequence[ImageSource], image_size: int
) -> Iterator[np.ndarray]:
    """Yield `(1, 3, image_size, image_size)` inputs: each whole image and, if it is tiled, a few of its tiles."""
    for image in map(detector.load_input, images):
        views = detector.image_processor.get_views(image)[::-1]
        step = max(len(views) // _CALIBRATION_VIEWS_PER_IMAGE, 1)
        for view in islice(views[::step], _CALIBRATION_VIEWS_PER_IMAGE):
            padded = ImageOps.pad(render_view(image, view), (image_size, image_size), centering=(0, 0))
            yield np.asarray(padded, np.float32).transpose(2, 0, 1)[None] / 255
