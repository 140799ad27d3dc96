"""Adapts the trainer, SAM and the initial model to the project's records and class ids."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig

from cascade_hqp.core.errors import InputError, translate_model_errors
from cascade_hqp.data.classes import match_classes
from cascade_hqp.data.formats.project import BoxLabel, BoxXyxy, ImageRecord, group_frames
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.detector import Detector
from cascade_hqp.detector.loading import STARTER, is_open_vocabulary
from cascade_hqp.detector.onnx import is_exported
from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.structures.detections import Detections, GroundTruth
from cascade_hqp.teach.classes import get_class_ids
from cascade_hqp.teach.crop_embedder import CropEmbedder
from cascade_hqp.teach.store import Store
from cascade_hqp.teach.suggestions import Predictions, find_nesting_classes, round_model_score
from cascade_hqp.teach.thresholds import find_threshold_factor
from cascade_hqp.training import incremental

_MAX_CACHED_EMBEDDINGS = 4
# An uncalibrated fit gives the other objects in its image low scores.
_UNCALIBRATED_THRESHOLD_FACTOR = 0.7
_MAX_SCORE_THRESHOLD = 0.95
# With tiles, held-out detections are slow, so the threshold is tuned again only after this much growth.
_RETUNING_GROWTH = 1.25


@dataclass(frozen=True)
class ProjectDetector:
    """A fitted kernel head. `classes` has the project's class id for each of the trainer's label indices."""

    fit: incremental.FittedDetector
    classes: Sequence[int]
    threshold_factor: float

    @property
    def score_threshold(self) -> float:
        """The threshold of the suggestions. The saved checkpoint keeps the one that maximises F1."""
        factor = self.threshold_factor if self.fit.is_calibrated else _UNCALIBRATED_THRESHOLD_FACTOR
        return min(factor * self.fit.score_threshold, _MAX_SCORE_THRESHOLD)

    def detect(self, image: Path) -> Predictions:
        return self._convert_detections(self.fit.detect(image))

    @property
    def held_out_predictions(self) -> list[Predictions | None]:
        """The cross-validated detections of each training image, or None if it was not held out."""
        return [
            None if result is None else self._convert_detections(result)
            for result in self.fit.held_out_detections
        ]

    @property
    def scores(self) -> Mapping[str, Any] | None:
        return self.fit.scores

    def save(self, directory: Path) -> None:
        self.fit.save(directory)

    def _convert_detections(self, detections: Detections) -> Predictions:
        return Predictions(convert_to_labels(detections, self.classes), self.score_threshold)


def is_trainable_checkpoint(model: str) -> bool:
    """Return whether training must start from `model`. Any other detector only gives the first suggestions.

    Raises:
        InputError: If `model` is missing or its config is unreadable.
    """
    if model == STARTER or is_exported(Path(model)):
        return False
    with translate_model_errors(model):
        return isinstance(AutoConfig.from_pretrained(model, trust_remote_code=False), CascadeHqpConfig)


class Models:
    """Any thread may call any method, but only one at a time may call `fit_detector`.

    Args:
        model: If it is a checkpoint of ours, training starts from it and not from the base model.
    """

    def __init__(self, model: str | None, device: str | None) -> None:
        init = model if model is not None and is_trainable_checkpoint(model) else "base"
        self._trainer = incremental.IncrementalTrainer(init, device)
        # Transformers patches globals while it loads a model, so SAM must not load beside the first model.
        _ = self._trainer.proposer.sam
        self._embed_window = lru_cache(_MAX_CACHED_EMBEDDINGS)(self._trainer.proposer.embed)
        self._crop_embedder = CropEmbedder(init, self._trainer.proposer.device)
        self._threshold_factor = 1.0
        self._tuned_image_count = 0

    def prepare_image(self, image: Path) -> np.ndarray:
        """Compute and cache all that training and inference need, and return a unit vector for the image."""
        self._trainer.precompute_features(image)
        return self._trainer.embed_image(image).float().numpy(force=True)

    def fit_detector(
        self, examples: Sequence[tuple[Path, ImageRecord]], names: Mapping[int, str]
    ) -> ProjectDetector:
        label_indices = {id_: label for label, id_ in enumerate(names)}
        groups = group_frames(image_record for _, image_record in examples)
        training_images = [
            incremental.LabeledImage(
                image,
                GroundTruth.from_arrays(
                    [box.xyxy for box in image_record.boxes],
                    [label_indices[box.category] for box in image_record.boxes],
                    iscrowd=[box.iscrowd for box in image_record.boxes],
                    difficult=[box.difficult for box in image_record.boxes],
                ),
                is_complete=image_record.confirmed,
                group=groups[image_record.frame] if image_record.frame else None,
            )
            for image, image_record in examples
        ]
        fit = self._trainer.fit_detector(training_images, list(names.values()))
        detector = ProjectDetector(fit, list(names), self._threshold_factor)
        confirmed_count = sum(image.is_complete for image in training_images)
        if confirmed_count > _RETUNING_GROWTH * self._tuned_image_count:
            self._threshold_factor = _tune_threshold(detector, [image for _, image in examples])
            self._tuned_image_count = confirmed_count
        return replace(detector, threshold_factor=self._threshold_factor)

    def embed_boxes(self, image: Path, boxes: Sequence[BoxXyxy]) -> np.ndarray:
        return self._crop_embedder.embed_boxes(image, boxes)

    def encode_window(self, image: Path, window: BoxXyxy | None) -> None:
        """Run SAM's encoder on an image, or on the `window` of it that is on screen, ahead of any click."""
        self._embed_window(image, window)

    def find_boxes_at_point(self, image: Path, x: float, y: float, window: BoxXyxy | None) -> list[BoxXyxy]:
        """Return SAM's candidate boxes for a click, such as a person, their coat and its pocket, best first."""
        return self._embed_window(image, window).boxes_at(x, y).boxes_xyxy.tolist()


class InitialModel:
    """A pretrained detector, which suggests each class until enough of it has been confirmed.

    Args:
        model: Any detector. By default, an open-vocabulary one.
        phrases: What an open-vocabulary model looks for. By default, the project's classes.
    """

    def __init__(
        self, store: Store, model: str | None, phrases: Mapping[str, str], device: str | None
    ) -> None:
        if model is None or is_open_vocabulary(model):
            requested_classes = phrases or list(store.manifest.names.values()) or None
            self._detector = Detector.from_pretrained(model, device, classes=requested_classes)
        else:
            self._detector = Detector.from_pretrained(model, device)
        names = self._detector.class_names
        if not store.manifest.classes:
            store.declare_classes(names)
        class_ids = get_class_ids(store.manifest)
        matches = match_classes(names, list(class_ids))
        self._classes = [None if match is None else list(class_ids.values())[match] for match in matches]
        # A checkpoint without a class in common is still of use as the starting checkpoint.
        if all(match is None for match in matches) and not (model and is_trainable_checkpoint(model)):
            raise InputError(
                f"'{model}' finds none of the project's classes, only {format_truncated_list(names)}."
            )

    def detect(self, image: Path) -> Predictions:
        (detections,) = self._detector(image)
        return Predictions(convert_to_labels(detections, self._classes), self._detector.score_threshold)


def _tune_threshold(detector: ProjectDetector, images: Sequence[ImageRecord]) -> float:
    """Return the `threshold_factor` that minimises the corrections on the held-out ones of the training `images`."""
    held_out_images, detections = [], []
    for image, predictions in zip(images, detector.held_out_predictions, strict=True):
        if predictions is not None:
            held_out_images.append(image)
            detections.append(predictions.labels)
    nesting_classes = find_nesting_classes(images)
    return find_threshold_factor(held_out_images, detections, detector.fit.score_threshold, nesting_classes)


def convert_to_labels(detections: Detections, classes: Sequence[int | None]) -> list[BoxLabel]:
    labels = []
    rows = zip(
        detections.boxes_xyxy.tolist(), detections.labels.tolist(), detections.scores.tolist(), strict=True
    )
    for box, label, score in rows:
        xyxy = tuple(round(value, 2) for value in box)
        left, top, right, bottom = xyxy
        category = classes[label]
        if category is not None and right > left and bottom > top:
            # Two tabs that accept one suggestion then make one box.
            id_ = hashlib.sha256(repr((xyxy, category)).encode()).hexdigest()[:12]
            labels.append(BoxLabel(id=id_, xyxy=xyxy, category=category, score=round_model_score(score)))
    return labels
