"""Connects the store to the models, and answers the page's questions about them. No edit waits for it."""

import threading
from typing import NamedTuple

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import BoxLabel, ImageRecord, remap_label_classes
from cascade_hqp.teach.auto_labeling import AutoLabeler
from cascade_hqp.teach.inference import Predictor
from cascade_hqp.teach.retraining import ModelSnapshot, RetrainingScheduler
from cascade_hqp.teach.review import LabelReview
from cascade_hqp.teach.selection import ImageSelector
from cascade_hqp.teach.store import Store
from cascade_hqp.teach.suggestions import DEFAULT_CONFIDENCE, Predictions, filter_suggestions
from cascade_hqp.teach.workers import Workers

_MAX_IMAGES_TO_PREPARE_IN_REQUEST = 5


class _ReviewState(NamedTuple):
    """The input of a label check: a model with its training images, and the boxes of the other images."""

    model_version: int
    audited_boxes: dict[str, tuple[BoxLabel, ...]]


class SuggestionService:
    """Owns the components that run the models. `BackgroundTasks` schedules their work.

    Attributes:
        revision: Incremented whenever an image's suggestions may have changed.
    """

    def __init__(self, store: Store, workers: Workers) -> None:
        self.store = store
        self.workers = workers
        self.predictor = Predictor(store, self.notify_change)
        self.selector = ImageSelector(store, self.predictor)
        self.retraining = RetrainingScheduler(store, self._record_fit)
        self.review = LabelReview(store)
        self.auto_labeler = AutoLabeler(store)
        self.revision = 0
        self._reviewed_state: _ReviewState | None = None
        self._lock = threading.Lock()

    def notify_change(self) -> None:
        with self._lock:
            self.revision += 1
        self.workers.wake_all()

    def get_suggestions(self, image_id: str) -> list[BoxLabel]:
        """Return an image's suggestions from the cached detections, without running a model."""
        image = self.store.get_resolved_image(image_id)
        if image.confirmed:
            candidates = list(self.review.get_issues(image_id).missing)
        else:
            if image.predicted:
                candidates = _rescale_model_labels(image)
            else:
                candidates = self.predictor.initial_detections.get(image_id) or []
            detections = self.predictor.get_detections(image_id) if self.retraining.live_model else None
            if detections is not None:
                established = self.selector.queue.established_classes
                candidates = detections + [label for label in candidates if label.category not in established]
        resolved = remap_label_classes(candidates, self.store.manifest.class_id_map)
        return filter_suggestions(image, resolved, self.selector.queue.nesting_classes)

    def find_model_label_ids(self, image_id: str, suggestions: list[BoxLabel]) -> list[str]:
        """Return the ids of the `suggestions` that stand for the image's stored model labels."""
        image = self.store.get_resolved_image(image_id)
        model_labels = [label for label in image.labels if label.score is not None and not label.iscrowd]
        established = self.selector.queue.established_classes
        provisional = [label for label in model_labels if label.category not in established]
        stored_ids = {label.id for label in model_labels}
        return [
            suggestion.id
            for suggestion in suggestions
            if suggestion.id in stored_ids or any(map(suggestion.is_duplicate_of, provisional))
        ]

    def is_review_running(self) -> bool:
        """Return whether a confirmed image has yet to be checked for label issues by a current model."""
        queue = self.selector.queue
        if not queue.class_image_counts:
            return False
        model = self.retraining.get_current_model(queue)
        return model is None or self._reviewed_state != _ReviewState(
            model.version, self._list_audited_boxes()
        )

    def update_review(self) -> bool:
        """Do one step of the label check, and return whether there was one to do."""
        model, models = self.retraining.confirmed_model, self.predictor.models
        if model is None or models is None:
            return False
        audited_boxes = self._list_audited_boxes()
        if any(self.predictor.is_stale(image_id, model) for image_id in audited_boxes):
            audited_boxes = {}  # The training images are checked first, since these may take minutes.
        state = _ReviewState(model.version, audited_boxes)
        if state == self._reviewed_state:
            return False
        for image_id in (*model.training.images, *audited_boxes):
            if self.review.update_embeddings(image_id, models.embed_boxes):
                return True
        detections = {image_id: self.predictor.get_detections(image_id) or [] for image_id in audited_boxes}
        held_out = model.detector.held_out_predictions
        for image_id, predictions in zip(model.training.images, held_out, strict=True):
            detections[image_id] = [] if predictions is None else predictions.rescale_scores()
        self.review.check_labels(detections, model.detector.score_threshold)
        self._reviewed_state = state
        self.notify_change()
        return True

    def update_detections(self, image_id: str) -> bool:
        """Run the live model on a prepared image, and return whether its detections were stale."""
        return self.predictor.update_detections(image_id, self.retraining.live_model) is not None

    def refit_model(self, *, force: bool = False) -> bool:
        """Refit one stale model, and return whether there was one."""
        models, embeddings = self.predictor.models, self.predictor.embeddings
        assert models is not None
        was_stale = self.retraining.refit_model(models, self.selector.queue, embeddings, force=force)
        if was_stale:
            self.notify_change()
        return was_stale

    def update_checkpoint(self) -> ModelSnapshot:
        """Fit the confirmed images now, save the checkpoint and return its model.

        Raises:
            InputError: If there is no training data, or too much of it is unprepared.
        """
        queue = self.selector.queue
        pending_ids = list(filter(self.predictor.is_pending, queue.examples))
        if not queue.class_image_counts:
            raise InputError("There is no model yet. Confirm an image with at least one box.")
        if self.predictor.models is None or len(pending_ids) > _MAX_IMAGES_TO_PREPARE_IN_REQUEST:
            raise InputError("The confirmed images are still being prepared. Try again when they are ready.")
        for image_id in pending_ids:
            self.predictor.prepare_image(image_id)
        while self.refit_model(force=True):
            pass
        self.retraining.save_model(self.selector.queue, force=True)
        model = self.retraining.confirmed_model
        if model is None:
            raise InputError("None of the confirmed images with boxes can be read.")
        return model

    def _list_audited_boxes(self) -> dict[str, tuple[BoxLabel, ...]]:
        return {image_id: self.store.images[image_id].boxes for image_id in self.selector.queue.audited}

    def _record_fit(self, model: ModelSnapshot) -> None:
        queue, image_count = self.selector.queue, len(model.training.images)
        if model.ap50 is not None and image_count == len(queue.examples):
            self.store.record_score(image_count, model.ap50)


def _rescale_model_labels(image: ImageRecord) -> list[BoxLabel]:
    """Return the stored model labels with confidences. Without a known threshold, those equal the scores."""
    threshold = DEFAULT_CONFIDENCE if image.predicted_threshold is None else image.predicted_threshold
    return Predictions(image.predicted or (), threshold).rescale_scores(min_confidence=0)
