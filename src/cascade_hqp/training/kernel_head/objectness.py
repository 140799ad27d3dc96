"""Fits the proposal head's linear probe to a task, so that it proposes objects unlike those of pretraining."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from cascade_hqp.core.linear import apply_linear
from cascade_hqp.model.loss.proposals import assign_cells
from cascade_hqp.structures.boxes import xyxy_to_cxcywh
from cascade_hqp.training.initialization import Model, copy_model
from cascade_hqp.training.kernel_head.views import EncodedCrop

_RIDGE_PENALTY = 0.3  # A fraction of the features' mean variance.
_MEAN_LOGIT_GAIN = 4.0  # The probe's mean output on the cells that are assigned to objects.


class FoldNetworks:
    """Copies of `model` whose proposal heads are fitted to `sample` without some of its folds.

    Args:
        sample: Crops with their folds.
        keeps_probe: Whether the probe must still rank the objects of retained classes.
    """

    def __init__(
        self, model: Model, sample: Sequence[tuple[int | None, EncodedCrop]], *, keeps_probe: bool
    ) -> None:
        self._model = model
        self._sample = sample
        self._keeps_probe = keeps_probe
        self._networks = {fold: self.create_network({fold}) for fold in dict(sample) if fold is not None}
        self.full_network = self.create_network()

    def get_network(self, fold: int | None) -> Model:
        """Return a network that was not fitted to `fold`."""
        return self.full_network if fold is None else self._networks.get(fold, self.full_network)

    def create_network(self, excluded_folds: Collection[int] = ()) -> Model:
        """Return a new copy, without a kernel head."""
        network = copy_model(self._model)
        network.drop_kernel_head()
        crops = [crop for fold, crop in self._sample if fold not in excluded_folds]
        if any(len(crop.ground_truth) for crop in crops):
            fit_objectness_probe(network, crops, keeps_probe=self._keeps_probe)
        return network


@torch.no_grad()
def fit_objectness_probe(model: Model, crops: Sequence[EncodedCrop], *, keeps_probe: bool = False) -> None:
    """Make the proposal head's probe a linear discriminant between object centers and other cells.

    Args:
        keeps_probe: Add the discriminant to the probe instead of replacing it.
    """
    probe = getattr(model.model.proposal_head, "probe", None)
    if probe is None:
        return
    level_count = probe.out_features
    cells = torch.cat([crop.features.values[0].flatten(1) for crop in crops], dim=1).float()
    class_counts = torch.cat([crop.ground_truth.labels for crop in crops]).bincount()
    targets = torch.cat([_compute_cell_targets(crop, level_count, class_counts) for crop in crops])
    mean = cells.mean(1)
    centered = cells - mean[:, None]
    covariance = apply_linear(centered[:, ::2].contiguous(), centered[:, ::2]) / len(targets[::2])
    covariance += (_RIDGE_PENALTY * covariance.diag().mean() + 1e-6) * torch.eye(len(mean))
    correlations = centered @ targets / targets.sum().clamp(min=1e-6)
    weights = torch.linalg.solve(covariance, correlations)
    weights = weights.T * _MEAN_LOGIT_GAIN / (weights * correlations).sum().clamp(min=1e-6)
    bias = -weights @ mean
    if keeps_probe:
        weights = weights + probe.weight.cpu()
        bias = bias + probe.bias.cpu()
    probe.weight.copy_(weights)
    probe.bias.copy_(bias)


def _compute_cell_targets(crop: EncodedCrop, level_count: int, class_counts: Tensor) -> Tensor:
    """Return `(cells, level_count)` weights, each divided by the square root of its class's object count."""
    if not len(crop.ground_truth):
        return torch.zeros(crop.features.values[0, 0].numel(), level_count)
    boxes = xyxy_to_cxcywh(crop.normalized_ground_truth_boxes)[None]
    is_valid = ~crop.ground_truth.iscrowd[None]
    assigned_indices, weights = assign_cells(
        crop.features.compute_cell_centers(), crop.features.valid_size, level_count, boxes, is_valid
    )
    return weights[0] / class_counts[crop.ground_truth.labels[assigned_indices[0]]].sqrt()
