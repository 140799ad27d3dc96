"""Content queries from the features under each anchor (section 3.4.2)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import ops

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.pooling import pool_roi_align, pool_roi_max, rescale_about_center


class RegionEncoder(nn.Module):
    """Pool each box and pass it through the neck (Eq. 5, 6)."""

    def __init__(self, config: CascadeHqpConfig, channels: int) -> None:
        super().__init__()
        self.bins = config.region_size
        self.context = config.region_context
        self.pool = pool_roi_align if config.region_pooling == "align" else pool_roi_max
        reduced = config.region_channels
        self.reduction = (
            nn.Sequential(nn.Linear(channels, reduced), nn.LayerNorm(reduced)) if reduced else nn.Identity()
        )
        self.dropout = nn.Dropout(config.region_dropout)
        self.neck = ops.MLP((reduced or channels) * self.bins**2, [config.neck_size, config.hidden_size])

    def reduce_channels(self, features: FeatureMap) -> FeatureMap:
        """Return the map that `forward` pools from, which all decoder layers share."""
        values = self.reduction(features.values.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return FeatureMap(values, features.valid_size)

    def forward(self, reduced: FeatureMap, boxes: Tensor) -> Tensor:
        pooled = self.pool(reduced, rescale_about_center(boxes, self.context), self.bins).flatten(2)
        if self.training:  # The images of a batch share one mask, which is slow to draw on a CPU.
            pooled = pooled * self.dropout(torch.ones_like(pooled[:1]))
        return F.relu(self.neck(pooled))
