"""Stages that prepare the data: its splits, SAM's proposals, and whether to flip it."""

import logging
from dataclasses import replace

from accelerate.utils import broadcast_object_list

from cascade_hqp.io.provenance import TrainingRecord
from cascade_hqp.proposals.dataset import add_proposals
from cascade_hqp.training.features import FeatureCache
from cascade_hqp.training.folds import assign_folds
from cascade_hqp.training.kernel_head.flipping import is_flip_safe
from cascade_hqp.training.kernel_head.sources import DatasetViewSource
from cascade_hqp.training.kernel_head.views import should_add_flips
from cascade_hqp.training.pipeline import TrainingState

logger = logging.getLogger(__name__)

_MAX_FLIP_TEST_IMAGES = 100


def limit_validation(state: TrainingState) -> None:
    """Keep the unseen validation images that calibration needs, or none if cross-validation serves it better."""
    record = state.inherited.record
    state.data = state.data.remove_leaked_images(record).limit_validation(record)


def hold_out_validation(state: TrainingState) -> None:
    """Keep the unseen validation images or, if there are none, move a fold of the training images there."""
    record = state.inherited.record
    state.data = state.data.remove_leaked_images(record).with_validation(state.settings.seed, record)


def generate_proposals(state: TrainingState) -> None:
    if not state.processor.use_sam:
        return
    proposer = state.processor.proposer
    state.data = replace(state.data, train=add_proposals(state.data.train, proposer))
    if state.data.validation is not None:
        state.data = replace(state.data, validation=add_proposals(state.data.validation, proposer))
    state.sam_seconds = proposer.seconds_per_image


def create_view_source(state: TrainingState) -> None:
    cache = FeatureCache(state.model.model.backbone, state.feature_directory)
    state.views = DatasetViewSource(state.model, state.processor, cache, state.data, state.settings.seed)


def decide_flip(state: TrainingState) -> None:
    """Set `is_flip_safe` from the settings, from the starting checkpoint, or else from held-out images."""
    settings, views = state.settings, state.views
    if settings.flip is not None:
        state.is_flip_safe = settings.flip
    elif state.inherited.forbids_flip:
        state.is_flip_safe = False
    elif settings.preset == "paper":
        state.is_flip_safe = True
    elif not settings.quick or should_add_flips(state.processor, len(views.images)):
        indices = [index for index, image in enumerate(views.images) if image.has_objects]
        indices = indices[:: (len(indices) - 1) // _MAX_FLIP_TEST_IMAGES + 1]
        # The test's classifier uses only the backbone, so the starting checkpoint's images may validate it.
        assignments = assign_folds([views.images[index] for index in indices], TrainingRecord()).assignments
        is_safe = is_flip_safe(views.create_flip_samples(indices), [x.fold for x in assignments])
        # Rounding must not give the processes different decisions.
        (state.is_flip_safe,) = broadcast_object_list([is_safe])
        if state.is_flip_safe is False:
            logger.info("A class depends on left and right, so images are not flipped.")
