"""Proposals from the detector's own features: all of them without SAM, and with it those that SAM lacks."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cascade_hqp.core.indexing import gather_rows
from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.network.backbone import FeatureMap, is_inside_image
from cascade_hqp.model.network.layers import PRIOR_LOGIT, ConstantLinear
from cascade_hqp.model.network.queries import Anchors
from cascade_hqp.structures.boxes import compute_box_iou, cxcywh_to_xyxy, xyxy_to_cxcywh

# Level n predicts boxes whose size is about MIN_BOX_SIZE * LEVEL_RATIO ** n cells.
MIN_BOX_SIZE, LEVEL_RATIO = 1.5, 2.7
_CHANNELS = 128
_DUPLICATE_IOU = 0.7


def demote_duplicates(boxes_xyxy: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Subtract 1 from the sorted `(batch, boxes)` scores of boxes that overlap a better one. This is Fast NMS."""
    max_iou = compute_box_iou(boxes_xyxy[:, :, None], boxes_xyxy[:, None]).triu(1).amax(1)
    return scores - (max_iou > iou_threshold).float()


@dataclass(frozen=True)
class DenseBoxes:
    """A box for each feature cell and level, as fractions of the image.

    Attributes:
        logits: `(batch, cells, levels)` objectness.
        boxes_xyxy: `(batch, cells, levels, 4)`.
        centers: `(batch, cells, 2)`.
        valid_size: `(batch, 2)`, the column count and the row count.
    """

    logits: Tensor
    boxes_xyxy: Tensor
    centers: Tensor
    valid_size: Tensor

    @torch.no_grad()
    def select_top_anchors(self, count: int) -> Anchors:
        """Return the best distinct boxes. With too few cells, the rest of the `count` are not valid."""
        scores = torch.where(is_inside_image(self.centers)[..., None], self.logits.sigmoid(), -2.0).flatten(1)
        # A number of queries that doesn't depend on the image's size makes the export far simpler.
        scores, top_indices = F.pad(scores, (0, 5 * count), value=-2.0).topk(5 * count)
        boxes = F.pad(self.boxes_xyxy.flatten(1, 2).clamp(0, 1), (0, 0, 0, 5 * count))
        boxes = gather_rows(boxes, top_indices)
        ranking_scores = demote_duplicates(boxes, scores, _DUPLICATE_IOU)
        kept_indices = ranking_scores.topk(count).indices
        return Anchors(xyxy_to_cxcywh(boxes), ranking_scores > -1.5).gather_by_index(kept_indices)


@dataclass(frozen=True)
class InitialAnchors:
    """A batch's anchors before the decoder.

    Attributes:
        output_anchors: Those whose predictions the model returns.
        input_proposals: The caller's proposals, usually SAM's.
        dense: The proposal head's output, if it ran.
        auxiliary_anchors: The proposal head's anchors, if they are only trained on.
    """

    output_anchors: Anchors
    input_proposals: Anchors | None
    dense: DenseBoxes | None = None
    auxiliary_anchors: Anchors | None = None


class ProposalHead(nn.Module):
    """Dilated convolutions that give each cell a box and its objectness.

    With several levels a cell has a box of each size, since it may show a helmet, a head and a person. `probe` then
    adds task-specific objectness, which is fitted in closed form.
    """

    def __init__(self, config: CascadeHqpConfig, channels: int) -> None:
        super().__init__()
        self.levels = config.proposal_levels
        self.projection = nn.Linear(channels, _CHANNELS)
        self.norms = nn.ModuleList(nn.LayerNorm(_CHANNELS) for _ in range(4))
        self.convolutions = nn.ModuleList(
            nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=step, dilation=step) for step in (1, 2, 4, 7)
        )
        self.objectness = ConstantLinear(_CHANNELS, self.levels, PRIOR_LOGIT)
        self.edges = ConstantLinear(_CHANNELS, 4 * self.levels, -2.0 if self.levels == 1 else 0.0)
        self.probe = ConstantLinear(channels, self.levels) if self.levels > 1 else None

    def forward(self, features: FeatureMap) -> DenseBoxes:
        centers = features.compute_cell_centers()
        cells = features.values.permute(0, 2, 3, 1)
        states = self.projection(cells)
        is_inside = is_inside_image(centers).reshape(*states.shape[:3], 1)
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            activated = (F.relu(norm(states)) * is_inside).permute(0, 3, 1, 2)
            states = states + convolution(activated).permute(0, 2, 3, 1)
        states = F.layer_norm(states, states.shape[-1:]).flatten(1, 2)
        logits = self.objectness(states).float()
        if self.probe is not None:
            logits = logits + self.probe(cells.flatten(1, 2))
        box_outputs = self.edges(states).float().unflatten(2, (self.levels, 4))
        boxes_xyxy = self._decode_boxes(box_outputs, centers[:, :, None], features.valid_size)
        return DenseBoxes(logits, boxes_xyxy, centers, features.valid_size)

    def _decode_boxes(self, box_outputs: Tensor, centers: Tensor, valid_size: Tensor) -> Tensor:
        first, second = box_outputs.chunk(2, dim=-1)
        if self.levels == 1:  # Distances from the cell to the four edges.
            return torch.cat([centers - first.sigmoid(), centers + second.sigmoid()], dim=-1)
        prior_sizes = (
            MIN_BOX_SIZE * LEVEL_RATIO ** torch.arange(self.levels, device=box_outputs.device).float()
        )
        prior_sizes = prior_sizes[:, None] / valid_size[:, None, None]
        box_centers = centers + 0.25 * first * prior_sizes
        box_sizes = prior_sizes * (0.5 * second).clamp(-3, 3).exp()
        return cxcywh_to_xyxy(torch.cat([box_centers, box_sizes], dim=-1))
