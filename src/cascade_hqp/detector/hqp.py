"""Cascade HQP-DETR or the nano model as a `Detector`."""

from collections.abc import Sequence
from typing import Any

import torch

from cascade_hqp.core.devices import get_fastest_dtype
from cascade_hqp.detector.transformers_detector import TransformersDetector
from cascade_hqp.io.images import ImageSource, LoadedImage
from cascade_hqp.model.inference import detect_objects, get_batch_size, load_inference_input
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.processing.postprocessing import TOP_K
from cascade_hqp.proposals.settings import ProposalSettings
from cascade_hqp.structures.detections import Detections, Proposals


class HqpDetector(TransformersDetector):
    """One of our models. They keep their box arithmetic in float32, so `dtype` is by default the device's fastest."""

    def __init__(
        self,
        model: Any,
        image_processor: CascadeHqpImageProcessor,
        *,
        dtype: torch.dtype | None = None,
        max_detections: int = TOP_K,
    ) -> None:
        super().__init__(
            model,
            image_processor.to(model.device),
            dtype=dtype or get_fastest_dtype(model.device),
            max_detections=max(max_detections, TOP_K),
        )

    @property
    def detection_limit(self) -> int | None:
        return self.max_detections

    @property
    def default_batch_size(self) -> int:
        if self.image_processor.zoom > 1:  # Images are opened at full size, and their tiles fill the batches.
            return super().default_batch_size
        return max(get_batch_size(self.model, self.image_processor), super().default_batch_size)

    @property
    def proposal_settings(self) -> ProposalSettings | None:
        return self.image_processor.proposal_settings if self.image_processor.use_sam else None

    def load_input(self, source: ImageSource) -> LoadedImage:
        return load_inference_input(self.model, self.image_processor, source)

    def generate_proposals(self, images: Sequence[LoadedImage]) -> list[Proposals] | None:
        return self.image_processor.generate_proposals(images) if self.image_processor.use_sam else None

    def confident(self, detections: Detections, threshold: float | None = None) -> Detections:
        return self.image_processor.filter_by_score(detections, self.resolve_threshold(threshold))

    def detect(
        self, images: Sequence[LoadedImage], proposals: Sequence[Proposals] | None
    ) -> list[Detections]:
        return detect_objects(
            self.model, self.image_processor, images, proposals, dtype=self.dtype, top_k=self.max_detections
        )

    def detect_with_min_score(self, images: Sequence[LoadedImage], min_score: float) -> list[Detections]:
        return detect_objects(
            self.model,
            self.image_processor,
            images,
            dtype=self.dtype,
            top_k=self.max_detections,
            min_score=min_score,
        )
