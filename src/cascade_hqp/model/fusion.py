"""The nano network as a branch of Cascade HQP-DETR: its boxes become queries, and its predictions are fused."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cascade_hqp.core.devices import autocast
from cascade_hqp.core.indexing import gather_rows
from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.nano.configuration import CascadeHqpNanoConfig
from cascade_hqp.model.nano.network import NanoNetwork, create_anchors
from cascade_hqp.model.network.backbone import FeatureMap, create_pixel_map, is_inside_image
from cascade_hqp.model.network.kernel import vote_boxes
from cascade_hqp.model.network.proposal_head import demote_duplicates
from cascade_hqp.model.network.queries import DecoderOutput, QueryPredictions
from cascade_hqp.structures.boxes import compute_box_iou, cxcywh_to_xyxy, xyxy_to_cxcywh

_BOX_COUNT = 100
_CANDIDATES_PER_BOX = 6
_DUPLICATE_IOU = 0.6
# Between these IoUs, the fraction of its score with which a box supports another rises from 0 to 1.
_SUPPORT_IOUS = (0.4, 0.8)
_EPSILON = 1e-7


@dataclass(frozen=True)
class ScoredBoxes:
    """`(batch, boxes, classes)` probabilities, which are 0 for padding, and normalized `cxcywh` boxes."""

    scores: Tensor
    boxes: Tensor

    @property
    def valid(self) -> Tensor:
        return self.scores.amax(-1) > 0


class NanoBranch(nn.Module):
    """A trained nano network. Like the kernel head, it is frozen, and takes no part in the loss.

    Attributes:
        pixel_mean: With `pixel_std`, the image processor's normalization, which the nano network does not use.
        score_weights: For each class, the weight of the nano network's score, against the kernel head's.
        box_weights: The same for the edges of a box.
    """

    def __init__(self, config: CascadeHqpConfig) -> None:
        super().__init__()
        assert config.nano is not None
        self.network = NanoNetwork(CascadeHqpNanoConfig(num_labels=config.num_labels, **config.nano))
        self.input_size = config.nano_input_size
        self.pixel_mean = nn.Buffer(torch.zeros(3, 1, 1))
        self.pixel_std = nn.Buffer(torch.ones(3, 1, 1))
        self.score_weights: Tensor = nn.Buffer(torch.zeros(config.num_labels))
        self.box_weights: Tensor = nn.Buffer(torch.zeros(config.num_labels))

    def forward(self, pixel_values: Tensor, pixel_mask: Tensor | None = None) -> ScoredBoxes:
        """Return the best distinct boxes of each image, best first."""
        pixels = pixel_values.float() * self.pixel_std + self.pixel_mean
        if pixel_mask is not None:
            pixels = pixels * pixel_mask[:, None]
        image_sizes = create_pixel_map(pixels, pixel_mask).valid_size
        long_sides = image_sizes.amax(1, keepdim=True)
        square = self._letterbox(pixels, long_sides)
        dense = self.network(square.to(self.network.classifier.weight.dtype))
        box_scales = (long_sides / image_sizes / self.input_size).tile(2)[:, None]
        boxes_xyxy = (dense.boxes_xyxy * box_scales).clamp(0, 1)
        centers, _ = create_anchors(dense.grid_shapes, pixels.device)
        is_valid = is_inside_image(centers.T * box_scales[..., :2])
        return _select_distinct_boxes(
            dense.logits.sigmoid() * is_valid[..., None], xyxy_to_cxcywh(boxes_xyxy)
        )

    def _letterbox(self, pixels: Tensor, long_sides: Tensor) -> Tensor:
        """Resize each image to fit `input_size`, and pad it with black.

        One shape for all images makes the network independent of its batch, and quick to trace for export.
        """
        steps = (torch.arange(self.input_size, device=pixels.device) + 0.5) / self.input_size
        grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)
        extents = long_sides / FeatureMap.from_unpadded(pixels).valid_size
        return F.grid_sample(pixels, 2 * grid * extents[:, None, None] - 1, align_corners=False)

    def fuse_queries(self, decoded: DecoderOutput, nano: ScoredBoxes) -> DecoderOutput:
        """Append the `nano` boxes to the reported queries, and fuse the last layer's predictions with them."""
        reported, box_count = decoded.predictions["reported"], nano.boxes.shape[1]
        scores = reported.logits[:, -1].float().sigmoid() * reported.valid[..., None]
        fused = fuse_boxes(
            ScoredBoxes(scores, reported.boxes[:, -1]), nano, self.score_weights, self.box_weights
        )

        def append_queries(layer_values: Tensor, nano_values: Tensor) -> Tensor:
            return torch.cat(
                [layer_values, nano_values[:, None].expand(-1, layer_values.shape[1], -1, -1)], 2
            )

        def replace_last_layer(layer_values: Tensor, fused_values: Tensor) -> Tensor:
            appended = append_queries(layer_values, fused_values[:, -box_count:])
            return torch.cat([appended[:, :-1], fused_values[:, None]], dim=1)

        predictions = QueryPredictions(
            replace_last_layer(reported.logits.float(), compute_logits(fused.scores)),
            replace_last_layer(reported.boxes, fused.boxes),
            append_queries(reported.anchors, nano.boxes),
            torch.cat([reported.valid, nano.valid], dim=1),
        )
        states = F.pad(decoded.states, (0, 0, 0, box_count))
        return DecoderOutput({"reported": predictions}, states, decoded.maps)

    def resize_outputs(self, source_indices: Sequence[int | None]) -> None:
        """Keep the classes at `source_indices`, in that order, and for None add one that the branch ignores."""
        self.network.resize_outputs(source_indices)
        rows = [len(self.score_weights) if source is None else source for source in source_indices]
        self.score_weights = F.pad(self.score_weights, (0, 1))[rows]
        self.box_weights = F.pad(self.box_weights, (0, 1))[rows]


def _select_distinct_boxes(scores: Tensor, boxes: Tensor) -> ScoredBoxes:
    """Keep the `_BOX_COUNT` best anchors that Fast NMS leaves, with boxes for which their duplicates vote."""
    candidate_count = min(_CANDIDATES_PER_BOX * _BOX_COUNT, scores.shape[1])
    best_scores, indices = scores.amax(-1).topk(candidate_count)
    scores, boxes = gather_rows(scores, indices), gather_rows(boxes, indices)
    ranks = demote_duplicates(cxcywh_to_xyxy(boxes), best_scores, _DUPLICATE_IOU)
    ranks, indices = ranks.topk(min(_BOX_COUNT, candidate_count))
    voted_boxes = vote_boxes(compute_logits(scores), boxes, best_scores > 0)
    return ScoredBoxes(
        gather_rows(scores, indices) * (ranks > 0)[..., None], gather_rows(voted_boxes, indices)
    )


def fuse_boxes(
    first: ScoredBoxes, second: ScoredBoxes, score_weights: Tensor, box_weights: Tensor
) -> ScoredBoxes:
    """Return the boxes of `first`, then those of `second`, each averaged with its best match in the other set.

    Args:
        score_weights: `(classes,)`, the weight of `second` in a score. A box without a match is averaged with 0.
        box_weights: `(classes,)`, the weight of `second` in the edges of a box, if both have equal scores.
    """
    iou = compute_box_iou(cxcywh_to_xyxy(first.boxes)[:, :, None], cxcywh_to_xyxy(second.boxes)[:, None])
    overlap = ((iou - _SUPPORT_IOUS[0]) / (_SUPPORT_IOUS[1] - _SUPPORT_IOUS[0])).clamp(0, 1)
    with autocast(iou.device, torch.float32):
        agreement = overlap * (first.scores @ second.scores.mT)
    parts = (
        _blend_with_matches(first, second, overlap, agreement, score_weights, box_weights),
        _blend_with_matches(second, first, overlap.mT, agreement.mT, 1 - score_weights, 1 - box_weights),
    )
    return ScoredBoxes(
        torch.cat([x.scores for x in parts], dim=1), torch.cat([x.boxes for x in parts], dim=1)
    )


def _blend_with_matches(
    source: ScoredBoxes,
    other: ScoredBoxes,
    overlap: Tensor,
    agreement: Tensor,
    score_weights: Tensor,
    box_weights: Tensor,
) -> ScoredBoxes:
    """Blend each box of `source` with the box of `other` with the highest `agreement`. The weights are `other`'s."""
    match_indices = agreement.argmax(-1)
    support = overlap.gather(2, match_indices[..., None]) * gather_rows(other.scores, match_indices)
    scores = (1 - score_weights) * source.scores + score_weights * support
    best_classes = scores.argmax(-1, keepdim=True)
    match_weight = (box_weights * support).gather(2, best_classes)
    source_weight = ((1 - box_weights) * source.scores).gather(2, best_classes)
    fraction = match_weight / (match_weight + source_weight + _EPSILON)
    return ScoredBoxes(
        scores, source.boxes + fraction * (gather_rows(other.boxes, match_indices) - source.boxes)
    )


def compute_logits(scores: Tensor) -> Tensor:
    """Invert the sigmoid. The result is finite for a score of 0 or 1."""
    return (scores + _EPSILON).log() - (1 - scores + _EPSILON).log()
