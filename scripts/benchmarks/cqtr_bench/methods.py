"""The rows of the tables. Each runs its passes once, and gives one result for each of its variants."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from sahi.models.huggingface import HuggingfaceDetectionModel
from sahi.predict import POSTPROCESS_NAME_TO_CLASS, get_sliced_prediction

from cascade_hqp.detector.cqtr.detector import CqtrDetector
from cascade_hqp.detector.cqtr.settings import CqtrSettings
from cascade_hqp.detector.cqtr.tracer import Tracer
from cascade_hqp.structures.boxes import to_box_tensor
from cascade_hqp.structures.detections import Detections

Variant = dict[str, Any]


def build_parameter_grid(**choices: Sequence[Any]) -> list[Variant]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


@dataclass(frozen=True)
class CqtrMethod:
    """`CqtrDetector` with `settings`. Variants change only how its views are merged."""

    name: str
    settings: CqtrSettings
    variants: Sequence[Variant] = ({},)
    calibrated: bool = False

    def detect(
        self, tracer: Tracer, images: Sequence[Image.Image], variants: Sequence[Variant]
    ) -> list[list[Detections]]:
        detector = CqtrDetector(tracer.detector, settings=self.settings)
        detector.tracer = tracer
        traced = [detector.trace_image(image) for image in images]
        results = []
        for variant in variants:
            detector.settings = replace(self.settings, **variant)
            results.append([detector.merge_traces(views) for views in traced])
        return results

    def with_calibrated_correction(self, tracer: Tracer, images: Sequence[Image.Image]) -> "CqtrMethod":
        """Return the method with the correction that calibrating on `images` chooses, if it calibrates."""
        if not self.calibrated:
            return self
        detector = CqtrDetector(tracer.detector, settings=self.settings)
        detector.tracer = tracer
        route = detector.calibrate(images).route
        return replace(
            self, name=f"{self.name} (to {route})", settings=replace(self.settings, correction=route)
        )


@dataclass(frozen=True)
class SahiMethod:
    """SAHI's sliced inference, with its default overlap and whole-image pass. Variants are its merges."""

    slice_size: int
    variants: Sequence[Variant] = (
        *build_parameter_grid(merge=["NMS"], metric=["IOU", "IOS"], overlap=[0.5, 0.7, 0.9]),
        *build_parameter_grid(merge=["GREEDYNMM"], metric=["IOU", "IOS"], overlap=[0.5, 0.7]),
    )

    @property
    def name(self) -> str:
        return f"SAHI, {self.slice_size} px slices"

    def detect(
        self, tracer: Tracer, images: Sequence[Image.Image], variants: Sequence[Variant]
    ) -> list[list[Detections]]:
        model = _SahiModel(tracer)
        # No overlap is above 1, so this keeps every box and the variants can share one sliced run.
        options = {"postprocess_type": "NMS", "postprocess_match_threshold": 1.1, "verbose": 0}
        options |= {"slice_height": self.slice_size, "slice_width": self.slice_size}
        sliced = [
            get_sliced_prediction(image, model, force_postprocess_type=True, **options) for image in images
        ]
        merges = [
            POSTPROCESS_NAME_TO_CLASS[variant["merge"]](
                variant["overlap"], variant["metric"], class_agnostic=False
            )
            for variant in variants
        ]
        return [
            [_to_detections(merge(result.object_prediction_list)) for result in sliced] for merge in merges
        ]


class _SahiModel(HuggingfaceDetectionModel):
    """SAHI's own wrapper with no score threshold, running the same fast, cached passes as the other rows."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(
            model=tracer.detector.model,
            processor=tracer.detector.image_processor,
            confidence_threshold=0.0,
            device="cpu",
        )
        self.tracer = tracer

    def perform_inference(self, image: list[np.ndarray] | np.ndarray) -> None:
        (array,) = image if isinstance(image, list) else [image]
        logits, boxes = self.tracer.run_model(self.tracer.detector.preprocess(Image.fromarray(array)))
        self._original_shapes = [array.shape]
        self._original_predictions = SimpleNamespace(logits=logits[-1:], pred_boxes=boxes[-1:])


def _to_detections(predictions: Sequence[Any]) -> Detections:
    detections = Detections(
        to_box_tensor([prediction.bbox.to_xyxy() for prediction in predictions]),
        torch.tensor([prediction.score.value for prediction in predictions]),
        torch.tensor([prediction.category.id for prediction in predictions], dtype=torch.long),
    )
    return detections.sort_by_score()
