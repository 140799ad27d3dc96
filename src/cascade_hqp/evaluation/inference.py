"""Running a detector on a dataset to score it."""

from collections.abc import Mapping

import numpy as np
from datasets import Dataset, DatasetDict

from cascade_hqp.data.pairing import ClassMapping
from cascade_hqp.data.problems import check_images
from cascade_hqp.data.schema import class_names
from cascade_hqp.detector import Detector
from cascade_hqp.evaluation.scoring import (
    Evaluation,
    build_evaluation,
    collect_score_metadata,
    get_scorable_ground_truths,
    list_scorable_splits,
)
from cascade_hqp.evaluation.selection import find_training_rows, select_images
from cascade_hqp.metrics.scores import MAX_DETECTIONS
from cascade_hqp.prediction.dataset_inference import predict_dataset, stream_dataset
from cascade_hqp.structures.box_arrays import DetectionArrays, compute_iou, convert_to_array

__all__ = ["evaluate_detector", "predict_dataset"]


def evaluate_detector(
    detector: Detector,
    dataset: Dataset | DatasetDict,
    *,
    class_map: Mapping[str, str] | None = None,
    threshold: float | None = None,
    max_detections: int = MAX_DETECTIONS,
    limit: int | None = None,
    include_training_images: bool = False,
    include_model_labels: bool = False,
    batch_size: int | None = None,
) -> Evaluation:
    """Run `detector` on one split and score it.

    Args:
        dataset: Of several splits it takes the first with labels of test, validation and train.
        class_map: Model names to dataset names, for classes that are not matched automatically.
        threshold: The score at which errors are counted; AP uses none. By default the checkpoint's,
            and otherwise the one with the best F1 on this data.
        max_detections: COCO's limit for each class in each image.
        limit: Score only this many images, the first that may be scored.
        include_training_images: Also score the images that the checkpoint records as its training data.
        include_model_labels: Also score the images whose labels a model made.
    """
    split, dataset = list_scorable_splits(dataset)[0]
    class_mapping = ClassMapping(detector.class_names, class_names(dataset), class_map)
    selection = select_images(
        dataset,
        find_training_rows(detector.name, dataset),
        limit=limit,
        include_training_images=include_training_images,
        include_model_labels=include_model_labels,
    )
    dataset = dataset.select(selection.rows, keep_in_memory=True)
    ground_truths, unscored_classes = get_scorable_ground_truths(dataset, class_mapping.matched)
    check_images(dataset)
    detections = []
    proposal_overlaps = []
    for (image_detections, proposals), ground_truth in zip(
        stream_dataset(detector, dataset, batch_size), ground_truths, strict=True
    ):
        arrays = DetectionArrays.concatenate([image_detections])
        detections.append(class_mapping.remap_labels(arrays))
        if proposals is not None:
            # The model refines SAM's proposals and adds its own queries, so include its boxes of every class.
            boxes = np.concatenate([convert_to_array(proposals.boxes_xyxy), arrays.boxes_xyxy])
            iou = compute_iou(ground_truth.boxes_xyxy[ground_truth.is_evaluated, None], boxes)
            proposal_overlaps.append(iou.max(axis=1, initial=0))
    threshold = detector.saved_threshold if threshold is None else threshold
    metadata = collect_score_metadata(split, selection, unscored_classes, class_mapping)
    return build_evaluation(
        dataset,
        selection.rows,
        detections,
        ground_truths,
        metadata,
        threshold,
        max_detections,
        proposal_overlaps,
    )
