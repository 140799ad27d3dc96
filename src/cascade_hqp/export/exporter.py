"""The steps of `export`: load, trace, write, verify and score."""

import json
import logging
from dataclasses import asdict
from pathlib import Path

import torch

from cascade_hqp.core.errors import InputError, require_extra
from cascade_hqp.detector.base import Detector
from cascade_hqp.detector.hqp import HqpDetector
from cascade_hqp.detector.loading import resolve_model_name
from cascade_hqp.detector.onnx import ONNX_FILE_NAME, ExportMetadata, OnnxDetector, is_exported
from cascade_hqp.export.check_data import CheckData, CheckSource
from cascade_hqp.export.report import ExportReport, compare_scores, describe_sam_cost
from cascade_hqp.export.settings import ExportSettings, Layout
from cascade_hqp.export.verification import compute_mean_agreement, generate_scenes, pad_to_square
from cascade_hqp.io.outputs import AnyPath, OutputDirectory, create_output_directory
from cascade_hqp.io.provenance import TrainingRecord
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor

logger = logging.getLogger(__name__)

METADATA_FILE_NAME = "model.json"
LABELS_FILE_NAME = "labels.txt"
# Rounding swaps some proposals, so correct files score under 1. Two different images agree by about 0.05.
MIN_AGREEMENT, MIN_INT8_AGREEMENT = 0.8, 0.5


def export_onnx(
    checkpoint: AnyPath,
    out: AnyPath,
    *,
    layout: Layout = "default",
    int8: bool = False,
    float16: bool = False,
    image_size: int | None = None,
    images: CheckSource = (),
    threshold: float | None = None,
) -> float:
    """Write `out/model.onnx`, which detects what the checkpoint detects without SAM, and log what it scores.

    Args:
        checkpoint: A directory, a Hub name or `"starter"`.
        out: A new or empty directory.
        layout: `"default"` maps an image to detections. `"yolo"`, for the nano model, has YOLOv8's input and output.
        int8: Quantize the backbone's linear layers, or the nano model's convolutions, which needs `images`.
        float16: Run the nano model's convolutions in float16.
        image_size: Replaces the checkpoint's input size.
        images: Images of the task, or a dataset, on which the file is calibrated, verified and, with labels,
            scored. By default it is verified on generated scenes.
        threshold: The minimum score that the file returns. By default the checkpoint's `score_threshold`.

    Returns:
        The agreement of the file's detections with PyTorch's, from 0 to 1.

    Raises:
        InputError: If they disagree. Nothing is written then.
    """
    settings = ExportSettings(
        layout=layout, int8=int8, float16=float16, image_size=image_size, threshold=threshold
    )
    report = export_checkpoint(checkpoint, out, settings, images)
    for message in report.messages:
        logger.info("%s", message)
    return report.agreement


def export_checkpoint(
    checkpoint: AnyPath, output_directory: AnyPath, settings: ExportSettings, check_source: CheckSource
) -> ExportReport:
    """Do the work of `export_onnx`."""
    with require_extra("onnx", "Exporting"):
        import onnx_ir as ir

        from cascade_hqp.export.builders import build_graph, compute_logit_offset

    OutputDirectory(output_directory, "export").check_usable()
    check_data = CheckData.from_source(check_source)
    detector = _load_without_sam(checkpoint)
    logit_offset = compute_logit_offset(detector, settings)  # build_graph changes the detector's threshold.
    model = build_graph(detector, settings, check_data.calibration_images)
    metadata = _collect_metadata(detector, settings, logit_offset)
    model.metadata_props.update(metadata.to_entries())

    with create_output_directory(output_directory, "export", final_file=ONNX_FILE_NAME) as directory:
        ir.save(model, directory / ONNX_FILE_NAME)
        _write_metadata(directory, metadata)
        training_record = TrainingRecord.from_checkpoint(detector.name or checkpoint)
        if training_record.digests:
            training_record.save(directory)
        agreement = _verify_file(directory, detector, settings, check_data)
        messages = _describe_scores(detector.name or checkpoint, directory, check_data)
    if settings.layout == "yolo" and metadata.zoom > 1:
        messages.append(
            f"This model needs tiles (zoom {metadata.zoom:.1f}), which the yolo layout does not contain. `Detector` "
            "makes them. Other programs must pass crops of the image, or they miss small objects."
        )
    return ExportReport(agreement, messages)


def _load_without_sam(checkpoint: AnyPath) -> HqpDetector:
    if is_exported(Path(resolve_model_name(checkpoint))):
        raise InputError(f"'{checkpoint}' is exported already. Pass the checkpoint that it was made from.")
    detector = Detector.from_pretrained(checkpoint, "cpu", use_sam=False, dtype=torch.float32)
    if not isinstance(detector, HqpDetector):
        raise InputError(f"'{checkpoint}' is not a Cascade HQP-DETR or nano checkpoint, which export needs.")
    size = dict(detector.image_processor.size)
    if (
        "max_height" in size
    ):  # Transformers' example script saves this form, which the graph has no operator for.
        shortest_edge, longest_edge = sorted((size["max_height"], size["max_width"]))
        size = {"shortest_edge": shortest_edge, "longest_edge": longest_edge}
        detector.image_processor = detector.image_processor.with_settings(size=size)
    return detector


def _collect_metadata(detector: HqpDetector, settings: ExportSettings, logit_offset: float) -> ExportMetadata:
    processor = detector.image_processor
    return ExportMetadata(
        class_names=detector.class_names,
        category_ids=detector.category_ids,
        score_threshold=detector.score_threshold,
        nms_threshold=processor.nms_threshold,
        overlapping_classes=processor.overlapping_classes,
        zoom=processor.zoom,
        layout=settings.layout,
        image_size=processor.size["longest_edge"] if settings.layout == "yolo" else None,
        size_divisor=processor.size_divisor,
        nesting_penalty=processor.nesting_penalty,
        logit_offset=logit_offset,
    )


def _write_metadata(directory: Path, metadata: ExportMetadata) -> None:
    (directory / METADATA_FILE_NAME).write_text(json.dumps(asdict(metadata), indent=1) + "\n", "utf-8")
    if metadata.layout == "yolo":
        # A line break in a name would shift the labels of all later classes.
        lines = [" ".join(name.split()) + "\n" for name in metadata.class_names]
        (directory / LABELS_FILE_NAME).write_text("".join(lines), "utf-8", newline="\n")


def _verify_file(
    directory: Path, reference: HqpDetector, settings: ExportSettings, check_data: CheckData
) -> float:
    images = check_data.verification_images or generate_scenes()
    if settings.layout == "yolo":  # The file's input is padded, so the reference gets the same padding.
        images = (pad_to_square(reference.load_input(image).image) for image in images)
    agreement = compute_mean_agreement(reference, OnnxDetector(directory), images)
    min_agreement = MIN_INT8_AGREEMENT if settings.int8 else MIN_AGREEMENT
    if not agreement >= min_agreement:  # Also true for NaN.
        advice = "Use the checkpoint itself, and report this."
        if settings.int8 or settings.float16:
            advice = f"Export without {'--int8' if settings.int8 else '--float16'}."
        raise InputError(
            f"The file's detections agree with PyTorch's by only {agreement:.0%}, where {min_agreement:.0%} is "
            f"needed, so nothing was written. {advice}"
        )
    return agreement


def _describe_scores(checkpoint: AnyPath, directory: Path, check_data: CheckData) -> list[str]:
    messages = []
    if check_data.labelled_splits is not None:
        logger.info("Scoring the file and the checkpoint.")
        try:
            return [compare_scores(checkpoint, directory, check_data.labelled_splits)]
        except InputError as error:
            messages.append(f"The file was not scored. {str(error).splitlines()[0]}")
    if CascadeHqpImageProcessor.from_pretrained(checkpoint).use_sam:
        messages.append(describe_sam_cost(checkpoint))
    return messages
