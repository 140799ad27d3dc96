"""Runs the images of concurrent requests through a detector in batches, on one thread."""

import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from cascade_hqp.detector import Detector, Prediction
from cascade_hqp.io.images import LoadedImage


class _Job(NamedTuple):
    image: LoadedImage
    threshold: float | None
    future: Future[Prediction]


class Batcher:
    """Each batch takes the images that arrived during the previous one, so a single request never waits."""

    def __init__(self, detector: Detector, batch_size: int) -> None:
        self._detector = detector
        self._batch_size = batch_size
        self._pending_jobs: deque[_Job] = deque()
        self._is_draining = False
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="Inference")

    def submit_image(self, image: LoadedImage, threshold: float | None) -> Future[Prediction]:
        """Queue an image from `Detector.load_input`. Cancelling the future skips the image."""
        job = _Job(image, threshold, Future())
        with self._lock:
            self._pending_jobs.append(job)
            # A task for each image would accumulate under sustained load, since a task consumes a whole batch.
            if not self._is_draining:
                self._executor.submit(self._drain_queue)
                self._is_draining = True
        return job.future

    def close(self) -> None:
        """Cancel the queued images, and wait for the running batch."""
        with self._lock:
            while self._pending_jobs:
                self._pending_jobs.popleft().future.cancel()
        self._executor.shutdown()

    def _drain_queue(self) -> None:
        while jobs := self._take_batch():
            self._run_batch(jobs)

    def _take_batch(self) -> list[_Job]:
        with self._lock:
            job_count = min(self._batch_size, len(self._pending_jobs))
            self._is_draining = job_count > 0
            return [self._pending_jobs.popleft() for _ in range(job_count)]

    def _run_batch(self, batch: Sequence[_Job]) -> None:
        jobs_by_threshold: dict[float | None, list[_Job]] = defaultdict(list)
        for job in batch:
            if job.future.set_running_or_notify_cancel():
                jobs_by_threshold[job.threshold].append(job)
        for jobs in jobs_by_threshold.values():
            if not self._try_batch(jobs):
                for job in jobs:
                    self._try_batch([job])

    def _try_batch(self, jobs: Sequence[_Job]) -> bool:
        """Resolve the futures of `jobs`, or return False if several images failed together.

        The caller retries those singly, after the traceback has released the batch's GPU memory.
        """
        images = [job.image for job in jobs]
        try:
            predictions = list(self._detector.predict(images, jobs[0].threshold, batch_size=len(jobs)))
        except Exception as error:
            if len(jobs) > 1:
                return False
            jobs[0].future.set_exception(error)
        else:
            for job, prediction in zip(jobs, predictions, strict=True):
                job.future.set_result(prediction)
        return True
