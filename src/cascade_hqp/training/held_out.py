"""Per-class scores, error analysis and label issues from a training run's held-out predictions."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from datasets import Dataset

from cascade_hqp.data.pairing import ClassMapping
from cascade_hqp.data.schema import class_names, get_column, get_ground_truths
from cascade_hqp.evaluation.scoring import Evaluation, build_evaluation, collect_score_metadata
from cascade_hqp.evaluation.selection import ImageSelection
from cascade_hqp.metrics.label_issues import find_label_issues
from cascade_hqp.metrics.scores import MAX_DETECTIONS
from cascade_hqp.structures.box_arrays import DetectionArrays, GroundTruthArrays
from cascade_hqp.structures.detections import Detections, GroundTruth


@dataclass(frozen=True)
class ImageLabelIssues:
    """The probable label errors of one image.

    Attributes:
        missing: For each class name, the number of detected objects that have no box.
        swapped: For each pair of a labelled and a detected class name, the number of such boxes.
    """

    file_name: str
    missing: Counter[str]
    swapped: Counter[tuple[str, str]]

    @property
    def count(self) -> int:
        return self.missing.total() + self.swapped.total()


@dataclass(frozen=True)
class HeldOutEvaluation:
    """The result on the images that the model was not trained on.

    Attributes:
        label_issues: The images with probable label errors, those with the most first.
        unchecked_classes: The classes that the model recognizes too seldom to find their label errors.
    """

    evaluation: Evaluation
    label_issues: list[ImageLabelIssues]
    unchecked_classes: list[str]


def evaluate_held_out(
    dataset: Dataset,
    detections: Sequence[Detections],
    score_threshold: float,
    *,
    rows: Sequence[int] | None = None,
    ground_truths: Sequence[GroundTruth] | None = None,
) -> HeldOutEvaluation:
    """Score `detections`, and check the labels against them.

    Args:
        detections: Unfiltered, in image pixels. Those of retained classes, which `dataset` lacks, are dropped.
        rows: The row of `dataset` for each item of `detections`, repeated for an image's tiles. By default all rows.
        ground_truths: The objects that each item should find. By default all of its row's.
    """
    rows = list(range(len(dataset)) if rows is None else rows)
    dataset = dataset.select(rows, keep_in_memory=True)
    names = class_names(dataset)
    if ground_truths is None:
        ground_truths = get_ground_truths(dataset)
    ground_truth_arrays = [GroundTruthArrays.concatenate([item]) for item in ground_truths]
    detection_arrays = [DetectionArrays.concatenate([item[item.labels < len(names)]]) for item in detections]

    no_images = {"left_out": 0, "scored": 0}
    selection = ImageSelection(rows, True, training_images=no_images, model_labelled_images=no_images)
    metadata = collect_score_metadata("held-out", selection, [], ClassMapping(names, names))
    metadata["images"] = len(set(rows))
    evaluation = build_evaluation(
        dataset, rows, detection_arrays, ground_truth_arrays, metadata, score_threshold, MAX_DETECTIONS, []
    )
    label_issues, unchecked_classes = _check_labels(evaluation, detection_arrays, ground_truth_arrays)
    return HeldOutEvaluation(evaluation, label_issues, unchecked_classes)


def _check_labels(
    evaluation: Evaluation, detections: Sequence[DetectionArrays], ground_truths: Sequence[GroundTruthArrays]
) -> tuple[list[ImageLabelIssues], list[str]]:
    """Return the `label_issues` and the `unchecked_classes`."""
    indices_by_row = defaultdict(list)
    for index, row in enumerate(evaluation.rows):
        indices_by_row[row].append(index)
    # The check compares each image with the others, so the tiles of one image must be one item.
    groups = list(indices_by_row.values())
    detections = [DetectionArrays.concatenate(detections[index] for index in group) for group in groups]
    ground_truths = [
        GroundTruthArrays.concatenate(ground_truths[index] for index in group) for group in groups
    ]
    names = class_names(evaluation.dataset)
    score_threshold = evaluation.scores["at_threshold"]["threshold"]
    check = find_label_issues(
        detections, ground_truths, class_count=len(names), score_threshold=score_threshold
    )

    file_names = get_column(evaluation.dataset, "file_name")
    label_issues = []
    for index, issues in enumerate(check.images):
        if issues:
            labels = ground_truths[index].labels
            missing = Counter(names[label] for label in detections[index].labels[issues.missing])
            swapped = Counter((names[labels[box]], names[label]) for box, label in issues.swapped.items())
            label_issues.append(ImageLabelIssues(file_names[groups[index][0]], missing, swapped))
    label_issues.sort(key=lambda image: (-image.count, image.file_name))
    return label_issues, [names[label] for label in check.unjudgeable_classes]
