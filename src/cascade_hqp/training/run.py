"""`train_detector`: datasets in, a finished checkpoint out."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from transformers import set_seed

from cascade_hqp.core.devices import Device, get_fastest_dtype, get_process_state, resolve_device
from cascade_hqp.core.errors import InputError
from cascade_hqp.data.schema import class_names, disable_image_decoding
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.io.outputs import AnyPath, OutputDirectory
from cascade_hqp.model.inference import detect_objects
from cascade_hqp.processing.inputs import ImageSample
from cascade_hqp.training.checkpoint import TrainingSummary, save_checkpoint
from cascade_hqp.training.data import DatasetSource, TrainingData
from cascade_hqp.training.held_out import HeldOutEvaluation
from cascade_hqp.training.inheritance import InheritedState
from cascade_hqp.training.initialization import initialize_detector
from cascade_hqp.training.nano.unlabelled import compute_files_fingerprint
from cascade_hqp.training.pipeline import ProgressCallback, TrainingState, run_stages
from cascade_hqp.training.presets import check_backbone_can_be_tuned, check_unlabelled_is_used, select_stages
from cascade_hqp.training.settings import TrainingSettings


@dataclass(frozen=True, kw_only=True)
class TrainingResult(TrainingSummary):
    """The checkpoint's `directory`, and its `TrainingSummary`.

    Attributes:
        seconds: The time for an image `without_sam`, where the model can run so, and the time that `sam` adds.
        held_out: Per-class scores and probable label errors, or None if there are no scores.
    """

    directory: Path
    seconds: dict[str, float] = field(default_factory=dict)
    held_out: HeldOutEvaluation | None = field(default=None, repr=False, compare=False)


def train_detector(
    data: DatasetSource | Sequence[DatasetSource],
    out: AnyPath,
    settings: TrainingSettings | None = None,
    *,
    device: Device | None = None,
    features: Path | None = None,
    on_progress: ProgressCallback | None = None,
) -> TrainingResult:
    """Train a detector and save it in `out`. Called again after an interruption, it resumes.

    Args:
        data: What `load_detection_dataset` takes, or a list of them, whose classes are matched by name.
        out: A new or empty directory.
        settings: By default it fits a kernel head on the pretrained base, fine-tunes, and adds a nano network.
        device: `cpu` disables the GPU. Several devices go through `accelerate launch`.
        features: A directory for the frozen backbone's features, instead of the package's cache.
        on_progress: Called with the running stage's name, its completed steps and its total steps.
    """
    settings = settings or TrainingSettings()
    output_directory = OutputDirectory(out, "train")
    device = resolve_device(device)
    process = get_process_state()
    if device.index and process.num_processes == 1:
        raise InputError(
            f"To train on {device}, set CUDA_VISIBLE_DEVICES={device.index} and leave out the device."
        )
    output_directory.check_usable()
    unlabelled_fingerprint = compute_files_fingerprint(settings.unlabelled)
    training_data = TrainingData.from_sources(data, settings.limit)
    run_config = vars(settings) | {
        "data": training_data.compute_fingerprint(),
        "unlabelled": unlabelled_fingerprint,
        "teacher": getattr(settings.teacher, "name", settings.teacher),
        "processes": process.num_processes,
    }
    output_directory.check_usable(run_config)
    process.wait_for_everyone()

    with output_directory.acquire(run_config) if process.is_main_process else nullcontext():
        set_seed(settings.seed)
        model, processor = initialize_detector(settings, training_data.train, device)
        state = TrainingState(settings, model, processor, on_progress)
        state.data = training_data
        state.inherited = InheritedState.from_model(model, len(class_names(training_data.train)))
        state.work_directory = output_directory.work_directory
        state.feature_directory = features
        stages = select_stages(settings, model)
        check_unlabelled_is_used(state, stages)
        check_backbone_can_be_tuned(state, stages)
        run_stages(stages, state)
        process.wait_for_everyone()
        if process.is_main_process:
            with output_directory.stage_files(final_file="config.json") as staging_directory:
                save_checkpoint(
                    staging_directory, state.model, state.processor, state.summary, state.create_record()
                )
            output_directory.mark_finished()
    process.wait_for_everyone()
    seconds = {"without_sam": _measure_seconds_without_sam(state), "sam": state.sam_seconds}
    return TrainingResult(
        **vars(state.summary),
        directory=output_directory.path,
        held_out=state.held_out,
        seconds={name: value for name, value in seconds.items() if value},
    )


def _measure_seconds_without_sam(state: TrainingState) -> float | None:
    """Time one view of the first image, and multiply by its tile count, since every tile takes as long."""
    model = state.model
    if state.processor.use_sam and not model.config.proposal_head:
        return None
    loaded_image = state.processor.load_input(disable_image_decoding(state.data.train)[0]["image"])
    views = state.processor.get_views(loaded_image)
    image = ImageSample(loaded_image).crop_to_view(views[0]).loaded_image.image
    processor = state.processor.with_settings(use_sam=False, sam_refinement=False, zoom=1.0)
    start_time = time.perf_counter()
    detect_objects(model, processor, [LoadedImage(image, *image.size)], dtype=get_fastest_dtype(model.device))
    return len(views) * (time.perf_counter() - start_time)
