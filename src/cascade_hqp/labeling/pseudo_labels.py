"""Pseudo-label candidates from any detector."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torchvision import ops

from cascade_hqp.core.devices import Device
from cascade_hqp.core.errors import InputError
from cascade_hqp.core.phrases import ClassSpec, parse_class_phrases
from cascade_hqp.detector.base import Detector
from cascade_hqp.detector.loading import is_open_vocabulary
from cascade_hqp.io.caches import compute_content_digest
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.labeling.selection import IN_DOMAIN_PEAK_SCORE, LabelCandidates, ThresholdSelector
from cascade_hqp.labeling.verifier import DEFAULT_VERIFIER, ClassVerifier
from cascade_hqp.structures.detections import Detections, OpenVocabularyDetections

AnnotatorSource = str | PathLike[str] | Detector

_DUPLICATE_IOU = 0.85
# The verifier runs one forward pass per box, so it is limited to boxes near the image's maximum score.
_MAX_VERIFIED_BOXES = 24
_VERIFY_FRACTION_OF_MAX_SCORE = 0.25
_VERIFY_FRACTION_OF_THRESHOLD = 0.125


def load_annotator_detector(
    model: AnnotatorSource | None, classes: ClassSpec | None, device: Device | None
) -> Detector:
    """Load `model`, by default OWL-ViT. Only an open-vocabulary model is given the `classes`."""
    if isinstance(model, Detector):
        return model
    if model is None and classes is None:
        raise InputError("Name what to look for, as in --classes cat,dog, or give a trained --annotator.")
    is_closed_set = model is not None and classes is not None and not is_open_vocabulary(model)
    return Detector.from_pretrained(model, device, classes=None if is_closed_set else classes)


class Annotator:
    """Finds candidate labels, with a detector and, if that is an open-vocabulary one, a verifier.

    Args:
        classes: The prompts of an open-vocabulary model, or the subset of a trained model's classes to keep.
        threshold: Keep exactly the boxes with at least this score, without verification.
        verifier: A SigLIP model, or `None` to disable verification.
    """

    def __init__(
        self,
        model: AnnotatorSource | None,
        classes: ClassSpec | None,
        *,
        threshold: float | None = None,
        verifier: str | None = DEFAULT_VERIFIER,
        device: Device | None = None,
    ) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"The threshold must be from 0 to 1, got {threshold}.")
        requested_classes = None if classes is None else parse_class_phrases(classes)
        detector = load_annotator_detector(model, requested_classes, device)
        self.detector = detector
        self.class_names = list(requested_classes or detector.class_names)
        self._detector_labels = (
            _find_detector_labels(detector, requested_classes)
            if requested_classes
            else list(range(len(self.class_names)))
        )
        self.phrases = [(detector.phrases or detector.class_names)[label] for label in self._detector_labels]
        self.selector = ThresholdSelector(
            len(self.class_names),
            detector.score_threshold if threshold is None else threshold,
            fixed=threshold is not None,
            # A saved threshold was calibrated in training, so it indicates the model's score range.
            in_domain_peak_score=min(2 * (detector.saved_threshold or 1), IN_DOMAIN_PEAK_SCORE),
        )
        # Only open-vocabulary detectors are verified: a trained one classifies more accurately than SigLIP.
        is_verified = detector.phrases and threshold is None and str(verifier).lower() != "none"
        self._verifier = _load_verifier(str(verifier), self.phrases, detector.device) if is_verified else None
        self.models = {"Boxes": detector.name, "Classes checked": verifier if self._verifier else None}

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that determine the labels, as JSON values."""
        return {
            "classes": list(zip(self.class_names, self.phrases, strict=True)),
            "annotator": _compute_model_id(self.detector.name),
            "detector": [type(self.detector).__name__, getattr(self.detector, "tile_size", None)],
            "threshold": self.selector.threshold if self.selector.fixed else None,
            "verifier": _compute_model_id(self.models["Classes checked"]),
        }

    def describe_selection(self) -> str:
        """Describe the label selection for the dataset card."""
        if self.selector.fixed:
            return f"Boxes that scored at least {self.selector.threshold} were kept."
        return (
            "Each class's threshold was chosen from its scores in these images. Boxes in `ignore_regions` "
            "are doubtful: train on them neither as objects nor as background."
        )

    def __call__(
        self, images: Sequence[LoadedImage], requested_labels: Sequence[Sequence[int]] | None = None
    ) -> list[LabelCandidates]:
        """Annotate one batch. `requested_labels` lists, for each image, the classes to look for; by default all."""
        requested_labels = requested_labels or [range(len(self.class_names))] * len(images)
        detector_labels = [[self._detector_labels[label] for label in labels] for labels in requested_labels]
        detections = self.detector.detect_classes(images, detector_labels)
        return list(map(self._create_candidates, images, detections, map(len, requested_labels)))

    def _create_candidates(
        self, image: LoadedImage, detections: Detections, requested_class_count: int
    ) -> LabelCandidates:
        has_area = (detections.boxes_xyxy[:, 2:] - detections.boxes_xyxy[:, :2] >= 1).all(dim=1)
        detections = detections[has_area & (detections.scores >= self.selector.min_score)]
        # A DETR query yields one detection per likely class. Keep the class with the highest score.
        detections = detections[ops.nms(detections.boxes_xyxy, detections.scores, _DUPLICATE_IOU)]
        labels = (detections.labels[:, None] == torch.tensor(self._detector_labels)).long().argmax(dim=1)
        detections = replace(detections, labels=labels)
        if not (self._verifier and isinstance(detections, OpenVocabularyDetections) and len(detections)):
            return LabelCandidates(detections, torch.empty(0), torch.empty(0))
        min_score = max(
            _VERIFY_FRACTION_OF_MAX_SCORE * float(detections.scores[0]),
            _VERIFY_FRACTION_OF_THRESHOLD * self.selector.threshold,
        )
        # With one requested class, the verifier only confirms its presence, so the top box suffices.
        to_verify = detections[detections.scores >= min_score][
            : _MAX_VERIFIED_BOXES if requested_class_count > 1 else 1
        ]
        return LabelCandidates(
            detections,
            to_verify.class_scores[:, self._detector_labels],
            self._verifier(image, to_verify.boxes_xyxy),
        )


def _find_detector_labels(detector: Detector, phrases: dict[str, str]) -> list[int]:
    """Return the detector's label for each class, matched by name or else by phrase."""
    labels_by_name = {name.casefold(): label for label, name in enumerate(detector.class_names)}
    labels = [
        labels_by_name.get(name.casefold(), labels_by_name.get(phrase.casefold(), -1))
        for name, phrase in phrases.items()
    ]
    for name, label in zip(phrases, labels, strict=True):
        if label < 0 or labels.count(label) > 1:
            raise InputError(
                f"The annotator has no class of its own for '{name}'. It knows {', '.join(detector.class_names)}. "
                "Choose among those, or use an open-vocabulary annotator."
            )
    return labels


def _load_verifier(name: str, phrases: Sequence[str], device: torch.device) -> ClassVerifier:
    try:
        return ClassVerifier(name, phrases, device)
    except InputError as error:
        raise InputError(
            f"{error}\nThis model is the verifier. To accept less accurate labels without one, "
            "pass --verifier none."
        ) from error


def _compute_model_id(name: str | None) -> str | None:
    """Return a Hub name unchanged, or a content digest for a local model, which may be moved or retrained."""
    if name is None or not Path(name).exists():
        return name
    if Path(name).is_file():
        return compute_content_digest([Path(name)])[:16]
    patterns = ("config.json", "*.safetensors", "*.bin", "*.onnx")
    paths = [path for pattern in patterns for path in sorted(Path(name).glob(pattern))]
    return compute_content_digest(paths)[:16]
