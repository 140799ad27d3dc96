"""COCO precision and recall, computed by hotcoco."""

from dataclasses import dataclass

import numpy as np
from hotcoco import COCO, COCOeval

from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.structures.boxes import xyxy_to_xywh

AREA_RANGES = ("all", "small", "medium", "large")
IOU_50, IOU_75, IOU_90 = 0, 5, 8  # Indices into the IoU thresholds 0.5, 0.55, ..., 0.95.

# COCO ignores an object whose area is outside the range being scored, and the detection that matches it.
# This implements `difficult`. `iscrowd` would also ignore every detection inside the object.
_IGNORED_AREA = 1e11


@dataclass(frozen=True)
class CocoCurves:
    """The arrays that COCO's metrics average. Entries without ground truth objects are NaN.

    Attributes:
        precision: `(10 IoU thresholds, 101 recall levels, classes, 4 AREA_RANGES)`.
        recall: `(10 IoU thresholds, classes, 4 AREA_RANGES, 3 limits)`, at 1, 10 and `max_detections`.
    """

    precision: np.ndarray
    recall: np.ndarray


def match_with_coco(results: FlattenedResults, class_count: int, max_detections: int) -> COCOeval:
    """Return an evaluator that has matched the boxes. `max_detections` limits each class in each image."""
    ground_truth = results.ground_truth
    detections = results.detections
    coco_ground_truth = COCO.from_arrays(
        [{"id": image, "width": 0, "height": 0} for image in range(results.image_count)],
        [{"id": label, "name": str(label)} for label in range(class_count)],
        results.ground_truth_image_indices,
        ground_truth.labels,
        xyxy_to_xywh(ground_truth.boxes_xyxy),
        area=np.where(ground_truth.difficult, _IGNORED_AREA, ground_truth.area),
        iscrowd=ground_truth.iscrowd,
    )
    rows = np.column_stack(
        [
            results.detection_image_indices,
            xyxy_to_xywh(detections.boxes_xyxy),
            detections.scores,
            detections.labels,
        ]
    )
    evaluator = COCOeval(coco_ground_truth, coco_ground_truth.load_res(rows), "bbox")
    evaluator.params.max_dets = [1, 10, max_detections]
    evaluator.evaluate()
    return evaluator


def compute_coco_curves(results: FlattenedResults, class_count: int, max_detections: int) -> CocoCurves:
    """Run the COCO evaluation."""
    evaluator = match_with_coco(results, class_count, max_detections)
    evaluator.accumulate()
    arrays = evaluator.eval
    assert arrays is not None
    precision = arrays["precision"][..., -1]
    recall = arrays["recall"]
    return CocoCurves(np.where(precision < 0, np.nan, precision), np.where(recall < 0, np.nan, recall))
