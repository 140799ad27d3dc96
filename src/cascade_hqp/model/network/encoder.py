"""The transformer encoder with dense fusion (section 3.6.1)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_layers import GradientCheckpointingLayer

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.layers import FeedForward, SelfAttention, compute_sine_embedding


class EncoderMemory(NamedTuple):
    """The keys of cross-attention: `(batch, cells, hidden)` states and positions, and a `(batch, 1, cells)` mask."""

    states: Tensor
    positions: Tensor
    attention_mask: Tensor


class EncoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: CascadeHqpConfig) -> None:
        super().__init__()
        self.attention = SelfAttention(config.hidden_size, config.num_attention_heads)
        self.feed_forward = FeedForward(config.hidden_size, config.ffn_size)

    def forward(self, states: Tensor, positions: Tensor, attention_mask: Tensor) -> Tensor:
        return self.feed_forward(self.attention(states, positions, attention_mask))


class Encoder(nn.Module):
    def __init__(self, config: CascadeHqpConfig, channels: int) -> None:
        super().__init__()
        size = config.hidden_size
        self.stride = config.context_stride
        self.projection = nn.Sequential(nn.Linear(channels, size), nn.LayerNorm(size))
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.fusion = None
        if config.dense_fusion and self.layers:
            self.fusion = nn.Sequential(nn.Linear(size * (len(self.layers) + 1), size), nn.LayerNorm(size))
        self.gradient_checkpointing = False

    def forward(self, features: FeatureMap) -> EncoderMemory:
        if self.stride > 1:
            # An odd last row is padded as in a batch, so that it is the same alone and in one.
            rows, columns = features.values.shape[2:]
            padded = F.pad(features.values, (0, -columns % self.stride, 0, -rows % self.stride))
            features = FeatureMap(F.avg_pool2d(padded, self.stride), features.valid_size / self.stride)
        states = [self.projection(features.values.flatten(2).mT)]
        centers = features.compute_cell_centers()
        positions = compute_sine_embedding(centers, states[0].shape[-1] // 2).flatten(2).to(states[0].dtype)
        attention_mask = (centers - 0.49 / features.valid_size[:, None] < 1).all(-1)[:, None]
        for layer in self.layers:
            states.append(layer(states[-1], positions, attention_mask))
        fused = states[-1] if self.fusion is None else self.fusion(torch.cat(states, dim=-1))
        return EncoderMemory(fused, positions, attention_mask)
