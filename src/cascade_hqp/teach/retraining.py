"""Keeps the fitted detectors and the checkpoint up to date with the labels."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

from cascade_hqp.data.formats.project import BoxLabel
from cascade_hqp.teach.checkpoints import save_checkpoint
from cascade_hqp.teach.store import Store
from cascade_hqp.teach.work_queue import WorkQueue

if TYPE_CHECKING:
    from cascade_hqp.teach.models import Models, ProjectDetector

# A checkpoint is large, so saving is debounced, up to a maximum interval.
_DEBOUNCE_SECONDS = 3.0
_MAX_SAVE_INTERVAL_SECONDS = 60.0


@dataclass(frozen=True)
class TrainingSnapshot:
    """All the input of a fit: the classes, and each image's boxes and whether it is confirmed."""

    names: Mapping[int, str]
    class_id_map: Mapping[int, int]
    images: Mapping[str, tuple[tuple[BoxLabel, ...], bool]]

    @classmethod
    def from_store(cls, store: Store, image_ids: Sequence[str]) -> TrainingSnapshot:
        manifest = store.manifest
        images = {id_: (store.images[id_].boxes, store.images[id_].confirmed) for id_ in sorted(image_ids)}
        return cls(manifest.names, manifest.class_id_map, images)

    @property
    def has_boxes(self) -> bool:
        return any(box.category in self.class_id_map for boxes, _ in self.images.values() for box in boxes)


@dataclass(frozen=True)
class ModelSnapshot:
    """A detector and what it was fitted to. A later fit has a higher `version`."""

    version: int
    training: TrainingSnapshot
    detector: ProjectDetector

    @property
    def ap50(self) -> float | None:
        """The cross-validated score, or None if no image could be held out."""
        return self.detector.scores["ap50"] if self.detector.scores else None

    @property
    def ap50_by_class(self) -> dict[int, float]:
        scores = self.detector.scores["per_class"] if self.detector.scores else {}
        values = {
            class_id: scores.get(name, {}).get("ap50") for class_id, name in self.training.names.items()
        }
        return {class_id: ap50 for class_id, ap50 in values.items() if ap50 is not None}


class RetrainingScheduler:
    """Holds two models, which are the same while there is no draft.

    Args:
        on_confirmed_fit: Called with each new `confirmed_model`.

    Attributes:
        live_model: Fitted to confirmed images and drafts. It makes the suggestions.
        confirmed_model: Fitted to confirmed images only. It is scored and saved, and does the auto-labelling.
    """

    def __init__(self, store: Store, on_confirmed_fit: Callable[[ModelSnapshot], None]) -> None:
        self.live_model: ModelSnapshot | None = None
        self.confirmed_model: ModelSnapshot | None = None
        self.is_fitting = False
        self._store = store
        self._on_confirmed_fit = on_confirmed_fit
        self._saved_training: TrainingSnapshot | None = None
        self._fit_lock = threading.Lock()
        self._save_lock = threading.Lock()
        self._versions = count(1)
        self._changed_at = self._saved_at = time.monotonic()

    def is_saved(self, queue: WorkQueue) -> bool:
        return self._saved_training == TrainingSnapshot.from_store(self._store, queue.examples)

    def is_idle(self) -> bool:
        return time.monotonic() - self._changed_at > _DEBOUNCE_SECONDS

    def is_live_model_stale(self, queue: WorkQueue, prepared_ids: Container[str]) -> bool:
        _, live_training, is_preparing = self._create_snapshots(queue, prepared_ids)
        return _needs_refit(self.live_model, live_training, is_preparing)

    def get_current_model(self, queue: WorkQueue) -> ModelSnapshot | None:
        """Return `confirmed_model` if it was fitted to all of `queue.examples` as they are now."""
        model = self.confirmed_model
        if model is None or model.training != TrainingSnapshot.from_store(self._store, queue.examples):
            return None
        return model

    def refit_model(
        self, models: Models, queue: WorkQueue, prepared_ids: Container[str], *, force: bool = False
    ) -> bool:
        """Refit one stale model to the prepared images, and return whether there was one."""
        with self._fit_lock:
            confirmed_training, live_training, is_preparing = self._create_snapshots(queue, prepared_ids)
            if _needs_refit(self.live_model, live_training, is_preparing):
                self.live_model = self._fit_model(models, live_training)
                self._changed_at = time.monotonic()
                return True
            # A second fit is debounced, so that it does not delay the response to a correction.
            is_due = force or confirmed_training == live_training or self.is_idle()
            if is_due and _needs_refit(self.confirmed_model, confirmed_training, is_preparing):
                self.confirmed_model = self._fit_model(models, confirmed_training)
                if self.confirmed_model:
                    self._on_confirmed_fit(self.confirmed_model)
                return True
            return False

    def save_model(self, queue: WorkQueue, *, force: bool = False) -> bool:
        """Write the checkpoint if it is stale and a current model exists, and return whether it was written."""
        is_overdue = time.monotonic() - self._saved_at > _MAX_SAVE_INTERVAL_SECONDS
        if not (force or is_overdue or self.is_idle()):
            return False
        with self._save_lock:
            model = self.get_current_model(queue)
            if model is None or model.training == self._saved_training:
                return False
            save_checkpoint(self._store, model.detector.save)
            self._saved_training = model.training
            self._saved_at = time.monotonic()
            return True

    def _create_snapshots(
        self, queue: WorkQueue, prepared_ids: Container[str]
    ) -> tuple[TrainingSnapshot, TrainingSnapshot, bool]:
        """Return the input of the confirmed and the live model, and whether examples are still unprepared."""
        examples = [image_id for image_id in queue.examples if image_id in prepared_ids]
        drafts = [image_id for image_id in queue.drafts if image_id in prepared_ids]
        confirmed_training = TrainingSnapshot.from_store(self._store, examples)
        live_training = TrainingSnapshot.from_store(self._store, examples + drafts)
        return confirmed_training, live_training, len(examples) < len(queue.examples)

    def _fit_model(self, models: Models, training: TrainingSnapshot) -> ModelSnapshot | None:
        if not training.has_boxes:
            return None
        for model in (self.live_model, self.confirmed_model):
            if model and model.training == training:
                return model
        examples = []
        for image_id, (boxes, confirmed) in training.images.items():
            image = self._store.images[image_id].model_copy(update={"boxes": boxes, "confirmed": confirmed})
            with self._store.read_image(image_id) as path:
                examples.append((path, image.remap_classes(training.class_id_map)))
        self.is_fitting = True
        try:
            return ModelSnapshot(
                next(self._versions), training, models.fit_detector(examples, training.names)
            )
        finally:
            self.is_fitting = False


def _needs_refit(model: ModelSnapshot | None, requested: TrainingSnapshot, is_preparing: bool) -> bool:
    if model is None:
        return requested.has_boxes
    fitted = model.training
    if is_preparing and fitted.names == requested.names and len(requested.images) < 2 * len(fitted.images):
        # While a dataset is being prepared, a refit after each image would take quadratic time.
        return any(
            fitted.images.get(image_id) != (boxes, confirmed)
            for image_id, (boxes, confirmed) in requested.images.items()
            if image_id in fitted.images or not confirmed
        )
    return fitted != requested
