"""One run of `teach`: starts and stops the project, the models and the server in order."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.project_manifest import is_project
from cascade_hqp.io.outputs import OutputDirectory
from cascade_hqp.teach.background import BackgroundTasks
from cascade_hqp.teach.downloads import Downloads
from cascade_hqp.teach.finishing import FinishJobs
from cascade_hqp.teach.jobs import JobRunner
from cascade_hqp.teach.server import create_app
from cascade_hqp.teach.service import SuggestionService
from cascade_hqp.teach.sources import Source
from cascade_hqp.teach.store import Store
from cascade_hqp.teach.workers import Workers
from cascade_hqp.web.auth import create_token
from cascade_hqp.web.server import bind_socket, format_url, run_server

if TYPE_CHECKING:
    from cascade_hqp.teach.models import InitialModel, Models

# Browsers store a page's unsaved edits by origin, so a restart must use the same port.
DEFAULT_PORT = 8417

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    url: str
    store: Store


@dataclass(frozen=True)
class ModelChoice:
    """Which models to load. `phrases` maps each class of `--classes` to its text prompt."""

    model: str | None = None
    phrases: Mapping[str, str] = field(default_factory=dict)
    device: str | None = None

    def load_models(self) -> Models:
        from cascade_hqp.teach.models import Models

        return Models(self.model, self.device)

    def load_initial_model(self, store: Store) -> InitialModel | None:
        from cascade_hqp.teach.models import InitialModel

        if not self.model and not self.phrases:
            return None
        return InitialModel(store, self.model, self.phrases, self.device)


def create_output_directory(path: Path) -> OutputDirectory:
    """A project is recognised by its manifest, so a copy without the hidden marker opens too."""
    return OutputDirectory(path, "teach", overwrite=is_project(path))


@contextmanager
def serve(source: Source, directory: Path, choice: ModelChoice, port: int | None = None) -> Iterator[Session]:
    """Serve the project in `directory` until the block ends, and then update its checkpoint."""
    output_directory = create_output_directory(directory)
    with bind_socket(port, DEFAULT_PORT) as listener, output_directory.acquire({}), ExitStack() as cleanup:
        service = _open_project(source, directory, choice)
        store, workers, token = service.store, service.workers, create_token()
        work_directory = output_directory.work_directory
        source.add_video_frames(store, work_directory / "frames")
        downloads = Downloads(work_directory / "downloads", store, partial(_export_model, service))
        runner = JobRunner(directory, work_directory / "job")
        jobs = FinishJobs(service, runner, source.videos, choice.model, choice.device)
        cleanup.callback(downloads.delete_archives)
        cleanup.callback(_save_final_checkpoint, service)
        cleanup.callback(workers.stop_all)
        cleanup.callback(runner.cancel_job)
        cleanup.enter_context(run_server(create_app(service, source, downloads, jobs, token), listener))
        if source.dataset_import is not None:
            copy_rows = partial(source.dataset_import.copy_rows, store, workers.stop_event)
            workers.run_repeatedly("Copying the dataset", copy_rows)
        if choice.model:
            BackgroundTasks(service).start_workers()
        else:
            workers.run_once("Loading the models", partial(_start_models, service, choice))
        yield Session(format_url(listener, token), store)


def _open_project(source: Source, directory: Path, choice: ModelChoice) -> SuggestionService:
    """Open the store. A `choice.model` is loaded here, so that an unusable one stops the command."""
    models = choice.load_models() if choice.model else None
    store = Store(directory)
    source.add_to_project(store)
    store.declare_classes(list(choice.phrases))
    service = SuggestionService(store, Workers())
    if models is not None:
        service.predictor.models = models
        service.predictor.initial_model = choice.load_initial_model(store)
    return service


def _start_models(service: SuggestionService, choice: ModelChoice) -> None:
    def load_initial_model() -> None:
        service.predictor.initial_model = choice.load_initial_model(service.store)
        service.workers.wake_all()

    service.predictor.models = choice.load_models()
    BackgroundTasks(service).start_workers()
    service.workers.run_once("Loading the model for first suggestions", load_initial_model)


def _export_model(service: SuggestionService, directory: Path) -> None:
    service.update_checkpoint().detector.save(directory)


def _save_final_checkpoint(service: SuggestionService) -> None:
    queue = service.selector.queue
    if queue.class_image_counts and not service.retraining.is_saved(queue):
        try:
            service.update_checkpoint()
        except (InputError, OSError):
            logger.warning("The labels are saved, but the model may be older. Run teach again to update it.")
