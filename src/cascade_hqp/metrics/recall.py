"""Coverage of the ground truth objects by class-agnostic boxes."""

import torch
from torch import Tensor

from cascade_hqp.structures.boxes import compute_box_iou
from cascade_hqp.structures.detections import GroundTruth


def compute_best_ious(boxes_xyxy: Tensor, ground_truth: GroundTruth) -> Tensor:
    """Return the best IoU with any of `boxes_xyxy` for each object that is neither difficult nor a crowd."""
    objects = ground_truth.boxes_xyxy[ground_truth.is_evaluated].float()
    if not len(boxes_xyxy):
        return torch.zeros(len(objects))
    return compute_box_iou(objects[:, None], boxes_xyxy.to(objects)[None]).amax(dim=1)
