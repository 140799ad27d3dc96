"""A head that is fitted in closed form: kernel ridge regression on an embedding of each box."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cascade_hqp.core.devices import autocast
from cascade_hqp.core.linear import apply_linear
from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.network import edges
from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.heads import apply_box_deltas
from cascade_hqp.model.network.pooling import (
    compute_bin_weights,
    pool_roi_align,
    pool_roi_mean,
    rescale_about_center,
)
from cascade_hqp.model.network.queries import Anchors, QueryPredictions
from cascade_hqp.structures.boxes import compute_box_iou, cxcywh_to_xyxy

_SNAP_IOUS = (0.65, 0.78)
_VOTING_IOU, _VOTING_TEMPERATURE = 0.55, 0.7
_COMPONENTS = 32
_LAYOUT_BINS, _AFFINITY_BINS = 5, 8
_BLOCK_WEIGHTS = {"core": 0.7, "layout": 0.7, "affinity": 0.5, "size": 0.3}
_BLOCK_WEIGHTS_WITH_EDGES = _BLOCK_WEIGHTS | {"layout": 0.6, "affinity": 0.4, "lines": 0.5, "steps": 0.4}


class BoxEmbedder(nn.Module):
    """Embed boxes so that their distance reflects differences in both class and localization.

    The buffers center the features, and project them on their principal components.
    """

    def __init__(self, channels: int, *, with_edges: bool = True) -> None:
        super().__init__()
        self.with_edges = with_edges
        components = min(_COMPONENTS, channels)
        self.feature_mean = nn.Buffer(torch.zeros(channels))
        self.components = nn.Buffer(torch.zeros(components, channels))
        self.size = channels + components * _LAYOUT_BINS**2 + _AFFINITY_BINS**2 + 2
        self.size += with_edges * sum(edges.HISTOGRAM_SIZES.values())

    def forward(self, features: FeatureMap, boxes: Tensor) -> Tensor:
        """Return `(batch, queries, size)` embeddings in float32."""
        centered = self.center_features(features)
        cells = centered.values.flatten(2)
        shape = centered.values.shape[2:]
        core = self.pool_core_features(centered, boxes).to(cells.dtype)
        projected = FeatureMap(
            (self.components.to(cells.dtype) @ cells).unflatten(2, shape), features.valid_size
        )
        layout = pool_roi_align(projected, rescale_about_center(boxes, 1.5), _LAYOUT_BINS).flatten(2)
        by_row, by_column = compute_bin_weights(
            centered, rescale_about_center(boxes, 2), _AFFINITY_BINS, samples_per_bin=2
        )
        cosines = (core @ F.normalize(cells, dim=1, eps=1e-4)).unflatten(2, shape)
        affinity = (by_row @ cosines @ by_column.mT).flatten(2).float()
        blocks = {
            "core": core.float(),  # Appearance.
            "layout": _normalize(layout),  # Spatial layout and context.
            "affinity": _normalize(affinity - affinity.mean(-1, keepdim=True)),  # Object extent.
            "size": (boxes[..., 2:] * features.valid_size[:, None]).clamp(min=0.1).log(),
        }
        if self.with_edges:
            assert features.pixels is not None
            with autocast(boxes.device, torch.float32):
                histograms = edges.compute_edge_histograms(features.pixels, boxes)
            blocks |= {name: _normalize(values) for name, values in histograms.items()}
        weights = _BLOCK_WEIGHTS_WITH_EDGES if self.with_edges else _BLOCK_WEIGHTS
        return torch.cat([weights[name] * block for name, block in blocks.items()], dim=-1)

    def center_features(self, features: FeatureMap) -> FeatureMap:
        return FeatureMap(features.values.float() - self.feature_mean[:, None, None], features.valid_size)

    def pool_core_features(self, centered: FeatureMap, boxes: Tensor) -> Tensor:
        """Return the normalized mean feature of the central part of each box."""
        return _normalize(pool_roi_mean(centered, rescale_about_center(boxes, 0.8)))


class KernelRegression(nn.Module):
    """Class scores and box deltas, as weighted sums of an embedding's kernel values with the `centres`."""

    def __init__(self, center_count: int, embedding_size: int, class_count: int) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.zeros(center_count, embedding_size))
        self.class_weights: Tensor = nn.Buffer(torch.zeros(class_count, center_count))
        self.box_weights = nn.Buffer(torch.zeros(4, center_count))

    @property
    def weights(self) -> Tensor:
        return torch.cat([self.class_weights, self.box_weights]).float()

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return `(..., classes + 4)` outputs."""
        with autocast(embeddings.device, torch.float32):  # The weights are large, and mostly cancel.
            return compute_gaussian_kernel(embeddings, self.centres.float()) @ self.weights.T


class KernelCalibration(nn.Module):
    """The weights that combine the regression's outputs with the network's. Checkpoints fix the buffer names.

    Attributes:
        gains: The scale of the regression's scores, for input proposals and for decoded boxes. If `with_sam` is
            false, all queries use `gains.max()`.
        move_shares: The fraction of the predicted box deltas to apply, for the same two groups.
        damping: The fraction of the network's logits to subtract. A class with zero weights keeps all of them.
        snap_share: The `fraction` of `snap_boxes`.
    """

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.gains = nn.Buffer(torch.zeros(2))
        self.move_shares = nn.Buffer(torch.zeros(2))
        self.biases: Tensor = nn.Buffer(torch.zeros(class_count))
        self.damping: Tensor = nn.Buffer(torch.zeros(class_count))
        self.snap_share = nn.Buffer(torch.zeros(()))

    def forward(
        self,
        outputs: Tensor,
        predictions: QueryPredictions,
        is_decoded: Tensor,
        input_proposals: Anchors | None,
        *,
        with_voting: bool,
    ) -> QueryPredictions:
        """Rescore every layer's queries, and adjust the last layer's boxes.

        Args:
            outputs: The regression's `(batch, queries, classes + 4)` outputs for the last layer's boxes.
            is_decoded: `(queries,)`, false for the prepended `input_proposals`.
        """
        boxes = self.adjust_boxes(outputs, predictions.boxes[:, -1], is_decoded, input_proposals)
        logits = self.calibrate_logits(
            outputs[:, None], predictions.logits, is_decoded, with_sam=input_proposals is not None
        )
        if with_voting:
            boxes = vote_boxes(logits[:, -1], boxes, predictions.valid)
        layer_boxes = torch.cat([predictions.boxes[:, :-1], boxes[:, None]], dim=1)
        return replace(predictions, logits=logits, boxes=layer_boxes)

    def calibrate_logits(
        self, outputs: Tensor, network_logits: Tensor, is_decoded: Tensor, *, with_sam: bool
    ) -> Tensor:
        gains = self.gains[is_decoded.long(), None] if with_sam else self.gains.max()
        return gains * outputs[..., :-4] + (1 - self.damping) * network_logits + self.biases

    def adjust_boxes(
        self, outputs: Tensor, boxes: Tensor, is_decoded: Tensor, input_proposals: Anchors | None
    ) -> Tensor:
        adjusted_boxes = apply_box_deltas(
            boxes, self.move_shares[is_decoded.long(), None] * outputs[..., -4:]
        )
        return snap_boxes(adjusted_boxes, input_proposals, self.snap_share * is_decoded[:, None])


class KernelHead(nn.Module):
    """Rescores and adjusts boxes. It reads only the frozen backbone, so fine-tuning the network keeps it valid."""

    def __init__(self, config: CascadeHqpConfig, channels: int) -> None:
        super().__init__()
        self.describer = BoxEmbedder(channels, with_edges=config.kernel_edges)
        self.regression = KernelRegression(config.kernel_centres, self.describer.size, config.num_labels)
        self.calibration = KernelCalibration(config.num_labels)
        self.votes = config.box_voting

    def forward(
        self, features: FeatureMap, decoded: QueryPredictions, input_proposals: Anchors | None
    ) -> QueryPredictions:
        """Prepend `input_proposals`, rescore every layer's queries, and adjust the last layer's boxes."""
        predictions = prepend_input_proposals(decoded, input_proposals)
        boxes = predictions.boxes[:, -1]
        proposal_count = boxes.shape[1] - decoded.valid.shape[1]
        is_decoded = torch.arange(boxes.shape[1], device=boxes.device) >= proposal_count
        outputs = self.regression(self.describer(features, boxes.detach()))
        with_voting = self.votes and not self.training
        return self.calibration(outputs, predictions, is_decoded, input_proposals, with_voting=with_voting)

    def resize_outputs(self, source_indices: Sequence[int | None]) -> None:
        """Keep the classes at `source_indices`, in that order, and for None add one.

        Removing a class zeroes `box_weights`, which were fitted to its objects too.
        """
        regression, calibration = self.regression, self.calibration
        rows = [len(regression.class_weights) if source is None else source for source in source_indices]
        if not set(rows).issuperset(range(len(regression.class_weights))):
            regression.box_weights.zero_()
        regression.class_weights = F.pad(regression.class_weights, (0, 0, 0, 1))[rows]
        calibration.biases = F.pad(calibration.biases, (0, 1))[rows]
        calibration.damping = F.pad(calibration.damping, (0, 1))[rows]


def prepend_input_proposals(decoded: QueryPredictions, input_proposals: Anchors | None) -> QueryPredictions:
    """Prepend the unrefined `input_proposals` to the decoder's queries.

    Refinement is biased towards the pretraining classes, so the originals stay candidates. Each takes the first
    layer's logits, which were pooled from that box.
    """
    if input_proposals is None:
        return decoded
    layer_count = decoded.boxes.shape[1]
    proposal_count = input_proposals.boxes.shape[1]
    boxes = input_proposals.boxes[:, None].expand(-1, layer_count, -1, -1)
    logits = decoded.logits[:, :1, :proposal_count].expand(-1, layer_count, -1, -1)
    return QueryPredictions(
        torch.cat([logits, decoded.logits], dim=2),
        torch.cat([boxes, decoded.boxes], dim=2),
        torch.cat([boxes, decoded.anchors], dim=2),
        torch.cat([input_proposals.valid, decoded.valid], dim=1),
    )


def snap_boxes(boxes: Tensor, input_proposals: Anchors | None, fraction: Tensor) -> Tensor:
    """Interpolate `cxcywh` boxes by `fraction` towards the input proposal with the highest IoU, if that is high.

    Where SAM segments the right object, its edges are more precise than the decoder's.
    """
    if input_proposals is None:
        return boxes
    iou = compute_box_iou(cxcywh_to_xyxy(boxes)[:, :, None], cxcywh_to_xyxy(input_proposals.boxes)[:, None])
    best_iou, best_indices = (iou * input_proposals.valid[:, None]).max(-1)
    agreement = ((best_iou - _SNAP_IOUS[0]) / (_SNAP_IOUS[1] - _SNAP_IOUS[0])).clamp(0, 1)
    return boxes + fraction * agreement[..., None] * (
        input_proposals.gather_by_index(best_indices).boxes - boxes
    )


def vote_boxes(logits: Tensor, boxes: Tensor, valid: Tensor) -> Tensor:
    """Replace each `cxcywh` box by the mean of those that overlap it, weighted by their odds for its best class.

    Several queries end on each object, and their errors partly cancel.
    """
    boxes_xyxy = cxcywh_to_xyxy(boxes)
    iou_excess = (compute_box_iou(boxes_xyxy[:, :, None], boxes_xyxy[:, None]) - _VOTING_IOU).relu() * valid[
        :, None
    ]
    best_logits, classes = logits.float().max(-1, keepdim=True)
    voter_logits = logits.float().mT.gather(1, classes.expand(-1, -1, boxes.shape[1]))
    weights = iou_excess * ((voter_logits - best_logits) / _VOTING_TEMPERATURE).clamp(max=30).exp()
    with autocast(boxes.device, torch.float32):  # A box without area overlaps nothing, not even itself.
        return (weights @ boxes + 1e-9 * boxes) / (weights.sum(-1, keepdim=True) + 1e-9)


def compute_gaussian_kernel(first: Tensor, second: Tensor) -> Tensor:
    """Return `exp(-d ** 2 / 2)` of the distances between `(..., n, size)` and `(m, size)` points."""
    first_half_norms = first.square().sum(-1, keepdim=True) / 2
    second_half_norms = second.square().sum(-1) / 2
    return (apply_linear(first, second) - first_half_norms - second_half_norms).exp()


def _normalize(values: Tensor) -> Tensor:
    return F.normalize(values.float(), dim=-1, eps=1e-4)
