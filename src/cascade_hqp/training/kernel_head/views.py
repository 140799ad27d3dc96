"""The views of an image to which the kernel head is fitted, and the network's boxes in them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from cascade_hqp.core.devices import autocast, get_fastest_dtype
from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.kernel import prepend_input_proposals
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor, DetectionBatch
from cascade_hqp.processing.inputs import ImageSample
from cascade_hqp.processing.padding import pad_examples
from cascade_hqp.structures.boxes import (
    compute_box_iou,
    compute_intersection_area,
    cxcywh_to_xyxy,
    scale_boxes,
)
from cascade_hqp.structures.detections import GroundTruth
from cascade_hqp.structures.tiling import Tile
from cascade_hqp.structures.views import View
from cascade_hqp.training.features import FeatureCache

_TRAINING_TILE_FRACTION = 0.25
_MAX_IMAGES_FOR_FLIPS = 100


@dataclass(frozen=True)
class EncodedCrop:
    """One `view` of an image. `tile` is None for a flipped view, which inference never uses.

    Attributes:
        inputs: The model's inputs and the backbone's features, as a batch of one on the CPU.
        ground_truth: The objects, in pixels of the view's window.
        weights: The sample weight of each object.
    """

    inputs: Mapping[str, Any]
    ground_truth: GroundTruth
    weights: Tensor
    view: View
    tile: Tile | None

    @property
    def features(self) -> FeatureMap:
        pixels = FeatureMap.from_unpadded(self.inputs["pixel_values"])
        return FeatureMap(self.inputs["backbone_features"], self.inputs["backbone_extent"], pixels=pixels)

    @property
    def normalized_ground_truth_boxes(self) -> Tensor:
        width, height = self.view.window_size
        return scale_boxes(self.ground_truth.boxes_xyxy, 1 / width, 1 / height)

    def compute_ious(self, boxes: Tensor) -> Tensor:
        """Return the `(boxes, objects)` IoU of normalized `cxcywh` boxes with the objects. It is 0 for crowds."""
        iou = compute_box_iou(cxcywh_to_xyxy(boxes)[:, None], self.normalized_ground_truth_boxes)
        return iou * ~self.ground_truth.iscrowd

    def compute_class_ious(self, boxes: Tensor, class_count: int) -> Tensor:
        """Return each box's best IoU with an object of each class."""
        iou = self.compute_ious(boxes)
        labels = self.ground_truth.labels.expand_as(iou)
        return iou.new_zeros(len(iou), class_count).scatter_reduce(1, labels, iou, "amax")

    def is_ignored(self, boxes: Tensor) -> Tensor:
        """Return a mask of the boxes that lie mostly inside a crowd and match no other object."""
        crowd_boxes = self.normalized_ground_truth_boxes[self.ground_truth.iscrowd]
        intersections = compute_intersection_area(cxcywh_to_xyxy(boxes)[:, None], crowd_boxes)
        is_in_crowd = (intersections > 0.5 * boxes[:, 2:].prod(1, keepdim=True)).any(1)
        return is_in_crowd & (self.compute_ious(boxes) < 0.5).all(1)


@dataclass(frozen=True, eq=False)
class DecodedView:
    """The boxes in a crop, on the CPU: `input_proposal_count` unrefined proposals, then the decoder's boxes.

    Attributes:
        boxes: `(queries, 4)`, normalized `cxcywh`.
        logits: The network's, `(queries, classes)`.
    """

    crop: EncodedCrop
    boxes: Tensor
    logits: Tensor
    input_proposal_count: int

    @property
    def is_decoded(self) -> Tensor:
        return torch.arange(len(self.boxes)) >= self.input_proposal_count


def generate_inference_crops(
    sample: ImageSample, processor: CascadeHqpImageProcessor, cache: FeatureCache
) -> Iterator[EncodedCrop]:
    """Yield the views that inference uses."""
    return (_encode_crop(sample, processor, cache, tile) for tile in processor.get_tiles(sample.size))


def generate_training_crops(
    sample: ImageSample, processor: CascadeHqpImageProcessor, cache: FeatureCache, *, horizontal_flip: bool
) -> Iterator[EncodedCrop]:
    """Yield the whole image or the tiles with the most objects, each followed by its flip if `horizontal_flip`."""
    tiles = processor.get_tiles(sample.size)
    for tile in _select_tiles(sample, tiles, count_training_tiles(len(tiles))):
        yield _encode_crop(sample, processor, cache, tile)
        if horizontal_flip:
            yield _encode_crop(sample, processor, cache, tile, horizontal_flip=True)


def count_training_tiles(tile_count: int) -> int:
    return math.ceil(_TRAINING_TILE_FRACTION * tile_count)


def should_add_flips(processor: CascadeHqpImageProcessor, image_count: int) -> bool:
    """Return whether there are so few views that flipped copies justify doubling the time."""
    return processor.zoom == 1 and image_count <= _MAX_IMAGES_FOR_FLIPS


def _encode_crop(
    sample: ImageSample,
    processor: CascadeHqpImageProcessor,
    cache: FeatureCache,
    tile: Tile,
    *,
    horizontal_flip: bool = False,
) -> EncodedCrop:
    view = processor.create_view(tile.window, horizontal_flip=horizontal_flip)
    sample = sample.crop_to_view(view)
    ground_truth = GroundTruth.from_arrays([], []) if sample.ground_truth is None else sample.ground_truth
    weights = torch.ones(len(ground_truth)) if sample.weights is None else sample.weights
    inputs = pad_examples([cache.encode_sample(sample, processor)])
    return EncodedCrop(inputs, ground_truth, weights, view, None if horizontal_flip else tile)


def _select_tiles(sample: ImageSample, tiles: list[Tile], count: int) -> list[Tile]:
    """Select `count` tiles greedily by the objects that each adds, with more weight for those of rare classes."""
    ground_truth = sample.ground_truth
    if len(tiles) <= count or ground_truth is None:
        return tiles
    tiles = Random(len(ground_truth)).sample(tiles, len(tiles))
    is_assigned = torch.stack([tile.is_assigned(ground_truth.boxes_xyxy) for tile in tiles]).float()
    object_weights = ground_truth.labels.bincount()[ground_truth.labels] ** -0.5
    selected_indices: list[int] = []
    for _ in range(count):
        gains = is_assigned @ object_weights
        gains[selected_indices] = -1
        best_index = int(gains.argmax())
        selected_indices.append(best_index)
        object_weights = object_weights * (1 - is_assigned[best_index])
    return [tiles[index] for index in selected_indices]


@torch.no_grad()
def decode_crop(model: Any, crop: EncodedCrop) -> DecodedView:
    """Run the network on `crop`, skipping any kernel head."""
    batch = DetectionBatch(dict(crop.inputs)).to(model.device)
    network = model.model
    with autocast(model.device, get_fastest_dtype(model.device)):
        cached = FeatureMap(batch["backbone_features"].float(), batch["backbone_extent"])
        features = network.extract_features(batch["pixel_values"], cached=cached)
        anchors = network.build_anchors(features, batch.get("proposal_boxes"), batch.get("proposal_mask"))
        decoded = network.decode_anchors(features, {"reported": anchors.output_anchors}).predictions[
            "reported"
        ]
    joined = prepend_input_proposals(decoded, anchors.input_proposals)
    boxes = joined.boxes[0, -1, joined.valid[0]].cpu()
    logits = joined.logits[0, -1, joined.valid[0]].cpu()
    # Use float16, because hundreds of views stay in memory.
    crop = replace(crop, inputs={**crop.inputs, "pixel_values": crop.inputs["pixel_values"].half()})
    return DecodedView(crop, boxes, logits, int(joined.valid.sum() - decoded.valid.sum()))
