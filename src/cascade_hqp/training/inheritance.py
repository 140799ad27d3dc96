"""State inherited from the starting checkpoint, and preservation of the classes that the new data lacks."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Self

import torch
from transformers import PreTrainedModel

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.classes import match_classes
from cascade_hqp.io.provenance import TrainingRecord, read_checkpoint_file
from cascade_hqp.model.modeling import CascadeHqpForObjectDetection as Model
from cascade_hqp.training.checkpoint import SUMMARY_NAME

BASE_CLASS_NAMES = ["object"]


@dataclass(frozen=True)
class InheritedState:
    """The state of the starting checkpoint, apart from its weights.

    Attributes:
        record: Its training images.
        forbids_flip: Whether it was trained without horizontal flips.
        retained_classes: Its classes that the new data lacks. They have the model's last labels.
    """

    record: TrainingRecord
    forbids_flip: bool
    retained_classes: list[str]

    @classmethod
    def from_model(cls, model: PreTrainedModel, data_class_count: int) -> Self:
        """Read the files of the checkpoint that `model` was loaded from, if any."""
        checkpoint = model.name_or_path
        text = read_checkpoint_file(checkpoint, SUMMARY_NAME) if checkpoint else ""
        try:
            summary = json.loads(text or "{}")
        except ValueError as error:
            raise InputError(
                f"{SUMMARY_NAME} in '{checkpoint}' is damaged: {error}. Restore or delete the file."
            ) from error
        return cls(
            TrainingRecord.from_checkpoint(checkpoint),
            summary.get("horizontal_flip") is False,
            list(model.config.id2label.values())[data_class_count:],
        )


def append_retained_classes(names: Sequence[str], source: Model) -> list[str]:
    """Return `names`, followed by the classes of `source` that match none of them."""
    old_names = list(source.config.id2label.values())
    if old_names == BASE_CLASS_NAMES and source.model.kernel_head is None:  # The class-agnostic base.
        return list(names)
    matched_labels = set(match_classes(names, old_names))
    return [*names, *(name for label, name in enumerate(old_names) if label not in matched_labels)]


def find_retained_overlaps(
    old_pairs: Sequence[Sequence[int]] | None, old_labels: Sequence[int | None], data_class_count: int
) -> list[list[int]]:
    """Return the pairs of labels that may share a box, among those that include a retained class.

    Two old classes keep their relation. No labels relate a new class to a retained one, so those may share a box:
    otherwise the new class could suppress the retained one.

    Args:
        old_pairs: The checkpoint's `overlapping_classes`.
        old_labels: The checkpoint's label for each of the model's classes, or None for a new class.
    """
    allowed_pairs = None if old_pairs is None else {frozenset(pair) for pair in old_pairs}
    pairs = []
    for first, second in product(range(len(old_labels)), range(data_class_count, len(old_labels))):
        old_pair = frozenset((old_labels[first], old_labels[second]))
        if first < second and (allowed_pairs is None or None in old_pair or old_pair in allowed_pairs):
            pairs.append([first, second])
    return pairs


@contextmanager
def freeze_retained_classes(model: Model, retained_count: int, *, trains_proposals: bool) -> Iterator[None]:
    """Train only the class layers' rows of the other classes, if `retained_count` is not 0.

    Every other weight affects the retained classes, and without their images nothing would limit its drift.

    Args:
        trains_proposals: Whether the proposal head is new, and so must be trained too.
    """
    if not retained_count:
        yield
        return
    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    class_parameters = [parameter for layer in model.get_class_layers() for parameter in layer.parameters()]
    retained_rows = [parameter.detach()[-retained_count:].clone() for parameter in class_parameters]

    def mask_gradient(gradient: torch.Tensor) -> torch.Tensor:
        return torch.cat([gradient[:-retained_count], torch.zeros_like(gradient[-retained_count:])])

    model.requires_grad_(False)
    hooks = [parameter.requires_grad_().register_hook(mask_gradient) for parameter in class_parameters]
    if trains_proposals and model.model.proposal_head is not None:
        model.model.proposal_head.requires_grad_()
    try:
        yield
    finally:
        for hook, parameter, rows in zip(hooks, class_parameters, retained_rows, strict=True):
            hook.remove()
            parameter.data[-retained_count:] = rows  # Weight decay also changes rows without a gradient.
        for parameter in trainable_parameters:
            parameter.requires_grad_()
