"""The annotation and label formats of DETR's image processor, on which Transformers' recipes are built."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from cascade_hqp.processing.padding import NO_OBJECT

_OBJECT_COLUMNS = ("class_labels", "boxes", "area", "iscrowd")


def is_coco_annotation(annotation: Any) -> bool:
    """Return whether one image's `annotation` is `{"image_id": ..., "annotations": [...]}`."""
    return isinstance(annotation, Mapping) and "annotations" in annotation


def to_detr_labels(example: Mapping[str, Any], annotation: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the unpadded labels of one encoded `example`.

    The recipes' collator keeps only `pixel_values` and `labels`. So the labels also hold the unpadded `size` and
    any proposals, from which the model restores its other inputs.
    """
    is_object = example["labels"]["class_labels"] != NO_OBJECT
    labels = {name: example["labels"][name][is_object] for name in _OBJECT_COLUMNS}
    labels["orig_size"] = example["labels"]["orig_size"]
    labels["size"] = torch.tensor(example["pixel_mask"].shape)
    if isinstance(annotation.get("image_id"), Integral):
        labels["image_id"] = torch.tensor([int(annotation["image_id"])])
    if "proposal_boxes" in example:
        labels["proposal_boxes"] = example["proposal_boxes"]
        labels["proposal_mask"] = example["proposal_mask"]
    return labels
