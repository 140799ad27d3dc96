"""Maps of where each query's object lies, from which the decoder predicts its box's quality and deltas.

The maps do not depend on class or image style, so their encoder learns from few objects and transfers from
synthetic images to real ones.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import ops

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.layers import PRIOR_LOGIT, ConstantLinear
from cascade_hqp.model.network.pooling import compute_bin_weights, pool_roi_mean, rescale_about_center

CORE_FRACTION = 0.6  # The central part of a box, which is seldom background.

# Features have unit length, so these gains set how fast each linear layer learns.
_CLASS_GAIN, _INSTANCE_GAIN = 300, 100
_INSTANCE_RANK = 32


@dataclass(frozen=True)
class MapLogits:
    """Which cells show each class, `(batch, classes, cells)`, and each query's object, `(batch, queries, cells)`."""

    classes: Tensor
    instances: Tensor


class LearnedMaps(nn.Module):
    """A linear classifier of cells, and a low-rank test of whether a cell and a box's core are one object."""

    def __init__(self, config: CascadeHqpConfig, channels: int) -> None:
        super().__init__()
        self.classes = ConstantLinear(channels, config.num_labels, PRIOR_LOGIT)
        self.cores = nn.Linear(channels, _INSTANCE_RANK)
        self.cells = ConstantLinear(channels, _INSTANCE_RANK)

    def forward(self, unit_features: FeatureMap, boxes: Tensor) -> MapLogits:
        """`unit_features` are L2-normalized. Untrained, an instance map is the cosine with the box core."""
        cells = unit_features.values.flatten(2)
        cores = F.normalize(
            pool_roi_mean(unit_features, rescale_about_center(boxes, CORE_FRACTION)), dim=-1, eps=1e-4
        )
        learned = self.cores(cores) @ self.cells(cells.mT).mT
        instances = 6 * (cores @ cells) - 3 + _INSTANCE_GAIN * learned
        return MapLogits(self.classes(cells.mT * _CLASS_GAIN).mT, instances)


class AffinityEncoder(nn.Module):
    """Embed the maps in and around each box. The first is the cosine between the box's mean and each cell."""

    def __init__(self, config: CascadeHqpConfig, channels: int) -> None:
        super().__init__()
        self.bins = config.affinity_size
        self.learned = LearnedMaps(config, channels) if config.learned_maps and config.probe_scale else None
        map_count = 1 if self.learned is None else 4
        self.mlp = ops.MLP(map_count * self.bins**2, [config.neck_size, config.hidden_size])

    def forward(
        self, unit_features: FeatureMap, boxes: Tensor, mean_features: Tensor, probe_logits: Tensor | None
    ) -> tuple[Tensor, MapLogits | None]:
        """Return `(batch, queries, hidden_size)` embeddings, and the learned maps for their loss.

        Args:
            unit_features: The features, with unit length in each cell.
            mean_features: The unit-length mean feature of each box, `(batch, queries, channels)`.
            probe_logits: `(batch, queries, classes)` logits, which choose each box's class map.
        """
        by_row, by_column = compute_bin_weights(
            unit_features, rescale_about_center(boxes, 2), self.bins, samples_per_bin=2
        )

        def pool_maps(maps: Tensor) -> Tensor:
            return (by_row @ maps.unflatten(2, unit_features.values.shape[2:]) @ by_column.mT).flatten(2)

        cosines = F.layer_norm(pool_maps(mean_features @ unit_features.values.flatten(2)), [self.bins**2])
        if self.learned is None or probe_logits is None:
            return self.mlp(cosines), None
        logits = self.learned(unit_features, boxes)
        # Only their own loss trains the maps. The detection loss would make them memorize the training objects.
        with torch.no_grad():
            in_image = (by_row.sum(-1)[..., None] * by_column.sum(-1)[..., None, :]).flatten(2)
            maps = probe_logits.softmax(-1) @ logits.classes.sigmoid(), logits.instances.sigmoid()
            pooled = [3 * pool_maps(values) - in_image for values in maps]
        return self.mlp(torch.cat([cosines, *pooled, 2 * in_image - 2], dim=-1)), logits
