"""A zero-shot detector that assigns each box exactly one of the requested classes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision import ops
from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

from cascade_hqp.core.devices import Device, get_fastest_dtype, resolve_device
from cascade_hqp.core.errors import translate_model_errors
from cascade_hqp.core.phrases import ClassSpec, parse_class_phrases
from cascade_hqp.detector.base import Detector, reject_proposals
from cascade_hqp.detector.open_vocabulary.grounding_dino import GroundingDinoScorer
from cascade_hqp.detector.open_vocabulary.owl import OwlScorer
from cascade_hqp.io.images import ImageSource, LoadedImage
from cascade_hqp.structures.boxes import cxcywh_to_xyxy, scale_boxes
from cascade_hqp.structures.detections import Detections, OpenVocabularyDetections, Proposals

DEFAULT_MODEL = "google/owlvit-base-patch32"
# The families score on different scales. docs/synthesis.md says where each value comes from.
THRESHOLDS = {"grounding-dino": 0.35, "owlvit": 0.2, "owlv2": 0.3}

_TOP_K = 300
_SAME_CLASS_IOU = 0.5
_DUPLICATE_IOU = 0.85


class OpenVocabularyDetector(Detector):
    """Finds `classes` with a Grounding DINO, OWL-ViT or OWLv2 checkpoint.

    Args:
        dtype: For the OWL family's image tower; by default the fastest on `device`.
    """

    def __init__(
        self,
        name: str,
        classes: ClassSpec,
        *,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        max_detections: int = _TOP_K,
    ) -> None:
        phrases = parse_class_phrases(classes)
        self.name = name
        self.class_names = list(phrases)
        self.phrases = list(phrases.values())
        self.device = resolve_device(device)
        self.max_detections = max(max_detections, _TOP_K)
        with translate_model_errors(name):
            processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
            model = AutoModelForZeroShotObjectDetection.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False
            )
        model.to(self.device)
        self.score_threshold = THRESHOLDS[model.config.model_type]
        self._scorer = (
            GroundingDinoScorer(model, processor, self.phrases)
            if model.config.model_type == "grounding-dino"
            else OwlScorer(model, processor, self.phrases, dtype or get_fastest_dtype(self.device))
        )

    @property
    def detection_limit(self) -> int | None:
        return self.max_detections

    def detect(
        self, images: Sequence[LoadedImage], proposals: Sequence[Proposals] | None
    ) -> list[Detections]:
        reject_proposals(proposals)
        return self.detect_classes(images, [range(len(self.class_names))] * len(images))

    @torch.no_grad()
    def detect_classes(
        self, images: Sequence[ImageSource], labels: Sequence[Sequence[int]]
    ) -> list[Detections]:
        """Detect only each image's `labels`, so that its objects cannot be assigned to other classes."""
        loaded_images = [self.load_input(image) for image in images]
        outputs = (
            self._scorer([loaded_image.image for loaded_image in loaded_images], labels)
            if loaded_images
            else []
        )
        return [
            self._select_detections(loaded_image, *output)
            for loaded_image, output in zip(loaded_images, outputs, strict=True)
        ]

    def _select_detections(
        self, loaded_image: LoadedImage, boxes_cxcywh: Tensor, class_scores: Tensor
    ) -> Detections:
        boxes = scale_boxes(cxcywh_to_xyxy(boxes_cxcywh).clamp(0, 1), loaded_image.width, loaded_image.height)
        has_area = (boxes[:, 2:] - boxes[:, :2] >= 1).all(dim=1)
        scores, labels = class_scores.max(dim=1)
        detections = OpenVocabularyDetections(boxes, scores, labels, class_scores)
        detections = detections[has_area & (scores > 0)].apply_nms(_SAME_CLASS_IOU)
        # Two queries or prompts can assign two classes to one object. Keep the higher score.
        return detections[
            ops.nms(detections.boxes_xyxy, detections.scores, _DUPLICATE_IOU)[: self.max_detections]
        ]
