"""What the nano preset's stages pass to one another."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cascade_hqp.detector import Detector
from cascade_hqp.io.provenance import TrainingRecord
from cascade_hqp.proposals.settings import ProposalSettings
from cascade_hqp.structures.detections import Detections
from cascade_hqp.training.checkpoint import TrainingHistory
from cascade_hqp.training.data import TrainingData
from cascade_hqp.training.nano.mosaics import Cutout
from cascade_hqp.training.nano.sources import AnnotatedImage


@dataclass(repr=False)
class DistillationState:
    """The inputs and results of the current run.

    Attributes:
        unlabelled_images: Image files, and video frames that were saved as files.
        teacher: `TrainingSettings.teacher`, or else the detector that was fitted to `split.train`.
        final_teacher: A detector that was fitted to all labelled images already, if there is one.
        run_name: `trial` while some training images are held out, and otherwise `all`.
        split: The images that the current run trains on, and those that score it.
        sam: The settings of the SAM that cuts out objects.
        pseudo_label_record: The pseudo-labelled images that any run has trained on.
    """

    unlabelled_images: Sequence[Path]
    teacher: Detector | None
    final_teacher: Detector | None = None
    run_name: str = "all"
    split: TrainingData = field(init=False)
    sam: ProposalSettings = field(init=False)
    pseudo_labelled_images: Sequence[AnnotatedImage] = ()
    pseudo_label_record: TrainingRecord = field(default_factory=TrainingRecord)
    cutouts: Sequence[Cutout] = ()
    held_out_detections: Sequence[Detections] = ()
    history: TrainingHistory = ()
