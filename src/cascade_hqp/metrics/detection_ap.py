"""The scores of `score_detections` as a metric of the `evaluate` library.

`evaluate.load` copies this file and takes its first metric class, so imports stay absolute
and `evaluate.Metric` is not imported by name.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import evaluate
import torch
from datasets import Features, List, Value

from cascade_hqp.metrics.scores import MAX_DETECTIONS, score_detections
from cascade_hqp.structures.boxes import to_box_tensor
from cascade_hqp.structures.detections import Detections, GroundTruth

Row = Mapping[str, Any]

_INPUTS = """
Args:
    predictions: For each image, `boxes` (pixel xyxy), `scores` and `labels`, as
        `post_process_object_detection(threshold=0)` returns them.
    references: For each image, `boxes` (pixel xyxy) and `labels`; optionally `iscrowd`, `difficult`, `area`.
    names: The classes that labels index. By default, their numbers.
    max_detections: COCO's limit for each class in each image.
"""


class DetectionAp(evaluate.Metric):
    """COCO and VOC07 average precision."""

    def _info(self) -> evaluate.MetricInfo:
        floats, integers, flags = List(Value("float32")), List(Value("int64")), List(Value("bool"))
        return evaluate.MetricInfo(
            description="COCO's 12 box metrics and VOC07 11-point AP, overall and for each class.",
            citation="",
            inputs_description=_INPUTS,
            features=Features(
                predictions={"boxes": List(floats), "scores": floats, "labels": integers},
                references={
                    "boxes_xyxy": List(floats),
                    "labels": integers,
                    "iscrowd": flags,
                    "difficult": flags,
                    "area": floats,
                },
            ),
        )

    def add(self, *, prediction: Row, reference: Row) -> None:
        """Add one image."""
        self.add_batch(predictions=[prediction], references=[reference])

    def add_batch(self, *, predictions: Sequence[Row], references: Sequence[Row]) -> None:
        """Add several images."""
        super().add_batch(
            predictions=[
                {key: _to_list(row[key]) for key in ("boxes", "scores", "labels")} for row in predictions
            ],
            references=[_fill_reference_defaults(row) for row in references],
        )

    def _compute(
        self,
        predictions: Sequence[Row],
        references: Sequence[Row],
        names: Sequence[str] | None = None,
        max_detections: int = MAX_DETECTIONS,
    ) -> dict[str, Any]:
        detections = [
            Detections(
                to_box_tensor(row["boxes"]), torch.tensor(row["scores"]), torch.tensor(row["labels"]).long()
            )
            for row in predictions
        ]
        ground_truths = [GroundTruth.from_arrays(**row) for row in references]
        if names is None:
            max_label = max(
                (int(record.labels.max()) for record in detections + ground_truths if len(record)), default=0
            )
            names = [str(label) for label in range(max_label + 1)]
        return score_detections(detections, ground_truths, names, max_detections=max_detections)


def _fill_reference_defaults(reference: Row) -> dict[str, list[Any]]:
    optional = {key: reference.get(key) for key in ("iscrowd", "difficult", "area")}
    ground_truth = GroundTruth.from_arrays(reference["boxes"], reference["labels"], **optional)
    return {key: column.tolist() for key, column in vars(ground_truth).items()}


def _to_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else values
