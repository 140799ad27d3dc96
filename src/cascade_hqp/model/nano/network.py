"""A MobileNet backbone, a path aggregation neck and a dense head, built only from operators that NPUs have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import Conv2dNormActivation

from cascade_hqp.model.nano.configuration import CascadeHqpNanoConfig

STRIDES = (8, 16, 32)
# exp(6) strides exceed any input size, and stay finite in float16.
MAX_LOG_DISTANCE = 6.0


@dataclass(frozen=True)
class DensePredictions:
    """One prediction for each cell of each level, finest level first.

    Attributes:
        logits: `(batch, anchors, classes)` float32.
        boxes_xyxy: `(batch, anchors, 4)` float32, in input pixels.
        embeddings: For each level, the `(batch, embedding_size, rows, columns)` input of the classifier.
    """

    logits: Tensor
    boxes_xyxy: Tensor
    embeddings: Sequence[Tensor]

    @property
    def grid_shapes(self) -> list[tuple[int, int]]:
        """The rows and columns of each level."""
        return [(embedding.shape[2], embedding.shape[3]) for embedding in self.embeddings]


class Neck(nn.Module):
    """A top-down and a bottom-up pass over the backbone's three levels. Coarser levels are wider."""

    def __init__(self, input_channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.channels = fine, middle, coarse = width, width * 3 // 2, width * 2
        self.laterals = nn.ModuleList(
            Conv2dNormActivation(source, target, 1)
            for source, target in zip(input_channels, self.channels, strict=True)
        )
        self.reduce_coarse = Conv2dNormActivation(coarse, middle, 1)
        self.reduce_middle = Conv2dNormActivation(middle, fine, 1)
        self.downsample_fine = Conv2dNormActivation(fine, middle, stride=2)
        self.downsample_middle = Conv2dNormActivation(middle, coarse, stride=2)
        self.outputs = nn.ModuleList(Conv2dNormActivation(channels, channels) for channels in self.channels)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        fine, middle, coarse = (lateral(x) for lateral, x in zip(self.laterals, features, strict=True))
        middle = middle + _upsample_map(self.reduce_coarse(coarse))
        fine = self.outputs[0](fine + _upsample_map(self.reduce_middle(middle)))
        middle = self.outputs[1](middle + self.downsample_fine(fine))
        coarse = self.outputs[2](coarse + self.downsample_middle(middle))
        return [fine, middle, coarse]


class LevelHead(nn.Module):
    """Turns one level into class embeddings and the log distances to a box's four edges."""

    def __init__(self, channels: int, config: CascadeHqpNanoConfig) -> None:
        super().__init__()
        box_channels = config.neck_channels // 2
        self.tower = Conv2dNormActivation(channels, channels)
        self.embedding = Conv2dNormActivation(channels, config.embedding_size, 1, activation_layer=None)
        self.box_tower = Conv2dNormActivation(channels, box_channels)
        self.distances = nn.Conv2d(box_channels, 4, 1)

    def forward(self, features: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        features = self.tower(features)
        return F.relu(self.embedding(features) + context), self.distances(self.box_tower(features))


class NanoNetwork(nn.Module):
    """Maps `(batch, 3, height, width)` RGB from 0 to 1 to dense predictions. Both sizes are multiples of 32."""

    def __init__(self, config: CascadeHqpNanoConfig) -> None:
        import timm  # Importing it takes a second, which users of other models need not wait for.

        super().__init__()
        backbone: Any = timm.create_model(config.backbone_name, features_only=True, out_indices=(2, 3, 4))
        self.backbone = backbone
        channels = backbone.feature_info.channels()
        self.neck = Neck(channels, config.neck_channels)
        # The backbone's deepest features reach the classifier directly, since the narrow neck loses semantics.
        self.contexts = nn.ModuleList(
            Conv2dNormActivation(source, config.embedding_size, 1, activation_layer=None)
            for source in channels[1:]
        )
        self.heads = nn.ModuleList(LevelHead(width, config) for width in self.neck.channels)
        # One classifier serves all levels, so that a class labelled at one size is detected at others.
        self.classifier = nn.Conv2d(config.embedding_size, config.num_labels, 1)

    def forward(self, pixel_values: Tensor) -> DensePredictions:
        embeddings, log_distances = self.extract_levels(pixel_values)
        logits = flatten_levels([self.classifier(embedding) for embedding in embeddings]).float()
        grid_shapes = [(embedding.shape[2], embedding.shape[3]) for embedding in embeddings]
        centers, strides = create_anchors(grid_shapes, pixel_values.device)
        distances = flatten_levels(log_distances).float().clamp(max=MAX_LOG_DISTANCE).exp() * strides
        boxes_xyxy = torch.cat([centers - distances[:, :2], centers + distances[:, 2:]], dim=1)
        return DensePredictions(logits.mT, boxes_xyxy.mT, embeddings)

    def freeze_first_stage(self) -> None:
        """Stop training the layers down to stride 4, which take a third of a step's time and are generic."""
        for module in (self.backbone.conv_stem, self.backbone.bn1, self.backbone.blocks[0]):
            module.requires_grad_(False)

    @torch.no_grad()
    def resize_outputs(self, source_indices: Sequence[int | None]) -> None:
        """Keep the classes at `source_indices`, in that order, and for None add one that starts as their mean."""
        self.classifier.out_channels = len(source_indices)
        for name, values in list(self.classifier.named_parameters()):
            rows = [values.mean(0) if index is None else values[index] for index in source_indices]
            setattr(self.classifier, name, nn.Parameter(torch.stack(rows), values.requires_grad))

    def extract_levels(self, pixel_values: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return each level's class embeddings, and its log distances in strides: left, top, right, bottom."""
        features = self.backbone(pixel_values)
        coarse = self.contexts[1](features[2])
        middle = self.contexts[0](features[1]) + _upsample_map(coarse)
        levels = zip(self.heads, self.neck(features), (_upsample_map(middle), middle, coarse), strict=True)
        outputs = [head(level, context) for head, level, context in levels]
        return [embedding for embedding, _ in outputs], [distances for _, distances in outputs]


def create_anchors(grid_shapes: Sequence[tuple[int, int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the `(2, anchors)` x and y of each cell's center in input pixels, and its `(anchors,)` stride."""
    centers, strides = [], []
    for (row_count, column_count), stride in zip(grid_shapes, STRIDES, strict=True):
        columns = torch.arange(column_count, device=device)
        rows = torch.arange(row_count, device=device)
        centers.append((torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1) + 0.5) * stride)
        strides.append(torch.full((row_count * column_count,), float(stride), device=device))
    return torch.cat(centers, dim=1), torch.cat(strides)


def flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    """Concatenate `(batch, channels, rows, columns)` maps into `(batch, channels, anchors)`."""
    return torch.cat([level.flatten(2) for level in levels], dim=2)


def _upsample_map(features: Tensor) -> Tensor:
    # CUDA's autocast would run nearest-neighbor interpolation in float32.
    with torch.autocast(features.device.type, enabled=False):
        return F.interpolate(features, scale_factor=2.0)
