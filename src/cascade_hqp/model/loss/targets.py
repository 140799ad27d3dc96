"""The ground truth of a batch: the `labels` that the models take, and the form that the losses use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.core.errors import InputError
from cascade_hqp.processing.padding import NO_OBJECT, pad_examples
from cascade_hqp.structures.boxes import compute_intersection_area, cxcywh_to_xyxy

# One dict of padded tensors, or DETR's list with a dict for each image.
Labels = Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]

_OPTIONAL_OBJECT_COLUMNS = ("iscrowd", "weight")
_OPTIONAL_IMAGE_COLUMNS = ("size", "proposal_boxes", "proposal_mask", "class_mask")


def normalize_labels(labels: Labels) -> Mapping[str, Tensor]:
    """Return `labels` as one dict of padded tensors."""
    if isinstance(labels, Mapping):
        return labels
    for index, image_labels in enumerate(labels):
        if not isinstance(image_labels, Mapping) or not {"class_labels", "boxes"} <= image_labels.keys():
            raise InputError(
                f"labels[{index}] must be a dict with `class_labels` and `boxes`. "
                "Pass `annotations=` to the image processor, or use `DetectionCollator`."
            )
    shared_names = set.intersection(*(set(image_labels) for image_labels in labels))
    return pad_examples([_select_columns(image_labels, shared_names) for image_labels in labels])


def _select_columns(labels: Mapping[str, Tensor], names: set[str]) -> dict[str, Tensor]:
    """Return the columns of one image that the models use, with a padding row if it has no objects."""
    padding = 0 if len(labels["class_labels"]) else 1
    columns = {
        "class_labels": F.pad(labels["class_labels"].long(), (0, padding), value=NO_OBJECT),
        "boxes": F.pad(labels["boxes"].float().reshape(-1, 4), (0, 0, 0, padding)),
    }
    columns |= {name: F.pad(labels[name], (0, padding)) for name in _OPTIONAL_OBJECT_COLUMNS if name in names}
    return columns | {name: labels[name] for name in _OPTIONAL_IMAGE_COLUMNS if name in names}


def restore_pixel_mask(labels: Mapping[str, Tensor], pixel_values: Tensor) -> Tensor | None:
    """Return the `pixel_mask` that a collator dropped, if `labels` hold each image's unpadded `size`."""
    if "size" not in labels:
        return None
    heights, widths = labels["size"].to(pixel_values.device).unbind(1)
    rows = torch.arange(pixel_values.shape[2], device=pixel_values.device) < heights[:, None]
    columns = torch.arange(pixel_values.shape[3], device=pixel_values.device) < widths[:, None]
    return (rows[:, :, None] & columns[:, None, :]).to(torch.uint8)


@dataclass(frozen=True)
class Targets:
    """Padded objects. `boxes` is `(batch, objects, 4)` `cxcywh`, and the rest are `(batch, objects)`.

    Attributes:
        valid: False for padding and for crowds.
        crowd: Ignore regions, which are neither an object nor background.
        weights: The loss weight of each object: lower for a pseudo-label with a low score, and otherwise 1.
    """

    classes: Tensor
    boxes: Tensor
    valid: Tensor
    crowd: Tensor
    weights: Tensor

    @classmethod
    def from_labels(cls, labels: Mapping[str, Tensor], num_classes: int) -> Self:
        """Read `labels` in the form that `normalize_labels` returns."""
        classes = labels["class_labels"]
        if (classes >= num_classes).any():
            raise InputError(
                f"A label is {int(classes.max())}, but the model has {num_classes} classes. "
                "Load it with `id2label=` and `ignore_mismatched_sizes=True`."
            )
        is_present = classes >= 0
        is_crowd = labels.get("iscrowd", torch.zeros_like(classes)) == 1
        boxes = torch.where(is_present[..., None], labels["boxes"].float(), 0.5)
        weights = labels.get("weight", torch.ones_like(classes)).float()
        return cls(classes.clamp(min=0), boxes, is_present & ~is_crowd, is_present & is_crowd, weights)

    def repeat(self, times: int) -> Self:
        return type(self)(*(torch.cat([column] * times, dim=1) for column in vars(self).values()))

    def gather_by_index(self, indices: Tensor) -> Self:
        """Return the target of each query, from `(batch, queries)` indices in which -1 means none."""
        index = torch.arange(len(indices), device=indices.device)[:, None], indices.clamp(min=0)
        return type(self)(
            self.classes[index], self.boxes[index], indices >= 0, self.crowd[index], self.weights[index]
        )

    @torch.no_grad()
    def is_in_crowd(self, boxes_xyxy: Tensor) -> Tensor:
        """Return which of `(batch, count, 4)` boxes have over half of their area inside a crowd."""
        if not self.crowd.any():
            return torch.zeros_like(boxes_xyxy[..., 0], dtype=torch.bool)
        intersection = compute_intersection_area(boxes_xyxy[:, :, None], cxcywh_to_xyxy(self.boxes)[:, None])
        areas = compute_intersection_area(boxes_xyxy, boxes_xyxy)
        return (intersection * self.crowd[:, None]).amax(-1) > 0.5 * areas
