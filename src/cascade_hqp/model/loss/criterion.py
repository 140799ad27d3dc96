"""The training objective: the queries that only training adds, and all of the losses."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from accelerate.utils import reduce
from torch import Tensor

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.loss.denoising import add_box_noise
from cascade_hqp.model.loss.dense import compute_class_map_loss, compute_instance_map_loss
from cascade_hqp.model.loss.detection import compute_denoising_loss, compute_matched_losses
from cascade_hqp.model.loss.proposals import compute_proposal_loss
from cascade_hqp.model.loss.targets import Targets
from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.proposal_head import InitialAnchors
from cascade_hqp.model.network.queries import Anchors, DecoderOutput
from cascade_hqp.structures.boxes import compute_box_iou, cxcywh_to_xyxy, xyxy_to_cxcywh

_MAX_DENOISING_QUERIES = 500  # Crowded images get fewer groups, because attention's cost is quadratic.


@dataclass(frozen=True)
class Criterion:
    """Computes the losses of a batch. It has no parameters."""

    config: CascadeHqpConfig

    def build_anchor_sets(self, initial_anchors: InitialAnchors, targets: Targets) -> dict[str, Anchors]:
        """Return the sets of anchors to train on, by name. Denoising comes last."""
        config = self.config
        anchor_sets = {"reported": initial_anchors.output_anchors}
        if config.training_queries:
            anchor_sets["reported"] = _sample_anchors(
                initial_anchors.output_anchors, targets, config.training_queries
            )
        if initial_anchors.auxiliary_anchors is not None:
            anchor_sets["head_queries"] = initial_anchors.auxiliary_anchors
        if config.practice_anchors:
            anchor_sets["jittered"] = sample_jittered_anchors(targets, config.practice_anchors)
        if config.denoising != "none":
            max_groups = max(_MAX_DENOISING_QUERIES // targets.valid.shape[1], 1)
            repeated_targets = targets.repeat(min(max_groups, config.denoising_groups))
            noisy_boxes = add_box_noise(repeated_targets.boxes, config.denoising_box_noise)
            anchor_sets["denoising"] = Anchors(
                noisy_boxes,
                repeated_targets.valid,
                targets.valid.shape[1],
                source_boxes=repeated_targets.boxes,
            )
        return anchor_sets

    def __call__(
        self,
        features: FeatureMap,
        initial_anchors: InitialAnchors,
        anchor_sets: Mapping[str, Anchors],
        decoded: DecoderOutput,
        targets: Targets,
        *,
        across_processes: bool,
    ) -> dict[str, Tensor]:
        """Return the weighted losses: three for the reported queries, and one for each other set or head."""
        losses = {}
        teacher_proposals = initial_anchors.input_proposals if self.config.join_head_proposals else None
        for name, predictions in decoded.predictions.items():
            if name == "denoising":
                losses[name] = compute_denoising_loss(self.config, predictions, targets)
            elif name == "reported":
                losses.update(compute_matched_losses(self.config, predictions, targets, teacher_proposals))
            else:
                set_losses = compute_matched_losses(self.config, predictions, targets)
                losses[name] = torch.stack(list(set_losses.values())).sum()
        if decoded.maps is not None:
            anchors = Anchors.concatenate(part for name, part in anchor_sets.items() if name != "denoising")
            losses["class_map"] = compute_class_map_loss(features, decoded.maps.classes, targets)
            losses["instance_map"] = compute_instance_map_loss(
                features, decoded.maps.instances, anchors, targets
            )
        if initial_anchors.dense is not None:
            losses["proposal_head"] = compute_proposal_loss(
                initial_anchors.dense, targets, initial_anchors.input_proposals
            )

        object_count = targets.valid.sum().float()
        if across_processes and torch.distributed.is_available() and torch.distributed.is_initialized():
            object_count = reduce(object_count, "mean")
        return {f"loss_{name}": part / object_count.clamp(min=1) for name, part in losses.items()}


def sample_jittered_anchors(
    targets: Targets, count: int, generator: torch.Generator | None = None
) -> Anchors:
    """Sample `count` anchors per image by perturbing its objects' boxes, with noise of random strength."""
    indices = torch.multinomial(targets.valid.cpu() + 1e-9, count, replacement=True, generator=generator)
    noise_scale = 1.5 * torch.rand(*indices.shape, 1, generator=generator)
    noise = noise_scale * torch.randn(*indices.shape, 4, generator=generator)
    centers, sizes = targets.gather_by_index(indices.to(targets.boxes.device)).boxes.chunk(2, dim=-1)
    shift, log_scale = noise.to(sizes.device).chunk(2, dim=-1)
    boxes = torch.cat([centers + 0.2 * shift * sizes, sizes * (0.4 * log_scale - 0.075).exp()], dim=-1)
    boxes = xyxy_to_cxcywh(cxcywh_to_xyxy(boxes).clamp(0, 1)).clamp(min=1e-3)
    # group_size=1 disables self-attention between jittered anchors, which would leak their targets.
    return Anchors(boxes, targets.valid.any(1, keepdim=True).expand(-1, count), group_size=1)


def _sample_anchors(anchors: Anchors, targets: Targets, count: int) -> Anchors:
    """Draw `count` of the anchors, preferring those that overlap an object."""
    iou = compute_box_iou(cxcywh_to_xyxy(anchors.boxes)[:, :, None], cxcywh_to_xyxy(targets.boxes)[:, None])
    best_iou = (iou * targets.valid[:, None]).amax(-1)
    priority = (torch.rand_like(best_iou) + 0.6 * best_iou.clamp(max=0.5)) * anchors.valid
    return anchors.gather_by_index(priority.topk(min(count, priority.shape[1])).indices)
