"""Any object detector of Transformers."""

import inspect
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from cascade_hqp.core.devices import autocast
from cascade_hqp.detector.base import Detector, reject_proposals
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.metrics.scores import MAX_DETECTIONS
from cascade_hqp.structures.detections import Detections, Proposals
from cascade_hqp.structures.views import Size

_MAX_ASPECT_RATIO = 100


class TransformersDetector(Detector):
    """A model and its image processor, whose own post-processing turns logits into scores.

    Args:
        model: An object detector, on the device where it should run.
        dtype: The precision of matrix products. By default float32, since half precision shifts boxes.
        max_detections: Raises the limit of a processor that keeps only its top k boxes.
    """

    def __init__(
        self,
        model: Any,
        image_processor: Any,
        *,
        dtype: torch.dtype | None = None,
        max_detections: int = MAX_DETECTIONS,
    ) -> None:
        self.model = model.eval()
        self.image_processor = image_processor
        self.dtype = dtype or torch.float32
        self.max_detections = max_detections
        self.device = model.device
        self.name = model.config.name_or_path or None
        id2label = model.config.id2label
        self.class_names = [id2label.get(label, f"LABEL_{label}") for label in range(max(id2label) + 1)]
        self.saved_threshold = getattr(model.config, "score_threshold", None)
        if self.saved_threshold is not None:
            self.score_threshold = self.saved_threshold

    @property
    def category_ids(self) -> list[int]:
        saved_ids = getattr(self.model.config, "category_ids", None)
        # Ids left over from before a change of classes would be wrong.
        return saved_ids if saved_ids and len(saved_ids) == len(self.class_names) else super().category_ids

    @property
    def detection_limit(self) -> int | None:
        post_process = self.image_processor.post_process_object_detection
        top_k = inspect.signature(post_process).parameters.get("top_k")
        # A processor whose `top_k` has no default keeps a detection for each query.
        query_count = getattr(self.model.config, "num_queries", 0)
        return max(top_k.default or query_count, self.max_detections) if top_k else None

    def detect(
        self, images: Sequence[LoadedImage], proposals: Sequence[Proposals] | None
    ) -> list[Detections]:
        reject_proposals(proposals)
        inputs = [self.preprocess(image.image) for image in images]
        # Only inputs of equal size share a batch, because padding changes a stock DETR's result.
        groups = defaultdict(list)
        for index, image_inputs in enumerate(inputs):
            groups[image_inputs["pixel_values"].shape].append(index)
        detections_by_index: dict[int, Detections] = {}
        for group in groups.values():
            batch = {key: torch.cat([inputs[index][key] for index in group]) for key in inputs[group[0]]}
            detections_by_index.update(
                zip(group, self._run_batch(batch, [images[index] for index in group]), strict=True)
            )
        return [detections_by_index[index] for index in range(len(images))]

    def preprocess(self, image: Image.Image, **options: Any) -> Mapping[str, Tensor]:
        """Return the model's inputs for one image. `options` go to the processor."""
        min_size = math.ceil(max(image.size) / _MAX_ASPECT_RATIO)
        if min(image.size) < min_size:  # The processor would resize its short side to 0 pixels.
            image = image.resize((max(image.width, min_size), max(image.height, min_size)))
        return self.image_processor(images=image, return_tensors="pt", **options)

    def _run_batch(self, inputs: Mapping[str, Tensor], images: Sequence[LoadedImage]) -> list[Detections]:
        device = self.model.device
        batch = {key: value.to(device) for key, value in inputs.items()}
        batch["pixel_values"] = batch["pixel_values"].to(self.model.dtype)
        with autocast(device, self.dtype):
            outputs = self.model(**batch)
        outputs["logits"] = outputs["logits"].float()
        outputs["pred_boxes"] = outputs["pred_boxes"].float()
        sizes = [(image.width, image.height) for image in images]
        results = self.post_process(outputs, sizes)
        return [detections.clip_to_image(*size) for detections, size in zip(results, sizes, strict=True)]

    def post_process(self, outputs: Any, sizes: Sequence[Size]) -> list[Detections]:
        """Convert the model's `outputs` to detections, for images of `sizes` `(width, height)`."""
        post_process = self.image_processor.post_process_object_detection
        top_k = inspect.signature(post_process).parameters.get("top_k")
        query_count = outputs["logits"].shape[1]  # The limit of a processor whose `top_k` has no default.
        top_k_option = {"top_k": max(top_k.default or query_count, self.max_detections)} if top_k else {}
        results = post_process(
            outputs, threshold=0.0, target_sizes=[size[::-1] for size in sizes], **top_k_option
        )
        return [
            Detections(
                result["boxes"].float().cpu(), result["scores"].float().cpu(), result["labels"].long().cpu()
            ).sort_by_score()
            for result in results
        ]
