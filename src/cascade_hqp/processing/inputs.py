"""An image with its ground truth and proposals, and their encoding as model inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision import ops

from cascade_hqp.core.devices import upload_tensor
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.processing.detr_format import is_coco_annotation
from cascade_hqp.processing.padding import NO_OBJECT, pad_examples
from cascade_hqp.processing.resizing import render_view
from cascade_hqp.structures.boxes import scale_boxes, to_box_tensor, xywh_to_xyxy, xyxy_to_cxcywh
from cascade_hqp.structures.detections import GroundTruth, Proposals
from cascade_hqp.structures.views import View

_MIN_VISIBLE_FRACTION = 0.3


@dataclass(frozen=True)
class ImageSample:
    """An image with its optional ground truth, the loss `weights` of those objects, and its proposals."""

    loaded_image: LoadedImage
    ground_truth: GroundTruth | None = None
    proposals: Proposals | None = None
    weights: Tensor | None = None

    @classmethod
    def from_annotations(
        cls,
        image: LoadedImage,
        objects: Mapping[str, Any] | None,
        proposals: Proposals | Tensor | None = None,
    ) -> Self:
        """Read a dataset row's `objects`, or COCO annotations as DETR's processor takes them."""
        if proposals is not None and not isinstance(proposals, Proposals):
            boxes = to_box_tensor(proposals)
            proposals = Proposals(boxes, boxes.new_ones(len(boxes)))
        if objects is None:
            return cls(image, None, proposals)
        if is_coco_annotation(objects):
            rows = objects["annotations"]
            objects = {
                "bbox": [row["bbox"] for row in rows],
                "category": [row["category_id"] for row in rows],
                "iscrowd": [row.get("iscrowd", 0) for row in rows],
            }
        optional_columns = {name: objects.get(name) for name in ("iscrowd", "difficult", "area")}
        boxes_xyxy = xywh_to_xyxy(to_box_tensor(objects["bbox"]))
        ground_truth = GroundTruth.from_arrays(boxes_xyxy, objects["category"], **optional_columns)
        if objects.get("score") is None:
            return cls(image, ground_truth, proposals)
        # Correct pseudo-labels score as low as 0.1, so scores map to weights from 0.5 to 1.
        scores = torch.as_tensor(objects["score"]).float().nan_to_num(1)
        return cls(image, ground_truth, proposals, (1 + scores) / 2)

    @property
    def size(self) -> tuple[int, int]:
        return self.loaded_image.width, self.loaded_image.height

    def crop_to_view(self, view: View) -> Self:
        """Return the sample in the pixels of `view.window`, which may extend past the image's edges.

        An object with at most `_MIN_VISIBLE_FRACTION` inside the window becomes a crowd, which the loss ignores.
        """
        image = LoadedImage(render_view(self.loaded_image, view), *view.window_size)
        if view.window == (0, 0, *self.size) and not view.horizontal_flip:
            return replace(self, loaded_image=image)
        ground_truth, proposals, weights = self.ground_truth, self.proposals, self.weights
        if proposals is not None:
            boxes, visible_fraction = _clip_boxes_to_view(proposals.boxes_xyxy, view)
            proposals = proposals.with_boxes(boxes)[visible_fraction > _MIN_VISIBLE_FRACTION]
        if ground_truth is not None:
            boxes, visible_fraction = _clip_boxes_to_view(ground_truth.boxes_xyxy, view)
            iscrowd = ground_truth.iscrowd | (visible_fraction <= _MIN_VISIBLE_FRACTION)
            area = ground_truth.area * visible_fraction
            is_visible = visible_fraction > 0
            ground_truth = replace(ground_truth, boxes_xyxy=boxes, iscrowd=iscrowd, area=area)[is_visible]
            weights = None if weights is None else weights[is_visible]
        return type(self)(image, ground_truth, proposals, weights)

    def normalize_boxes(self, boxes_xyxy: Tensor) -> Tensor:
        """Convert pixel `xyxy` boxes to normalized `cxcywh`, clipped to the image."""
        width, height = self.size
        return xyxy_to_cxcywh(scale_boxes(boxes_xyxy.cpu(), 1 / width, 1 / height).clamp(0, 1))

    def to_model_inputs(self, image_mean: Sequence[float], image_std: Sequence[float]) -> dict[str, Any]:
        """Return the model's inputs without a batch dimension."""
        pixels = torch.from_numpy(np.array(self.loaded_image.image)).permute(2, 0, 1)
        example: dict[str, Any] = {
            "pixel_values": normalize_pixels(pixels, image_mean, image_std),
            "pixel_mask": torch.ones(pixels.shape[1:], dtype=torch.uint8),
            **self.to_proposal_inputs(),
        }
        if self.ground_truth is not None:
            example["labels"] = self.to_model_labels()
        return example

    def to_proposal_inputs(self) -> dict[str, Tensor]:
        """Return the model's `proposal_boxes` and `proposal_mask`, if the sample has proposals."""
        if self.proposals is None:
            return {}
        boxes = self.normalize_boxes(self.proposals.boxes_xyxy)
        boxes = boxes[(boxes[:, 2:] > 0).all(1)]
        padding = 0 if len(boxes) else 1  # Trainer can't gather an empty tensor.
        return {
            "proposal_boxes": F.pad(boxes, (0, 0, 0, padding)),
            "proposal_mask": F.pad(torch.ones(len(boxes), dtype=torch.long), (0, padding)),
        }

    def to_model_labels(self) -> dict[str, Tensor]:
        """Return the model's `labels`, with the columns of both the loss and evaluation.

        No tensor is boolean or empty, because Trainer can't pad or gather such tensors across batches.
        """
        assert self.ground_truth is not None
        columns = {
            "class_labels": self.ground_truth.labels,
            "boxes": self.normalize_boxes(self.ground_truth.boxes_xyxy),
            "area": self.ground_truth.area,
            "iscrowd": self.ground_truth.iscrowd.long(),
            "difficult": self.ground_truth.difficult.long(),
            "weight": torch.ones(len(self.ground_truth)) if self.weights is None else self.weights,
        }
        has_area = (columns["boxes"][:, 2:] > 0).all(1)
        labels = {name: column[has_area] for name, column in columns.items()}
        if not has_area.any():
            labels = {name: column.new_zeros(1, *column.shape[1:]) for name, column in labels.items()}
            labels["class_labels"] += NO_OBJECT
        return labels | {"orig_size": torch.tensor(self.size[::-1])}


def encode_inference_batch(
    samples: Sequence[ImageSample],
    image_mean: Sequence[float],
    image_std: Sequence[float],
    device: torch.device,
) -> dict[str, Tensor]:
    """Return the padded `to_model_inputs` of `samples` on `device`, without labels.

    Pixels are uploaded as uint8, and normalized on the device.
    """
    images = [sample.loaded_image.image for sample in samples]
    shape = len(images), max(image.height for image in images), max(image.width for image in images)
    pixels = np.empty((*shape, 3), np.uint8)
    pixel_mask = np.zeros(shape, np.uint8)
    for index, image in enumerate(images):
        pixels[index, : image.height, : image.width] = np.asarray(image)
        pixel_mask[index, : image.height, : image.width] = 1
    inputs = pad_examples([sample.to_proposal_inputs() for sample in samples])
    inputs |= {"pixel_values": torch.from_numpy(pixels), "pixel_mask": torch.from_numpy(pixel_mask)}
    inputs = {name: upload_tensor(values, device) for name, values in inputs.items()}
    pixel_values = normalize_pixels(inputs["pixel_values"].permute(0, 3, 1, 2), image_mean, image_std)
    if len({image.size for image in images}) > 1:
        pixel_values *= inputs["pixel_mask"][:, None]
    return inputs | {"pixel_values": pixel_values}


def normalize_pixels(pixels: Tensor, image_mean: Sequence[float], image_std: Sequence[float]) -> Tensor:
    """Normalize uint8 `(..., 3, height, width)` pixels."""
    mean, std = (
        upload_tensor(torch.tensor(values), pixels.device).view(-1, 1, 1)
        for values in (image_mean, image_std)
    )
    # Broadcasting over a channels-last tensor is several times slower on a CPU.
    return (pixels.contiguous() / 255).sub_(mean).div_(std)


def _clip_boxes_to_view(boxes_xyxy: Tensor, view: View) -> tuple[Tensor, Tensor]:
    """Return the boxes in the window's pixels, clipped to it, and the fraction of each area that remains."""
    clipped = scale_boxes(view.normalize_boxes(boxes_xyxy).clamp(0, 1), *view.window_size)
    return clipped, ops.box_area(clipped) / ops.box_area(boxes_xyxy).clamp(min=1e-9)
