"""The training pipeline: named stages that run in order on one shared state."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from cascade_hqp.io.provenance import TrainingRecord
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.training.checkpoint import TrainingSummary
from cascade_hqp.training.data import TrainingData
from cascade_hqp.training.folds import ImageInfo
from cascade_hqp.training.held_out import HeldOutEvaluation
from cascade_hqp.training.inheritance import InheritedState
from cascade_hqp.training.kernel_head.fitting import KernelHeadFit
from cascade_hqp.training.kernel_head.flipping import resolve_flip
from cascade_hqp.training.kernel_head.sources import ViewSource
from cascade_hqp.training.nano.state import DistillationState
from cascade_hqp.training.settings import TrainingSettings

# The name of the running stage, how many of its steps are complete, and how many it has.
type ProgressCallback = Callable[[str, int, int], object]
type Stages = Sequence[Callable[[Any], None]]


class TrainingState:
    """What the stages of one run share. A field without a default exists once the caller or a stage has set it.

    Attributes:
        model: Any of the package's models.
        work_directory: Where stages save what a resumed run reuses.
        feature_directory: Where backbone features are cached, or None for the package's cache.
        inherited: What the starting checkpoint contributes, apart from its weights.
        views: The labelled images as the kernel head's stages read them.
        is_flip_safe: Whether a horizontal flip preserves the labels, or None if that is unknown.
        sam_seconds: The time that SAM took for an image, if it ran.
        held_out: The analysis of the held-out predictions, if their scores may be reported.
    """

    data: TrainingData
    work_directory: Path
    inherited: InheritedState
    views: ViewSource
    kernel_fit: KernelHeadFit
    distillation: DistillationState
    summary: TrainingSummary

    feature_directory: Path | None = None
    is_flip_safe: bool | None = None
    sam_seconds: float | None = None
    held_out: HeldOutEvaluation | None = None
    stage_name = ""

    def __init__(
        self,
        settings: TrainingSettings,
        model: Any,
        processor: CascadeHqpImageProcessor,
        on_progress: ProgressCallback | None = None,
    ) -> None:
        self.settings = settings
        self.model = model
        self.processor = processor
        self.on_progress = on_progress

    @property
    def uses_flips(self) -> bool:
        """Whether to train on horizontally flipped images too."""
        data_class_count = self.model.config.num_labels - len(self.inherited.retained_classes)
        return resolve_flip(self.is_flip_safe, data_class_count)

    def create_record(self) -> TrainingRecord:
        """Return all images that the model was trained on, those of its starting checkpoint included."""
        return self.inherited.record.with_images([image.identity for image in self.images])

    @property
    def images(self) -> Sequence[ImageInfo]:
        """The labelled training images. A run on image files has `views` but no `data`."""
        return self.data.images if hasattr(self, "data") else self.views.images

    def report_progress(self, completed_count: int, total_count: int) -> None:
        if self.on_progress is not None:
            self.on_progress(self.stage_name, completed_count, total_count)


def run_stages[State: TrainingState](stages: Iterable[Callable[[State], None]], state: State) -> State:
    """Run each stage on `state`, and return it. A stage is a function, whose name is the stage's."""
    for stage in stages:
        state.stage_name = stage.__name__
        state.report_progress(0, 1)
        stage(state)
    return state
