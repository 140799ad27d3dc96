"""The HTML report of an evaluation."""

from pathlib import Path
from typing import Any

import numpy as np

from cascade_hqp.evaluation.scoring import MISS_CAUSES, Evaluation
from cascade_hqp.metrics.coco import AREA_RANGES, IOU_50, IOU_75, IOU_90
from cascade_hqp.report import charts
from cascade_hqp.report.gallery import GALLERY_SIZE, OverlayBox, Thumbnail, create_thumbnail
from cascade_hqp.report.page import write_page
from cascade_hqp.structures.box_arrays import DetectionArrays, GroundTruthArrays

_COLORS = {"right": (110, 231, 140), "wrong": (255, 120, 120), "missed": (255, 214, 80)}
_MAX_MATRIX_CLASSES = 30


def write_evaluation_report(evaluation: Evaluation, path: Path, *, title: str = "Evaluation") -> None:
    """Write the scores, curves, confusion matrix and worst images as one HTML file."""
    scores = evaluation.scores
    precision = evaluation.curves.precision[..., 0]
    levels = {"IoU 0.5": IOU_50, "IoU 0.75": IOU_75, "IoU 0.9": IOU_90}
    write_page(
        path,
        "evaluation.html",
        title=title,
        scores=scores,
        notes=evaluation.notes,
        miss_causes=MISS_CAUSES,
        curve_chart=charts.plot_precision_recall(
            {label: np.nanmean(precision[level], axis=1) for label, level in levels.items()}
        ),
        size_chart=charts.plot_score_bars({size: scores[f"ap_{size}"] for size in AREA_RANGES[1:]}, "AP"),
        classes=[
            {
                "name": name,
                **row,
                "curves": [_format_polyline_points(precision[i, :, label]) for i in (IOU_50, IOU_75)],
            }
            for label, (name, row) in enumerate(scores["per_class"].items())
            if row["objects"]
        ],
        confusion=_summarize_confusion(evaluation.errors.confusion, list(scores["per_class"])),
        worst=_create_error_gallery(evaluation),
    )


def _format_polyline_points(precision: np.ndarray) -> str:
    """Return the vertices of a curve in a 100 x 100 SVG box."""
    return " ".join(f"{x},{100 - 100 * y:.0f}" for x, y in enumerate(np.nan_to_num(precision)))


def _summarize_confusion(matrix: np.ndarray, names: list[str]) -> dict[str, Any]:
    """Reduce `matrix` to the `_MAX_MATRIX_CLASSES` classes with the most errors, and the background."""
    occurrence_counts = (matrix.sum(0) + matrix.sum(1))[:-1]
    error_counts = occurrence_counts - 2 * matrix.diagonal()[:-1]
    order = np.argsort(-error_counts, kind="stable")
    labels = sorted(order[occurrence_counts[order] > 0][:_MAX_MATRIX_CLASSES].tolist())
    indices = [*labels, len(names)]
    counts = matrix[indices][:, indices]
    fractions = counts / matrix[indices].sum(1, keepdims=True).clip(min=1)
    return {
        "names": [names[label] for label in labels],
        "counts": counts.tolist(),
        "fractions": fractions.tolist(),
        "omitted_class_count": int(np.count_nonzero(occurrence_counts)) - len(labels),
    }


def _create_error_gallery(evaluation: Evaluation) -> list[Thumbnail]:
    results = evaluation.flattened
    false_positive_images = results.detection_image_indices[evaluation.errors.false_positives]
    false_negative_images = results.ground_truth_image_indices[evaluation.errors.false_negatives]
    error_counts = np.bincount(np.concatenate([false_positive_images, false_negative_images]))
    worst_indices = np.argsort(-error_counts, kind="stable")[:GALLERY_SIZE]
    return [
        _create_error_thumbnail(evaluation, index)
        for index in worst_indices[error_counts[worst_indices] > 0].tolist()
    ]


def _create_error_thumbnail(evaluation: Evaluation, index: int) -> Thumbnail:
    results = evaluation.flattened
    errors = evaluation.errors
    is_in_image = results.detection_image_indices == index
    groups: dict[str, DetectionArrays | GroundTruthArrays] = {
        "missed": results.ground_truth[
            errors.false_negatives & (results.ground_truth_image_indices == index)
        ],
        "wrong": results.detections[errors.false_positives & is_in_image],
        "right": results.detections[errors.true_positives & is_in_image],
    }
    names = list(evaluation.scores["per_class"])
    boxes = []
    for outcome, group in groups.items():
        columns = (
            group.boxes_xyxy,
            group.labels,
            getattr(group, "scores", np.full(len(group), np.nan)),
        )
        for xyxy, label, score in zip(*(column.tolist() for column in columns), strict=True):
            boxes.append(OverlayBox(xyxy, names[label], score, _COLORS[outcome]))
    legend = {f"{len(group)} {outcome}": _COLORS[outcome] for outcome, group in groups.items() if len(group)}
    return create_thumbnail(evaluation.dataset, index, boxes, legend)
