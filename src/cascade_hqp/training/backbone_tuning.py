"""Fine-tuning of all of Cascade HQP-DETR on mosaics, which have one size and so fill real batches."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import TrainerCallback

from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.processing.inputs import normalize_pixels
from cascade_hqp.training.checkpoint import TrainingHistory
from cascade_hqp.training.initialization import Model
from cascade_hqp.training.nano.mosaics import MosaicDataset, MosaicSettings
from cascade_hqp.training.nano.sources import AnnotatedImage, SourceImages
from cascade_hqp.training.pipeline import TrainingState
from cascade_hqp.training.settings import Schedule
from cascade_hqp.training.trainer import compute_relative_depths
from cascade_hqp.training.trainer_runner import run_trainer

# The backbone's first layers would barely move under layer decay, so their backward pass is skipped.
_MAX_FROZEN_DEPTH = 0.35
_AVERAGED_FRACTION = 0.15  # The time constant of the weights' moving average, as a fraction of the steps.
_MOSAIC_PROBABILITY = 0.4


class _AveragedNetwork(nn.Module):
    """A network on uint8 pixels with the moving average of its weights, so that Trainer saves and resumes both."""

    def __init__(self, network: Model, processor: CascadeHqpImageProcessor, step_count: int) -> None:
        super().__init__()
        self.network = network
        update = get_ema_multi_avg_fn(1 - 1 / max(_AVERAGED_FRACTION * step_count, 1))
        self.average = AveragedModel(network, multi_avg_fn=update).requires_grad_(False)
        self._normalization = processor.image_mean, processor.image_std

    def forward(self, pixel_values: Tensor, labels: dict[str, Tensor]) -> Any:
        return self.network(normalize_pixels(pixel_values, *self._normalization), labels=labels)


class _AverageUpdater(TrainerCallback):
    def __init__(self, model: _AveragedNetwork) -> None:
        self.model = model

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.model.average.update_parameters(self.model.network)


def train_with_backbone(
    state: TrainingState,
    network: Model,
    images: Sequence[AnnotatedImage],
    schedule: Schedule,
    example_count: int,
) -> tuple[Model, TrainingHistory]:
    """Return a fine-tuned copy of `network`, whose backbone is frozen again, and Trainer's log.

    The queries come from the proposal head, so SAM does not run.
    """
    network = copy.deepcopy(network)
    network.config.freeze_backbone = False
    parameters = dict(network.model.backbone.named_parameters())
    for name, depth in compute_relative_depths(parameters).items():
        parameters[name].requires_grad_(depth > _MAX_FROZEN_DEPTH)

    processor, step_count = state.processor, math.ceil(example_count / schedule.batch_size)
    settings = MosaicSettings(
        crop_size=max(processor.create_view((0, 0, 1, 1)).size),
        mosaic_probability=_MOSAIC_PROBABILITY,
        horizontal_flip=state.uses_flips,
    )
    examples = MosaicDataset(
        SourceImages(images, processor), step_count * schedule.batch_size, settings, seed=state.settings.seed
    )
    model = _AveragedNetwork(network, processor, step_count)
    history = run_trainer(
        state,
        "backbone",
        model,
        examples,
        schedule,
        has_unused_parameters=True,
        callbacks=[_AverageUpdater(model)],
    )
    network.load_state_dict(model.average.module.state_dict())
    network.config.freeze_backbone = True
    return network.eval(), history
