"""Detail finer than the backbone's patches, from a few convolutions on the pixels."""

from dataclasses import replace

from torch import Tensor, nn
from torch.nn import functional as F

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.network.backbone import FeatureMap, apply_unpadded, create_pixel_map, is_padded
from cascade_hqp.model.network.pooling import rescale_about_center, sample_grid

_BINS = 12
_CONTEXT = 1.5


class DetailBranch(nn.Module):
    """A map with a stride of 4 pixels, fused with the backbone's features to separate object edges from texture."""

    def __init__(self, config: CascadeHqpConfig, channels: int) -> None:
        super().__init__()
        width = config.detail_channels
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
        )
        self.lateral = nn.Conv2d(channels, 2 * width, 1)
        self.output = nn.Conv2d(2 * width, width, 3, padding=1)
        self.embedding = nn.Linear(width * _BINS**2, config.hidden_size)

    def forward(self, features: FeatureMap, pixel_values: Tensor, pixel_mask: Tensor | None) -> FeatureMap:
        """Return `features` with their `detail`."""
        if not is_padded(pixel_mask):
            detail = FeatureMap.from_unpadded(self._compute_detail_map(features.values, pixel_values))
            return replace(features, detail=detail)
        maps = apply_unpadded(self._compute_detail_map, features, create_pixel_map(pixel_values, pixel_mask))
        return replace(features, detail=FeatureMap.from_maps(maps))

    def embed_boxes(self, detail: FeatureMap, boxes: Tensor) -> Tensor:
        """Return the `(batch, queries, hidden_size)` embedding of the detail in and around each box."""
        pooled = sample_grid(detail, rescale_about_center(boxes, _CONTEXT), _BINS)
        return self.embedding(pooled.to(self.embedding.weight.dtype).flatten(2))

    def _compute_detail_map(self, values: Tensor, pixel_values: Tensor) -> Tensor:
        stem_features = self.stem(pixel_values.to(self.output.weight.dtype))
        # The backbone's features are several times as large as normalized pixels.
        lateral_features = F.interpolate(self.lateral(values / 4), stem_features.shape[2:], mode="bilinear")
        return self.output(F.relu(stem_features + lateral_features))
