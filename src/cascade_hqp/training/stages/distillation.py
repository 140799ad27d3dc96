"""The stages of the nano preset: a teacher labels the unlabelled images, and the nano model trains on mosaics.

Without a validation split, a trial run excludes some labelled images, from the teacher too, and is scored on them.
A second run then continues on all images.
"""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from accelerate.utils import broadcast_object_list
from datasets import Dataset
from tqdm.auto import tqdm

from cascade_hqp.core.devices import get_process_state
from cascade_hqp.data.classes import reindex_classes
from cascade_hqp.data.schema import class_names, disable_image_decoding, get_ground_truths
from cascade_hqp.detector import Detector
from cascade_hqp.io.images import load_image
from cascade_hqp.io.provenance import TrainingRecord
from cascade_hqp.io.sources import find_inputs
from cascade_hqp.metrics.scores import score_detections
from cascade_hqp.prediction.dataset_inference import predict_dataset
from cascade_hqp.structures.detections import Detections
from cascade_hqp.training.checkpoint import TrainingSummary
from cascade_hqp.training.data import describe_images
from cascade_hqp.training.held_out import evaluate_held_out
from cascade_hqp.training.holdout_split import split_held_out_images
from cascade_hqp.training.inheritance import InheritedState
from cascade_hqp.training.initialization import initialize_detector
from cascade_hqp.training.kernel_head.calibration import find_robust_threshold
from cascade_hqp.training.nano import unlabelled
from cascade_hqp.training.nano.cutouts import create_cutouts
from cascade_hqp.training.nano.mosaics import MosaicDataset, MosaicSettings
from cascade_hqp.training.nano.sources import SourceImages, read_annotated_images
from cascade_hqp.training.nano.state import DistillationState
from cascade_hqp.training.pipeline import Stages, TrainingState, run_stages
from cascade_hqp.training.scoring import get_scalar_metrics
from cascade_hqp.training.settings import TrainingSettings, create_nano_schedule
from cascade_hqp.training.stages import kernel_head, preparation
from cascade_hqp.training.trainer_runner import run_trainer

logger = logging.getLogger(__name__)

_TRIAL_FRACTION = 0.6
_MAX_CROP_SIZE = 320
_MAX_TEACHER_IMAGES = 200  # Each costs a pass through SAM.
_TIMED_IMAGE_COUNT = 3


def collect_unlabelled(state: TrainingState) -> None:
    """List the unlabelled images, extract the videos' frames, and load `settings.teacher`."""
    settings, teacher = state.settings, state.settings.teacher
    names = class_names(state.data.train)
    if teacher is not None and not isinstance(teacher, Detector):
        teacher = unlabelled.load_teacher(teacher, names, state.model.device)
    if teacher is not None:
        unlabelled.match_teacher_classes(teacher, names)
        # Pseudo-labels carry information from the training images of the teacher, so those cannot be scored.
        record = state.inherited.record.merge(TrainingRecord.from_checkpoint(teacher.name or ""))
        state.inherited = replace(state.inherited, record=record)
    images: list[Path] = []
    if get_process_state().is_main_process:
        images = unlabelled.collect_unlabelled_images(
            find_inputs(settings.unlabelled), state.work_directory / "frames", set(state.data.digests)
        )
    state.distillation = DistillationState(broadcast_object_list([images])[0], teacher)


def hold_out_images(state: TrainingState) -> None:
    """Choose the images that score the model: the validation split or, if that is too small, a fold."""
    preparation.limit_validation(state)
    split = split_held_out_images(state.data, state.inherited.record, state.settings.seed)
    state.distillation.split = split
    state.distillation.run_name = "all" if split is state.data else "trial"


def fit_teacher(state: TrainingState) -> None:
    """Decide the flip and, without `settings.teacher`, fit a kernel head to the current run's training images."""
    settings, run = state.settings, state.distillation
    step = (len(run.split.train) - 1) // _MAX_TEACHER_IMAGES + 1
    train = run.split.train.select(range(0, len(run.split.train), step), keep_in_memory=True)
    flip = settings.flip if state.is_flip_safe is None else state.is_flip_safe
    teacher_settings = TrainingSettings(
        proposals=settings.proposals, sam_model=settings.sam_model, flip=flip, seed=settings.seed
    )
    model, processor = initialize_detector(teacher_settings, train, state.model.device)
    teacher_state = TrainingState(teacher_settings, model, processor, state.on_progress)
    teacher_state.data = replace(run.split, train=train, images=run.split.images[::step], validation=None)
    teacher_state.feature_directory = state.feature_directory
    inherited = InheritedState.from_model(model, model.config.num_labels)
    teacher_state.inherited = replace(inherited, forbids_flip=state.inherited.forbids_flip)
    if settings.teacher is None:
        logger.info(f"Fitting the teacher on {len(train):,} images.")
        run_stages((*kernel_head.FITTING_STAGES, kernel_head.install_kernel_head), teacher_state)
        run.teacher = Detector(teacher_state.model, teacher_state.processor)
    else:
        run_stages((preparation.create_view_source, preparation.decide_flip), teacher_state)
    state.is_flip_safe = teacher_state.is_flip_safe
    run.sam = processor.proposal_settings


def get_labelling_stages(state: TrainingState) -> Stages:
    """Return the stages that label the unlabelled images for the current run, once the flip is decided."""
    run = state.distillation
    if not run.unlabelled_images:
        return ()
    if state.settings.teacher is not None:
        return (pseudo_label_images,)
    if run.run_name == "all" and run.final_teacher is not None:
        run.teacher = run.final_teacher
        return (pseudo_label_images,)
    return fit_teacher, pseudo_label_images


def pseudo_label_images(state: TrainingState) -> None:
    """Label the unlabelled images with the teacher, leaving out copies of the images that score the run."""
    run = state.distillation
    if not run.unlabelled_images:
        return
    assert run.teacher is not None
    directory = state.work_directory / f"labels-{'given' if state.settings.teacher else run.run_name}"
    image_count, images = len(run.unlabelled_images), []
    with get_process_state().main_process_first():
        labelled = unlabelled.generate_pseudo_labels(
            run.teacher, run.unlabelled_images, class_names(state.data.train), directory
        )
        for image in tqdm(labelled, "Pseudo-labelling", image_count, unit="image", leave=False, disable=None):
            images.append(image)
            state.report_progress(len(images), image_count)
    identities = unlabelled.identify_pseudo_labelled_images(images)
    scored_images = [] if run.split.validation is None else describe_images(run.split.validation)
    is_leaked = TrainingRecord().with_images([x.identity for x in scored_images]).find_seen_images(identities)
    kept_indices = [index for index in range(len(images)) if not is_leaked[index]]
    run.pseudo_labelled_images = [images[index] for index in kept_indices]
    run.pseudo_label_record = run.pseudo_label_record.with_images(
        [identities[index] for index in kept_indices]
    )


def cut_out_objects(state: TrainingState) -> None:
    run = state.distillation
    images = SourceImages(read_annotated_images(run.split.train), state.processor)
    run.cutouts = create_cutouts(images, run.sam, state.model.device)


def train_student(state: TrainingState) -> None:
    """Train the nano model for the current run's part of the schedule."""
    run = state.distillation
    labelled_count, pseudo_count = len(run.split.train), len(run.pseudo_labelled_images)
    schedule, example_count = create_nano_schedule(
        state.settings, len(state.data.train) + len(run.unlabelled_images)
    )
    if run.run_name == "trial":
        example_count = math.ceil(example_count * _TRIAL_FRACTION)
    elif run.history:
        example_count = math.ceil(example_count * (1 - _TRIAL_FRACTION))
    crop_size = min(state.processor.size["longest_edge"], _MAX_CROP_SIZE)
    examples = MosaicDataset(
        SourceImages([*read_annotated_images(run.split.train), *run.pseudo_labelled_images], state.processor),
        math.ceil(example_count / schedule.batch_size) * schedule.batch_size,
        MosaicSettings(crop_size=crop_size, horizontal_flip=state.uses_flips),
        probabilities=unlabelled.compute_draw_weights(labelled_count, pseudo_count),
        cutouts=run.cutouts,
        seed=2 * state.settings.seed + (run.run_name == "all"),
    )
    logger.info(
        f"Training the nano model on {labelled_count:,} labelled and {pseudo_count:,} pseudo-labelled images."
    )
    state.model.model.freeze_first_stage()
    history = run_trainer(state, run.run_name, state.model, examples, schedule)
    first_epoch = 1 if run.history else 0
    run.history = [*run.history, *({**entry, "epoch": first_epoch + entry["epoch"]} for entry in history)]


def calibrate_student(state: TrainingState) -> None:
    """Choose the score threshold on the held-out images."""
    run, config = state.distillation, state.model.config
    if run.split.validation is not None:
        run.held_out_detections = predict_dataset(
            Detector(state.model, state.processor), run.split.validation
        )
        config.score_threshold = find_robust_threshold(
            run.held_out_detections, get_ground_truths(run.split.validation), config.score_threshold
        )
    state.summary = TrainingSummary(
        method="distilled",
        train_images=len(state.data.train),
        scores={"score_threshold": config.score_threshold},
    )


def score_student(state: TrainingState) -> None:
    """Score the nano model and its teacher on the held-out images, if that score may be reported."""
    run, held_out = state.distillation, state.distillation.split.validation
    if held_out is None or not run.split.is_validation_scored:
        return
    assert run.teacher is not None
    student = Detector(state.model, state.processor)
    state.held_out = evaluate_held_out(held_out, run.held_out_detections, student.score_threshold)
    state.summary = replace(
        state.summary,
        validation_images=len(held_out),
        scored_images=len(held_out),
        scores=_score_detector(student, run.held_out_detections, held_out) | state.summary.scores,
        teacher_scores=_score_detector(run.teacher, predict_dataset(run.teacher, held_out), held_out),
    )


def train_on_all_images(state: TrainingState) -> None:
    """Continue a trial run with its held-out images too, and record what the model was trained on."""
    run = state.distillation
    if run.run_name == "trial":
        run.run_name, run.split = "all", state.data
        run_stages((*get_labelling_stages(state), train_student), state)
    state.inherited = replace(state.inherited, record=state.inherited.record.merge(run.pseudo_label_record))
    state.summary = replace(
        state.summary, unlabelled_images=len(run.pseudo_labelled_images), history=run.history
    )


def _score_detector(
    detector: Detector, detections: Sequence[Detections], dataset: Dataset
) -> dict[str, float]:
    """Return the scores of `detections` on `dataset`, and the detector's median `seconds` for an image."""
    ground_truths = get_ground_truths(reindex_classes(dataset, detector.class_names))
    scores = get_scalar_metrics(score_detections(detections, ground_truths, detector.class_names))
    durations = []
    for row in disable_image_decoding(dataset).take(min(_TIMED_IMAGE_COUNT, len(dataset))):
        image = load_image(row["image"])
        start_time = time.perf_counter()
        next(detector.predict(image))  # Unlike a file, an image in memory bypasses the proposal cache.
        durations.append(time.perf_counter() - start_time)
    return scores | {"seconds": median(durations)}
