"""Builds the requests for the jobs of the page's Finish dialog from the project's current state."""

from collections.abc import Sequence

from cascade_hqp.core.errors import InputError
from cascade_hqp.teach.job_requests import ModelPreset, TrainingRequest, VideoRequest
from cascade_hqp.teach.jobs import JobRunner
from cascade_hqp.teach.service import SuggestionService
from cascade_hqp.teach.suggestions import compute_min_score
from cascade_hqp.teach.videos import Video


class FinishJobs:
    """Starts jobs on `runner`. A job works on the labels as they were when it started.

    Args:
        initial_model: The command's `--model`.
    """

    def __init__(
        self,
        service: SuggestionService,
        runner: JobRunner,
        videos: Sequence[Video],
        initial_model: str | None,
        device: str | None,
    ) -> None:
        self.runner = runner
        self.videos = videos
        self._service = service
        self._initial_model = initial_model
        self._device = device

    def start_training(self, preset: ModelPreset) -> None:
        if not self._service.selector.queue.class_image_counts:
            raise InputError("There is nothing to train on. Confirm an image with at least one box.")
        store = self._service.store
        confirmed_images, unlabeled_paths = [], []
        for image_id in store.images.copy():
            path = store.find_path(image_id)  # It updates the record of a renamed file.
            image = store.images[image_id]
            if path is None:
                continue
            if image.confirmed:
                confirmed_images.append(image)
            elif image.split == "train":
                unlabeled_paths.append(path.absolute())
        request = TrainingRequest(
            kind=preset,
            project_directory=store.directory.resolve(),
            manifest=store.manifest,
            images=confirmed_images,
            unlabeled_paths=unlabeled_paths,
            initial_model=self._initial_model,
            device=self._device,
        )
        self.runner.start_job(request)

    def start_video_labeling(self, min_confidence: float) -> None:
        if not self.videos:
            raise InputError("This command was not given a video. Run teach on one, with the same --out.")
        store, model = self._service.store, self._service.update_checkpoint()
        edited_frames = [image for image in store.images.copy().values() if image.frame and image.file]
        request = VideoRequest(
            video_paths={video.id: video.path for video in self.videos},
            video_names={video.id: video.name for video in self.videos},
            class_names=dict(model.training.names),
            images=[image.remap_classes(model.training.class_id_map) for image in edited_frames],
            score_threshold=compute_min_score(min_confidence, model.detector.score_threshold),
            nesting_classes=sorted(self._service.selector.queue.nesting_classes),
            device=self._device,
        )
        self.runner.start_job(request, model.detector.save)
