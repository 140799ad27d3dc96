"""Stages that fit and calibrate the kernel head on a frozen network, for `train` and `teach` alike."""

from collections.abc import Iterator, Sequence

from tqdm.auto import tqdm

from cascade_hqp.training.data import HELD_OUT_IMAGES
from cascade_hqp.training.folds import assign_folds
from cascade_hqp.training.kernel_head.calibration import PRETRAINED_LOGIT_WEIGHTS, LogitWeights
from cascade_hqp.training.kernel_head.fitting import CrossValidatedRegression, KernelHeadFit, ViewAssignment
from cascade_hqp.training.kernel_head.prior import KernelPrior
from cascade_hqp.training.kernel_head.views import DecodedView, count_training_tiles, should_add_flips
from cascade_hqp.training.pipeline import TrainingState
from cascade_hqp.training.stages import preparation

_MAX_FITTED_IMAGES = 8000
_CENTERS_PER_VIEW = 16
_PROGRESS_DELAY_SECONDS = 2


def fit_kernel_head(state: TrainingState) -> None:
    """Fit the regression on the training images, and calibrate it on validation images or by cross-validation."""
    state.kernel_fit = fit_assigned_views(state, can_calibrate=_assign_views(state))


def fit_assigned_views(
    state: TrainingState,
    *,
    can_calibrate: bool = True,
    logit_weights: LogitWeights = PRETRAINED_LOGIT_WEIGHTS,
) -> KernelHeadFit:
    """Return the fit for the folds in `state.views.assignments`."""
    views, retained_count = state.views, len(state.inherited.retained_classes)
    assignments = sorted(views.assignments, key=lambda x: not x.is_held_out)[:_MAX_FITTED_IMAGES]
    horizontal_flip = state.uses_flips and should_add_flips(state.processor, len(assignments))
    views.fit_components(assignments, horizontal_flip=horizontal_flip, keeps_probe=retained_count > 0)

    view_count = len(assignments) * count_training_tiles(views.tile_count) * (1 + horizontal_flip)
    center_count = min(max(_CENTERS_PER_VIEW * view_count, views.center_counts[0]), views.center_counts[-1])
    assignments += [
        ViewAssignment(0, True, views.is_validation_scored, is_training=False, image_index=index)
        for index in range(views.validation_count)
    ]
    regression = CrossValidatedRegression(
        KernelPrior(state.model, retained_count, can_calibrate=can_calibrate),
        views.embedder,
        _decode_views(state, assignments, horizontal_flip),
        view_count,
        center_count,
    )
    return KernelHeadFit.from_regression(
        views.networks.full_network, state.processor, regression, logit_weights=logit_weights
    )


def install_kernel_head(state: TrainingState) -> None:
    """Replace the model by the fitted network with its kernel head, and summarize the fit."""
    state.model = state.kernel_fit.build_model()
    state.summary = state.kernel_fit.create_summary(
        train_images=len(state.views.images), validation_images=state.views.validation_count or None
    )


FITTING_STAGES = (
    preparation.limit_validation,
    preparation.generate_proposals,
    preparation.create_view_source,
    preparation.decide_flip,
    fit_kernel_head,
)


def _assign_views(state: TrainingState) -> bool:
    """Set the training images' `assignments`, and return whether any unseen image is left for calibration."""
    views, record = state.views, state.inherited.record
    # Of many images only some are held out, so that the others always train.
    max_held_out = 0 if views.validation_count else HELD_OUT_IMAGES[-1]
    folds = assign_folds(views.images, record, max_held_out=max_held_out)
    views.assignments = [
        ViewAssignment(
            **vars(assignment),
            is_complete=image.is_complete,
            image_index=index,
            is_seen=image.identity.digest in record.digests,
        )
        for index, (assignment, image) in enumerate(zip(folds.assignments, views.images, strict=True))
    ]
    return views.validation_count > 0 or folds.holds_out_unseen_images


def _decode_views(
    state: TrainingState, assignments: Sequence[ViewAssignment], horizontal_flip: bool
) -> Iterator[tuple[ViewAssignment, DecodedView]]:
    progress_bar = tqdm(
        assignments,
        "Fitting the kernel head",
        unit="image",
        leave=False,
        disable=None,
        delay=_PROGRESS_DELAY_SECONDS,
    )
    for completed_count, assignment in enumerate(progress_bar):
        state.report_progress(completed_count, len(assignments))
        is_flipped = horizontal_flip and assignment.is_training
        for view in state.views.decode_views(assignment, horizontal_flip=is_flipped):
            yield assignment, view
