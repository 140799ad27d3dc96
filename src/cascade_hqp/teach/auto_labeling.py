"""Labels all unconfirmed images with a model, one image a step."""

from dataclasses import dataclass

from cascade_hqp.teach.retraining import ModelSnapshot
from cascade_hqp.teach.store import Store
from cascade_hqp.teach.suggestions import filter_suggestions


@dataclass
class AutoLabelJob:
    """`labeled_count` excludes skipped images. `empty_count` of the labelled ones have no box."""

    image_ids: list[str]
    min_confidence: float
    model: ModelSnapshot
    nesting_classes: frozenset[int]
    processed_count: int = 0
    labeled_count: int = 0
    empty_count: int = 0


class AutoLabeler:
    """Runs one job at a time.

    Attributes:
        job: The running job, if any.
        finished_job: The last job, if it ran to its end.
    """

    def __init__(self, store: Store) -> None:
        self.job: AutoLabelJob | None = None
        self.finished_job: AutoLabelJob | None = None
        self._store = store

    def start_job(self, model: ModelSnapshot, min_confidence: float, nesting_classes: frozenset[int]) -> None:
        images = self._store.images.copy()
        image_ids = [
            id_ for id_ in images if not images[id_].confirmed and id_ not in self._store.read_errors
        ]
        # Images without model labels come first, so that a cancelled job resumes where it stopped.
        image_ids.sort(key=lambda image_id: images[image_id].predicted is not None)
        job = AutoLabelJob(image_ids, min_confidence, model, nesting_classes)
        self.job = job if image_ids else None
        self.finished_job = None if image_ids else job

    def cancel_job(self) -> None:
        self.job = None

    def label_next_image(self) -> bool:
        """Process one image of the running job, and return whether there is a job."""
        job = self.job
        if job is None:
            return False
        image_id = job.image_ids[job.processed_count]
        if not self._store.images[image_id].confirmed and self._store.check_readable(image_id):
            self._label_image(image_id, job)
        job.processed_count += 1
        if job.processed_count == len(job.image_ids) and self.job is job:
            self.finished_job = job
            self.job = None
        return True

    def _label_image(self, image_id: str, job: AutoLabelJob) -> None:
        predictions = job.model.detector.detect(self._store.get_path(image_id))
        confident = [
            label
            for label in predictions.labels
            if predictions.compute_confidence(label) >= job.min_confidence
        ]
        labels = filter_suggestions(self._store.get_resolved_image(image_id), confident, job.nesting_classes)
        self._store.set_predicted(image_id, labels, predictions.threshold)
        job.labeled_count += 1
        if not self._store.get_resolved_image(image_id).labels:
            job.empty_count += 1
