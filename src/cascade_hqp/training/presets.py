"""The stages of each training preset."""

from typing import Any

from cascade_hqp.core.errors import InputError
from cascade_hqp.model.nano.configuration import CascadeHqpNanoConfig
from cascade_hqp.training.pipeline import Stages, TrainingState
from cascade_hqp.training.settings import TrainingSettings
from cascade_hqp.training.stages import distillation, evaluation, gradient, kernel_head, preparation
from cascade_hqp.training.stages.backbone import can_fine_tune_backbone, drop_unneeded_sam, fine_tune_backbone
from cascade_hqp.training.stages.fine_tuning import fine_tune_network, supports_fine_tuning
from cascade_hqp.training.stages.fusion import train_nano_branch
from cascade_hqp.training.stages.summary import complete_summary

QUICK_STAGES = (
    *kernel_head.FITTING_STAGES,
    kernel_head.install_kernel_head,
    evaluation.evaluate_kernel_fit,
    complete_summary,
)
_FROM_SCRATCH_STAGES = (
    preparation.hold_out_validation,
    preparation.generate_proposals,
    preparation.create_view_source,
    preparation.decide_flip,
    gradient.train_network,
    evaluation.evaluate_network,
    complete_summary,
)
PRESET_STAGES: dict[str, Stages] = {
    "base": (
        *kernel_head.FITTING_STAGES,
        fine_tune_network,
        fine_tune_backbone,
        kernel_head.install_kernel_head,
        evaluation.evaluate_kernel_fit,
        train_nano_branch,
        drop_unneeded_sam,
        complete_summary,
    ),
    "small": _FROM_SCRATCH_STAGES,
    "paper": _FROM_SCRATCH_STAGES,
    "nano": (
        distillation.collect_unlabelled,
        distillation.hold_out_images,
        distillation.fit_teacher,
        distillation.pseudo_label_images,
        distillation.cut_out_objects,
        distillation.train_student,
        distillation.calibrate_student,
        distillation.score_student,
        distillation.train_on_all_images,
        complete_summary,
    ),
}


def select_stages(settings: TrainingSettings, model: Any) -> Stages:
    """Return the stages of `settings.preset` or, without one, of the first preset that can train `model`."""
    if settings.quick:
        return QUICK_STAGES
    if settings.preset is not None:
        return PRESET_STAGES[settings.preset]
    if isinstance(model.config, CascadeHqpNanoConfig):
        return PRESET_STAGES["nano"]
    has_kernel_head = model.model.kernel_head is not None and model.config.freeze_backbone
    return PRESET_STAGES["base" if has_kernel_head or supports_fine_tuning(model) else "small"]


def check_backbone_can_be_tuned(state: TrainingState, stages: Stages) -> None:
    """Raise `InputError` if `tune_backbone` is requested of a run that would skip that stage."""
    if state.settings.tune_backbone and not (fine_tune_backbone in stages and can_fine_tune_backbone(state)):
        raise InputError(
            "--tune-backbone needs the base preset, a proposal head, and no kept classes of --init. "
            "Leave out --quick and any other --preset, add --no-keep-classes, or leave out --tune-backbone."
        )


def check_unlabelled_is_used(state: TrainingState, stages: Stages) -> None:
    """Raise `InputError` if the run has unlabelled images or a teacher, but trains no nano network."""
    settings = state.settings
    if (not settings.unlabelled and settings.teacher is None) or distillation.train_student in stages:
        return
    if train_nano_branch not in stages or not settings.nano:
        raise InputError(
            "--unlabelled and --teacher train the nano network, which only the base and nano presets have. "
            "Leave out --quick, --no-nano and any other --preset, or leave out the unlabelled images."
        )
    if state.inherited.retained_classes:
        raise InputError(
            "--unlabelled and --teacher train the nano network, which would forget the classes of --init that the "
            "data lacks. Add --no-keep-classes, or leave out the unlabelled images."
        )
