"""Class and box predictions from a query's feature, shared by all decoder layers."""

import torch
from torch import Tensor, nn
from torchvision import ops

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.network.layers import PRIOR_LOGIT, ConstantLinear


class ClassHead(nn.Module):
    """A linear classifier on the query, and optionally a linear probe on its box's mean backbone feature.

    With the probe, the backbone's features determine the class, and `fit`, which all classes share, scores
    localization. Both need far fewer examples than `classifier`.
    """

    def __init__(self, config: CascadeHqpConfig, channels: int) -> None:
        super().__init__()
        self.probe_scale = config.probe_scale
        self.classifier = ConstantLinear(config.hidden_size, config.num_labels, PRIOR_LOGIT)
        if self.probe_scale:
            self.probe = ConstantLinear(channels, config.num_labels)
            self.fit = ConstantLinear(config.hidden_size, 1)

    def get_class_layers(self) -> list[ConstantLinear]:
        """Return the layers that have an output for each class."""
        return [self.classifier, self.probe] if self.probe_scale else [self.classifier]

    def compute_probe_logits(self, mean_features: Tensor) -> Tensor | None:
        """Return the probe's logits, if there is a probe."""
        return self.probe(mean_features * self.probe_scale) if self.probe_scale else None

    def forward(self, states: Tensor, probe_logits: Tensor | None) -> Tensor:
        logits = self.classifier(states).float()
        return logits if probe_logits is None else logits + self.fit(states) + probe_logits


class BoxHead(nn.Module):
    """Move a `cxcywh` anchor, in float32. It starts as the identity."""

    def __init__(self, config: CascadeHqpConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.relative = config.relative_box_updates
        self.mlp = nn.Sequential(ops.MLP(size, [size, size]), nn.ReLU(), ConstantLinear(size, 4))

    def forward(self, states: Tensor, anchors: Tensor) -> Tensor:
        deltas = self.mlp(states).float()
        if not self.relative:
            return (anchors.logit(eps=1e-4) + deltas).sigmoid()
        return apply_box_deltas(anchors, deltas)


def apply_box_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Shift and rescale `cxcywh` boxes in units of their own size."""
    centers, sizes = boxes.chunk(2, dim=-1)
    shift, log_scale = deltas.chunk(2, dim=-1)
    return torch.cat([centers + 0.25 * shift * sizes, sizes * (0.5 * log_scale).clamp(-3, 3).exp()], dim=-1)


def compute_box_deltas(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return the deltas with which `apply_box_deltas` turns `boxes` into `targets`."""
    sizes = boxes[..., 2:].clamp(min=1e-6)
    return torch.cat(
        [4 * (targets[..., :2] - boxes[..., :2]) / sizes, 2 * (targets[..., 2:] / sizes).log()], dim=-1
    )
