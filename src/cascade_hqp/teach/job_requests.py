"""The files through which the server and a job's child process communicate."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from cascade_hqp.data.formats.project import FrozenModel, ImageRecord, ProjectManifest

REQUEST_NAME = "request.json"
PROGRESS_NAME = "progress.json"
ERROR_NAME = "error.txt"
MODEL_NAME = "model"
OUTPUT_NAME = "output"
RESULT_NAME = "result.json"

ModelPreset = Literal["full", "nano"]
type ProgressCallback = Callable[[str, int, int | None], None]


class TrainingRequest(FrozenModel):
    """Train a model and export it.

    Attributes:
        images: The confirmed images.
        unlabeled_paths: The unconfirmed images.
        initial_model: The command's `--model`.
    """

    kind: ModelPreset
    project_directory: Path
    manifest: ProjectManifest
    images: list[ImageRecord]
    unlabeled_paths: list[Path]
    initial_model: str | None
    device: str | None


class VideoRequest(FrozenModel):
    """Label every frame of some videos with the checkpoint in `MODEL_NAME`.

    Attributes:
        video_paths: Each video's path by its id.
        images: The frames that the user has edited, with resolved classes.
    """

    kind: Literal["video"] = "video"
    video_paths: dict[str, Path]
    video_names: dict[str, str]
    class_names: dict[int, str]
    images: list[ImageRecord]
    score_threshold: float
    nesting_classes: list[int]
    device: str | None


class JobProgress(FrozenModel):
    """`total` is None if it is unknown."""

    stage: str = "Starting"
    completed: int = 0
    total: int | None = None


class JobResult(FrozenModel):
    """What a job has written.

    Attributes:
        files: The name of each file to download, by the text of its button.
        image_count: The number of confirmed training images, or of labelled frames.
        ap50: The held-out score without SAM, or None for the reason in `score_note`.
        size_bytes: The size of the ONNX file.
        seconds_per_image: The median latency of the ONNX file on the CPU.
        export_error: Why a file is missing, although the model was trained.
    """

    kind: ModelPreset | Literal["video"]
    files: dict[str, str]
    image_count: int
    ap50: float | None = None
    score_note: str | None = None
    size_bytes: int | None = None
    seconds_per_image: float | None = None
    export_error: str | None = None


type JobRequest = TrainingRequest | VideoRequest


def write_request(job_directory: Path, request: JobRequest) -> None:
    # Unlike pydantic's encoder, `json` can store a path that is not UTF-8.
    (job_directory / REQUEST_NAME).write_text(json.dumps(request.model_dump(), default=str), "ascii")


def read_request(job_directory: Path) -> JobRequest:
    adapter: TypeAdapter[JobRequest] = TypeAdapter(TrainingRequest | VideoRequest)
    return adapter.validate_python(json.loads((job_directory / REQUEST_NAME).read_bytes()))
