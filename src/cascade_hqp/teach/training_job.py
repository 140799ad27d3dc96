"""Trains the full or the nano model on a project, exports it and measures the exported file."""

import shutil
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cascade_hqp.core.errors import InputError, require_extra
from cascade_hqp.data.assembly import build_datasets
from cascade_hqp.data.formats.project import IMAGES_DIRECTORY, build_annotation_sets
from cascade_hqp.detector import Detector
from cascade_hqp.detector.onnx import ONNX_FILE_NAME
from cascade_hqp.export import export_onnx
from cascade_hqp.io.file_names import escape_file_name
from cascade_hqp.teach.job_requests import JobResult, ModelPreset, ProgressCallback, TrainingRequest
from cascade_hqp.teach.models import is_trainable_checkpoint
from cascade_hqp.training.checkpoint import TrainingSummary
from cascade_hqp.training.inheritance import append_retained_classes
from cascade_hqp.training.initialization import load_checkpoint
from cascade_hqp.training.presets import select_stages
from cascade_hqp.training.run import train_detector
from cascade_hqp.training.settings import TrainingSettings
from cascade_hqp.training.stages.fusion import train_nano_branch

_MAX_TIMED_IMAGES = 7
_STAGE_DESCRIPTIONS = {
    "generate_proposals": "Running SAM",
    "fit_teacher": "Fitting the teacher",
    "pseudo_label_images": "Labelling the unconfirmed images",
    "fine_tune_network": "Fine-tuning",
    "fine_tune_backbone": "Fine-tuning the backbone",
    "train_nano_branch": "Training the nano network",
    "train_student": "Training",
    "train_on_all_images": "Training on all images",
}


def train_and_export(
    request: TrainingRequest, output_directory: Path, report_progress: ProgressCallback
) -> JobResult:
    """Write the checkpoint and its exports to `output_directory`."""
    with require_extra("onnx", "Exporting"):  # Fail before training, not after it.
        import onnxruntime  # noqa: F401

    def report_stage(stage_name: str, completed_count: int, total_count: int) -> None:
        description = _STAGE_DESCRIPTIONS.get(stage_name, stage_name.replace("_", " ").capitalize())
        report_progress(description, completed_count, total_count if total_count > 1 else None)

    checkpoint = output_directory / "checkpoint"
    splits = build_annotation_sets(request.project_directory, request.manifest, request.images)
    summary = train_detector(
        build_datasets(splits, "xyxy"),
        checkpoint,
        _create_settings(request),
        device=request.device,
        on_progress=report_stage,
    )

    scores = _get_export_scores(summary, request.kind)
    result = JobResult(
        kind=request.kind,
        files={},
        image_count=summary.train_images,
        ap50=scores.get("ap50") if scores and summary.scored_images else None,
        score_note=summary.score_note or (None if scores else "This model was not scored without SAM."),
    )
    report_progress("Exporting", 0, None)
    image_directory = request.project_directory / IMAGES_DIRECTORY
    image_paths = [image_directory / str(image.file) for image in request.images[:_MAX_TIMED_IMAGES]]
    return _add_exports(result, checkpoint, image_paths)


def _add_exports(result: JobResult, checkpoint: Path, image_paths: Sequence[Path]) -> JobResult:
    """Write the exports beside `checkpoint`. A failure is recorded in the result, so the checkpoint is kept."""
    onnx_path, yolo_directory = checkpoint.with_name("onnx") / ONNX_FILE_NAME, checkpoint.with_name("yolo")
    fields: dict[str, Any] = {"files": {}}
    try:
        export_onnx(checkpoint, onnx_path.parent, images=image_paths)
        fields["files"]["ONNX"] = f"onnx/{ONNX_FILE_NAME}"
        fields["size_bytes"] = onnx_path.stat().st_size
        fields["seconds_per_image"] = _measure_latency(onnx_path, image_paths)
        if result.kind == "nano":
            export_onnx(checkpoint, yolo_directory, images=image_paths, layout="yolo")
            shutil.make_archive(str(yolo_directory), "zip", yolo_directory)
            fields["files"]["YOLO layout"] = "yolo.zip"
    except InputError as error:
        fields["export_error"] = escape_file_name(str(error))
    return result.model_copy(update=fields)


def _create_settings(request: TrainingRequest) -> TrainingSettings:
    if request.kind == "nano":
        return TrainingSettings(preset="nano", unlabelled=request.unlabeled_paths)
    if request.initial_model is None or not is_trainable_checkpoint(request.initial_model):
        return TrainingSettings(unlabelled=request.unlabeled_paths)
    settings = TrainingSettings(init=request.initial_model)
    # `train_detector` rejects unlabelled images unless it trains a nano branch.
    model, _ = load_checkpoint(request.initial_model)
    class_names = list(request.manifest.names.values())
    retains_classes = len(append_retained_classes(class_names, model)) > len(class_names)
    if retains_classes or train_nano_branch not in select_stages(settings, model):
        return settings
    return replace(settings, unlabelled=request.unlabeled_paths)


def _get_export_scores(summary: TrainingSummary, preset: ModelPreset) -> Mapping[str, float] | None:
    """Return the held-out scores without SAM. `export_onnx` verifies that the file agrees with that model."""
    if preset == "nano":
        return summary.scores
    fusion = summary.fusion
    if fusion is None:
        return summary.scores_without_sam
    return fusion.scores_without_sam if fusion.uses_sam else fusion.scores


def _measure_latency(onnx_path: Path, image_paths: Sequence[Path]) -> float:
    """Return the median seconds from a decoded image to its boxes."""
    detector = Detector.from_pretrained(onnx_path, "cpu")
    images = [detector.load_input(path) for path in image_paths]
    detector(images[0])  # The first call allocates memory.
    durations = []
    for image in images:
        start = time.perf_counter()
        detector(image)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)
