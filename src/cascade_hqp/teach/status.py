"""The project's status, which the page polls, as JSON values."""

from collections import Counter
from functools import lru_cache
from typing import Any

from cascade_hqp.data.formats.project import is_in_dataset
from cascade_hqp.io.file_names import escape_file_name
from cascade_hqp.teach.auto_labeling import AutoLabeler
from cascade_hqp.teach.checkpoints import DEFAULT_DIRECTORY
from cascade_hqp.teach.finishing import FinishJobs
from cascade_hqp.teach.service import SuggestionService
from cascade_hqp.teach.sources import Source
from cascade_hqp.teach.views import get_image_state

_NO_SCORE_NOTE = (
    "A score needs two confirmed images with boxes that are not near copies, "
    "and that the starting model was not trained on."
)


class StatusView:
    """Recomputes the totals, which are slow for a large project, only after a change."""

    def __init__(self, service: SuggestionService, source: Source, jobs: FinishJobs) -> None:
        self._jobs = jobs
        self._service = service
        self._source = source
        self._get_totals = lru_cache(maxsize=1)(lambda _revision: _compute_totals(service))

    def build_status(self) -> dict[str, Any]:
        store = self._service.store
        # Read before the totals, so that those of a finished job are complete.
        auto_labeling = _describe_auto_labeling(self._service.auto_labeler)
        revision = store.revision + self._service.revision
        return {
            "id": store.manifest.id,
            "name": escape_file_name(store.directory.resolve().name),
            "revision": revision,
            "importing": self._source.remaining_count,
            **auto_labeling,
            **self._get_totals(revision),
            **_describe_progress(self._service),
            "review": _describe_review(self._service),
            **_describe_scores(self._service),
            **_describe_jobs(self._jobs),
        }


def _compute_totals(service: SuggestionService) -> dict[str, Any]:
    """Count the images by state and the user's boxes by class."""
    store = service.store
    images, manifest = store.images.copy(), store.manifest
    class_id_map = manifest.class_id_map
    box_counts = Counter(class_id_map.get(box.category) for image in images.values() for box in image.boxes)
    return {
        "image_count": len(images),
        "states": Counter(get_image_state(store, image_id) for image_id in images),
        "model_empty_count": sum(
            image.state == "model" and not is_in_dataset(image, class_id_map) for image in images.values()
        ),
        "model_directory": manifest.checkpoint.directory if manifest.checkpoint else DEFAULT_DIRECTORY,
        "flagged_count": service.review.count_flagged_images(),
        "classes": [
            category.model_dump()
            | {"resolved_id": class_id_map.get(category.id), "boxes": box_counts[category.id]}
            for category in manifest.classes
        ],
    }


def _describe_progress(service: SuggestionService) -> dict[str, Any]:
    queue, embeddings = service.selector.queue, service.predictor.embeddings
    queued_ids = [*queue.examples, *queue.candidates, *queue.audited]
    return {
        "loaded": service.predictor.models is not None,
        "learning": service.retraining.is_live_model_stale(queue, embeddings),
        "prepared": [sum(image_id in embeddings for image_id in queued_ids), len(queued_ids)],
        "trainable": bool(queue.class_image_counts),
        "model_saved": service.retraining.is_saved(queue),
        "problems": list(map(escape_file_name, service.workers.errors.copy().values())),
    }


def _describe_auto_labeling(auto_labeler: AutoLabeler) -> dict[str, Any]:
    job, finished_job = auto_labeler.job, auto_labeler.finished_job
    result = None
    if finished_job is not None:
        result = {"image_count": finished_job.labeled_count, "empty_count": finished_job.empty_count}
    return {
        "auto_labeling": [job.processed_count, len(job.image_ids)] if job else None,
        "last_auto_labeling": result,
    }


def _describe_jobs(jobs: FinishJobs) -> dict[str, Any]:
    # Read before the results, so that a job that is no longer running has its result or its error.
    running = jobs.runner.read_progress()
    return {
        "job": None if running is None else {"kind": running[0], **running[1].model_dump()},
        "job_error": jobs.runner.error,
        "exports": [
            {"name": escape_file_name(name), **result.model_dump()}
            for name, result in jobs.runner.list_results().items()
        ],
        "videos": [video.name for video in jobs.videos],
    }


def _describe_review(service: SuggestionService) -> dict[str, Any]:
    judgeable_classes = service.review.judgeable_classes
    unchecked_classes = [
        class_id for class_id in service.store.manifest.names if class_id not in judgeable_classes
    ]
    return {"running": service.is_review_running(), "unchecked_classes": unchecked_classes}


def _describe_scores(service: SuggestionService) -> dict[str, Any]:
    model = service.retraining.confirmed_model
    history = sorted(service.store.manifest.history.items())
    if model is None:
        return {"scores": None, "score_note": None, "history": history}
    if model.ap50 is None:  # Earlier scores of these images, or of some of them, would be no more valid.
        return {"scores": None, "score_note": _NO_SCORE_NOTE, "history": []}
    scores = {"ap50": model.ap50, "classes": model.ap50_by_class, "image_count": len(model.training.images)}
    return {"scores": scores, "score_note": None, "history": history}
