"""Decides which model work runs next. Each `_run_*` step returns whether it found work."""

from cascade_hqp.teach.selection import Focus
from cascade_hqp.teach.service import SuggestionService


class BackgroundTasks:
    """The steps that the workers repeat. The image on screen has priority."""

    def __init__(self, service: SuggestionService) -> None:
        self._service = service
        self._store = service.store
        self._predictor = service.predictor
        self._selector = service.selector
        self._retraining = service.retraining
        self._encoded_focus: Focus | None = None

    def start_workers(self) -> None:
        """Start the steps. The predictor's models must have loaded."""
        workers = self._service.workers
        workers.run_repeatedly("Preparing this image", self._run_focus_step)
        workers.run_repeatedly("Learning", self._service.refit_model)
        workers.run_repeatedly("Saving the model", lambda: self._retraining.save_model(self._selector.queue))
        workers.run_repeatedly("Checking the labels", self._run_review_step)
        workers.run_repeatedly("Preparing images", self._run_prefetch_step)

    def _run_focus_step(self) -> bool:
        """Process the image on screen, and then the next one."""
        focus = self._selector.focus
        if focus is None:
            return False
        if self._encoded_focus != focus and self._store.check_readable(focus.image_id):
            self._predictor.encode_window(focus.image_id, focus.window)
            self._encoded_focus = focus
            return True
        if self._prepare_for_display(focus.image_id):
            return True
        next_id = self._selector.select_next_image(focus.image_id)
        if next_id is None or self._retraining.is_fitting:
            return False
        if self._prepare_for_display(next_id):
            return True
        self._predictor.encode_window(next_id, None)
        return False

    def _prepare_for_display(self, image_id: str) -> bool:
        if self._predictor.prepare_image(image_id):
            return True
        image = self._store.images[image_id]
        are_all_established = self._selector.queue.established_classes >= set(self._store.manifest.names)
        if image.confirmed or image.predicted or are_all_established:
            return False
        return self._predictor.update_initial_detections(image_id)

    def _run_review_step(self) -> bool:
        return (
            self._retraining.is_idle() and not self._retraining.is_fitting and self._service.update_review()
        )

    def _run_prefetch_step(self) -> bool:
        """Process the image of the highest priority that the user is not waiting for."""
        focus = self._selector.focus
        is_focus_pending = focus is not None and self._predictor.is_pending(focus.image_id)
        if self._retraining.is_fitting or (is_focus_pending and not self._service.workers.errors):
            return False
        queue = self._selector.queue
        if any(map(self._predictor.prepare_image, (*queue.drafts, *queue.examples))):
            return True
        if self._service.auto_labeler.label_next_image():
            return True
        for image_id in (*queue.candidates, *queue.audited):
            if self._predictor.prepare_image(image_id):
                return True
            is_stale = self._predictor.is_stale(image_id, self._retraining.confirmed_model)
            if is_stale and self._service.update_detections(image_id):
                return True
        return False
