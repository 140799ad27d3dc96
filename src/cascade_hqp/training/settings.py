"""What a training run can be told, and the defaults that follow from its preset and its data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from cascade_hqp.core.validation import validated_dataclass
from cascade_hqp.io.outputs import AnyPath
from cascade_hqp.training.augmentation import Augmentation


@validated_dataclass
class TrainingSettings:
    """Settings of `train_detector`. None means the default for the preset and the size of the data.

    Attributes:
        preset: The stages to run. `base` and `nano` start from their pretrained bases, `small` and `paper` from
            scratch. By default it is `base`, or the preset that can train the `init` or `backbone` given.
        init: A checkpoint to start from. Classes that it shares with the data keep their weights.
        keep_classes: Whether the classes of `init` that the data lacks stay in the model, unchanged.
        quick: Fit the kernel head and stop.
        nano: Whether the `base` preset also trains a nano network, and fuses it with the kernel head.
        tune_backbone: Whether the `base` preset also tries to fine-tune the backbone. By default it does from 300
            images, or from 50 on a GPU.
        unlabelled: Images, directories or videos that the teacher labels for the nano network.
        teacher: A `Detector` or its name, instead of a kernel head fitted to the labels.
        backbone: Any checkpoint that `AutoBackbone` knows.
        image_size: The side of a square with the area of the model's input. For the nano model, its long side.
        zoom: Above 1, images are also seen this many times as large, in tiles.
        model: Fields of `CascadeHqpConfig`.
        proposals: A proposal preset.
        sam_model: Another SAM for that preset.
        flip: Whether to train on horizontally flipped images too. By default, held-out images decide.
        batch_size: Images in a step, over all processes.
        limit: The number of images to take from the start of each dataset.
        patience: Stop after this many validations without a better AP.
        keep: The weights that validate `best`, or the `last` ones.
        report_to: Trainer's loggers, such as `tensorboard`.
    """

    preset: Literal["base", "nano", "small", "paper"] | None = None
    init: AnyPath | None = None
    keep_classes: bool = True
    quick: bool = False
    nano: bool = True
    tune_backbone: bool | None = None
    unlabelled: Sequence[AnyPath] = ()
    teacher: Any = None
    backbone: AnyPath | None = None
    image_size: Annotated[int, Field(ge=32, le=4096)] | None = None
    zoom: Annotated[float, Field(ge=1, le=64)] | None = None
    model: Mapping[str, Any] = field(default_factory=dict)
    proposals: str | None = None
    sam_model: AnyPath | None = None
    flip: bool | None = None
    epochs: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    learning_rate: NonNegativeFloat | None = None
    limit: PositiveInt | None = None
    patience: PositiveInt | None = None
    keep: Literal["best", "last"] = "best"
    seed: NonNegativeInt = 0
    report_to: Sequence[str] = ()


@dataclass(frozen=True)
class Schedule:
    """A run's optimization settings, with every default resolved. `training.json` stores these fields.

    Attributes:
        warmup_share: The fraction of the steps in which the learning rate rises.
        decay_share: The last fraction of the steps, in which it falls to 0.
        cached_views: How many views of an image the epochs cycle through, where features are cached.
        backbone_rate_factor: The backbone's learning rate, relative to `learning_rate`.
        backbone_input_factor: The rate of the backbone's first layer, relative to that of its last.
        max_device_batch_size: Larger batches are accumulated over several forward passes.
        shuffle: False for examples that are random already, and whose order matters.
    """

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    warmup_share: float = 0.05
    decay_share: float = 0.6
    augmentation: Augmentation | None = None
    cached_views: int = 1
    max_gradient_norm: float = 0.1
    backbone_rate_factor: float = 0.1
    backbone_input_factor: float = 1.0
    max_device_batch_size: int | None = None
    shuffle: bool = True


NANO_SCHEDULE = Schedule(
    epochs=1,
    batch_size=8,
    learning_rate=1.5e-3,
    weight_decay=0.05,
    max_gradient_norm=10.0,
    backbone_rate_factor=0.3,
    shuffle=False,
)
_MIN_NANO_EXAMPLES = 4000
BACKBONE_SCHEDULE = Schedule(
    epochs=1,
    batch_size=16,
    learning_rate=6e-4,
    weight_decay=0.02,
    backbone_rate_factor=0.15,
    backbone_input_factor=0.07,
    shuffle=False,
)
# Mosaics for each square root of the image count.
_BACKBONE_GPU_EXAMPLES, _BACKBONE_CPU_EXAMPLES = 500, 200


def get_default_epochs(image_count: int) -> int:
    """Return Cascade HQP-DETR's epoch count. More images train for more steps, in fewer epochs."""
    return min(max(round(160 / math.sqrt(image_count)), 6), 40)


def create_schedule(
    settings: TrainingSettings, image_count: int, *, pretrained: bool, horizontal_flip: bool
) -> Schedule:
    """Resolve the defaults of Cascade HQP-DETR."""
    epochs = get_default_epochs(image_count)
    batch_size = 4 if image_count < 5000 else 16
    if settings.preset == "paper":
        augmentation = Augmentation(object_zoom=0, colour=0, blur=0)
        # The paper's model needs gigabytes for each image.
        schedule = Schedule(
            12, 24, 7.5e-5, 1e-4, warmup_share=0.0, decay_share=1 / 12, max_device_batch_size=6
        )
    elif pretrained:
        augmentation = Augmentation(
            zoom=1.3, object_zoom=0
        )  # Views stay near the scale chosen for the objects.
        schedule = Schedule(epochs, batch_size, learning_rate=1.5e-3, weight_decay=1e-2)
    else:
        augmentation = Augmentation()
        schedule = Schedule(epochs, batch_size, learning_rate=5e-4, weight_decay=5e-2)
    schedule = _apply_overrides(schedule, settings, ("epochs", "batch_size", "learning_rate"))
    return replace(
        schedule,
        augmentation=augmentation if horizontal_flip else replace(augmentation, flip=0),
        cached_views=1 + math.ceil(schedule.epochs / (7 if pretrained else 2)),
    )


def create_nano_schedule(settings: TrainingSettings, image_count: int) -> tuple[Schedule, int]:
    """Return the nano model's schedule, and the number of mosaics in its single pass."""
    example_count = max(round(1000 * math.sqrt(image_count)), _MIN_NANO_EXAMPLES)
    if settings.epochs is not None:
        example_count = settings.epochs * image_count
    return _apply_overrides(NANO_SCHEDULE, settings, ("batch_size", "learning_rate")), example_count


def create_backbone_schedule(
    settings: TrainingSettings, image_count: int, device: torch.device
) -> tuple[Schedule, int]:
    """Return the schedule that fine-tunes the backbone, and the number of mosaics in its single pass."""
    schedule, example_count = BACKBONE_SCHEDULE, _BACKBONE_GPU_EXAMPLES * math.sqrt(image_count)
    if device.type == "cpu":
        schedule = replace(schedule, batch_size=8, max_device_batch_size=4)
        example_count = _BACKBONE_CPU_EXAMPLES * math.sqrt(image_count)
    if settings.epochs is not None:
        example_count *= settings.epochs / get_default_epochs(image_count)
    return _apply_overrides(schedule, settings, ("batch_size",)), math.ceil(example_count)


def _apply_overrides(schedule: Schedule, settings: TrainingSettings, names: Sequence[str]) -> Schedule:
    overrides = {name: getattr(settings, name) for name in names}
    return replace(schedule, **{name: value for name, value in overrides.items() if value is not None})
