"""Runs the models on single images, and caches their outputs."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import BoxLabel, BoxXyxy
from cascade_hqp.teach.caches import ImageCache
from cascade_hqp.teach.retraining import ModelSnapshot
from cascade_hqp.teach.store import Store

if TYPE_CHECKING:
    from cascade_hqp.teach.models import InitialModel, Models


class _CachedDetections(NamedTuple):
    model_version: int
    labels: list[BoxLabel]


class Predictor:
    """Thread-safe. The scores of all cached detections are confidences.

    Args:
        on_change: Called when an image is prepared or gets initial detections.

    Attributes:
        models: None until they have loaded.
        embeddings: A unit vector for each prepared image.
        initial_detections: The detections of `initial_model`.
    """

    def __init__(self, store: Store, on_change: Callable[[], None]) -> None:
        self.models: Models | None = None
        self.initial_model: InitialModel | None = None
        self.embeddings = ImageCache[np.ndarray]()
        self.initial_detections = ImageCache[list[BoxLabel]]()
        self._detections = ImageCache[_CachedDetections]()
        self._store = store
        self._on_change = on_change
        self._lock = threading.Lock()

    def is_pending(self, image_id: str) -> bool:
        """Return whether `prepare_image` has work to do."""
        return image_id not in self.embeddings and image_id not in self._store.read_errors

    def prepare_image(self, image_id: str) -> bool:
        """Compute an image's proposals and features, and return whether they were missing."""
        if not self.is_pending(image_id):
            return False
        assert self.models is not None
        if self._store.check_readable(image_id):
            self.embeddings[image_id] = self.models.prepare_image(self._store.get_path(image_id))
            self._on_change()
        return True

    def encode_window(self, image_id: str, window: BoxXyxy | None) -> None:
        """Run SAM's encoder in advance of a click."""
        assert self.models is not None
        path = self._store.find_path(image_id)
        if path is not None:
            self.models.encode_window(path, window)

    def find_boxes_at_point(self, image_id: str, x: float, y: float, window: BoxXyxy | None) -> list[BoxXyxy]:
        if self.models is None:
            raise InputError("SAM has not loaded yet. Drag a box for now.")
        return self.models.find_boxes_at_point(self._store.get_path(image_id), x, y, window)

    def get_detections(self, image_id: str) -> list[BoxLabel] | None:
        cached = self._detections.get(image_id)
        return None if cached is None else cached.labels

    def is_stale(self, image_id: str, model: ModelSnapshot | None) -> bool:
        """Return whether the cached detections are missing or older than `model`."""
        cached = self._detections.get(image_id)
        return model is not None and (cached is None or cached.model_version < model.version)

    def update_detections(self, image_id: str, model: ModelSnapshot | None) -> list[BoxLabel] | None:
        """Return a prepared image's new detections, or None if the cached ones need no update."""
        if model is None or image_id not in self.embeddings or not self.is_stale(image_id, model):
            return None
        path = self._store.find_path(image_id)
        if path is None:
            return None
        labels = model.detector.detect(path).rescale_scores()
        with self._lock:
            if self.is_stale(image_id, model):  # Another thread may have used a later model meanwhile.
                self._detections[image_id] = _CachedDetections(model.version, labels)
        return labels

    def update_initial_detections(self, image_id: str) -> bool:
        """Run the initial model on a prepared image, and return whether its detections were missing."""
        if (
            self.initial_model is None
            or image_id not in self.embeddings
            or image_id in self.initial_detections
        ):
            return False
        path = self._store.find_path(image_id)
        if path is None:
            return False
        self.initial_detections[image_id] = self.initial_model.detect(path).rescale_scores()
        self._on_change()
        return True
