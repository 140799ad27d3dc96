"""Scores during training: `compute_metrics` for `Trainer`, and their standard error."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import EvalPrediction

from cascade_hqp.metrics.scores import score_detections
from cascade_hqp.metrics.threshold import find_best_f1_threshold
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.structures.boxes import cxcywh_to_xyxy, scale_boxes
from cascade_hqp.structures.detections import Detections, GroundTruth


class DetectionMetrics:
    """COCO's 12 metrics, `voc07_map50` and the best-F1 `score_threshold`. Works with `batch_eval_metrics` too.

    Where the processor tiles images, each tile that `DetectionCollator` gives counts as an image.
    """

    def __init__(self, image_processor: CascadeHqpImageProcessor, class_names: Sequence[str]) -> None:
        self.image_processor = image_processor
        self.class_names = list(class_names)
        self._detections: list[Detections] = []
        self._ground_truths: list[GroundTruth] = []

    def __call__(self, prediction: EvalPrediction, compute_result: bool = True) -> dict[str, float]:
        tensors = (torch.as_tensor(values).cpu() for values in prediction.predictions[-3:])
        outputs = dict(zip(("logits", "pred_boxes", "query_mask"), tensors, strict=True))
        labels = {name: torch.as_tensor(values).cpu() for name, values in prediction.label_ids.items()}
        results = self.image_processor.post_process_object_detection(
            outputs, 0.0, labels["orig_size"], top_k=100
        )
        self._detections += [
            Detections(result["boxes"], result["scores"], result["labels"]) for result in results
        ]
        self._ground_truths += [_extract_ground_truth(labels, index) for index in range(len(results))]
        if not compute_result:
            return {}
        detections, ground_truths = self._detections, self._ground_truths
        self._detections = []
        self._ground_truths = []
        scores = score_detections(detections, ground_truths, self.class_names)
        score_threshold = find_best_f1_threshold(detections, ground_truths)
        return get_scalar_metrics(scores) | {"score_threshold": score_threshold}


def get_scalar_metrics(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return the scalar metrics among `score_detections`' results."""
    return {name: value for name, value in scores.items() if isinstance(value, float)}


def estimate_ap_noise(ground_truths: Sequence[GroundTruth]) -> float:
    """Return the approximate standard error of an F1 or an AP that is measured on these objects."""
    object_count = sum(int(ground_truth.is_evaluated.sum()) for ground_truth in ground_truths)
    return 0.3 / max(object_count, 1) ** 0.5


def _extract_ground_truth(labels: Mapping[str, Any], index: int) -> GroundTruth:
    height, width = labels["orig_size"][index].tolist()
    boxes = scale_boxes(cxcywh_to_xyxy(labels["boxes"][index]), width, height)
    flags = {name: labels[name][index] for name in ("iscrowd", "difficult", "area")}
    class_labels = labels["class_labels"][index]
    return GroundTruth.from_arrays(boxes, class_labels, **flags)[class_labels >= 0]
