"""Active learning: which image to offer next."""

from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

import numpy as np

from cascade_hqp.data.formats.project import BoxLabel, BoxXyxy
from cascade_hqp.teach.inference import Predictor
from cascade_hqp.teach.store import Store
from cascade_hqp.teach.suggestions import DEFAULT_CONFIDENCE, get_score
from cascade_hqp.teach.work_queue import WorkQueue

_UNCERTAIN_DETECTION_COUNT = 5


class Focus(NamedTuple):
    """The image on screen, and the visible window of it, or None for all."""

    image_id: str
    window: BoxXyxy | None


class ImageSelector:
    """Tracks which images were opened, and derives the work queue and the next image from that."""

    def __init__(self, store: Store, predictor: Predictor) -> None:
        self.focus: Focus | None = None
        self._store = store
        self._predictor = predictor
        self._visit_order: dict[str, int] = {}
        self._visit_counter = count(1)
        self._last_selection: tuple[str | None, str] | None = None
        self._cached_queue: tuple[object, WorkQueue] | None = None

    @property
    def queue(self) -> WorkQueue:
        focus, cached = self.focus, self._cached_queue
        key = self._store.revision, focus.image_id if focus else None
        if cached is None or cached[0] != key:
            cached = key, WorkQueue.from_store(self._store, self._visit_order)
            self._cached_queue = cached
        return cached[1]

    def set_focus(self, image_id: str, window: BoxXyxy | None) -> None:
        """Record what is on screen. That image is processed first, and offered again last."""
        self._visit_order[image_id] = next(self._visit_counter)
        self.focus = Focus(image_id, window)

    def select_next_image(self, current_id: str | None) -> str | None:
        """Return the most informative unconfirmed image. The result is stable, so that it can be prepared."""
        queue, last_selection = self.queue, self._last_selection
        candidate_ids = [image_id for image_id in queue.candidates if image_id != current_id]
        if last_selection and last_selection[0] == current_id and last_selection[1] in candidate_ids:
            return last_selection[1]
        if not candidate_ids:
            return None
        selected_id = candidate_ids[0]
        unvisited = self._get_embeddings(id_ for id_ in candidate_ids if id_ not in self._visit_order)
        if unvisited:
            candidates = np.stack(list(unvisited.values()))
            labeled = self._get_embeddings(filter(None, (*queue.examples, current_id)))
            uncertainties = [
                compute_uncertainty(self._predictor.get_detections(id_) or ()) for id_ in unvisited
            ]
            index = select_most_informative(
                candidates,
                np.reshape(list(labeled.values()), (-1, candidates.shape[1])),
                np.array(uncertainties),
            )
            selected_id = list(unvisited)[index]
        self._last_selection = current_id, selected_id
        return selected_id

    def _get_embeddings(self, image_ids: Iterable[str]) -> dict[str, np.ndarray]:
        embeddings = {image_id: self._predictor.embeddings.get(image_id) for image_id in image_ids}
        return {image_id: vector for image_id, vector in embeddings.items() if vector is not None}


def compute_uncertainty(detections: Iterable[BoxLabel]) -> float:
    """Return, from 0 to 1, how close to the threshold an image's most uncertain detections are."""
    closeness = sorted(1 - 2 * abs(get_score(label) - DEFAULT_CONFIDENCE) for label in detections)
    return sum(closeness[-_UNCERTAIN_DETECTION_COUNT:]) / _UNCERTAIN_DETECTION_COUNT


def select_most_informative(candidates: np.ndarray, labeled: np.ndarray, uncertainties: np.ndarray) -> int:
    """Return the index of the candidate that best covers the candidates which no labelled image covers.

    This is one greedy step of facility location. Farthest-point sampling would select every outlier first.

    Args:
        candidates: `(N, D)` unit vectors.
        labeled: `(M, D)` unit vectors.
        uncertainties: `(N,)`, from 0 to 1. The most uncertain image has three times the weight of the least.
    """
    coverage = (candidates @ labeled.T).max(axis=1, initial=-1.0)
    gains = (candidates @ candidates.T - coverage).clip(min=0).sum(axis=1)
    return int(np.argmax(gains * (0.5 + uncertainties)))
