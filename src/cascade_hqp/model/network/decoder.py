"""DAB-DETR's decoder layer: attention conditioned on an anchor box and modulated by its size."""

import torch
from torch import Tensor, nn
from torchvision import ops
from transformers.modeling_layers import GradientCheckpointingLayer

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.network.layers import (
    FeedForward,
    SelfAttention,
    apply_multihead_attention,
    compute_sine_embedding,
    split_heads,
)


class AnchorEncoder(nn.Module):
    """Turn anchors into the two positional queries of a decoder layer."""

    def __init__(self, config: CascadeHqpConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.position = ops.MLP(2 * size, [size, size]) if config.self_attention else None
        self.reference_size = ops.MLP(size, [size, 2])
        self.scale = ops.MLP(size, [size, size]) if config.decoder_layers > 1 else None

    def forward(self, anchors: Tensor, content: Tensor, *, first_layer: bool) -> tuple[Tensor | None, Tensor]:
        """Return the whole box embedded for self-attention (Eq. 1), and its center for cross-attention."""
        sine_embedding = compute_sine_embedding(
            anchors[..., : 4 if self.position is not None else 2], content.shape[-1] // 2
        )
        # A small box sharpens the positional attention and a large one spreads it.
        modulation = self.reference_size(content).sigmoid() / anchors[..., 2:].clamp(min=1e-2)
        center = (sine_embedding[:, :, :2] * modulation[..., None]).flatten(2).to(content.dtype)
        if self.scale is not None and not first_layer:
            center = center * self.scale(content)
        if self.position is None:
            return None, center
        return self.position(sine_embedding.flatten(2).to(content.dtype)), center


class CrossAttention(nn.Module):
    """Attention whose score is a content term plus a position term, with no products between the two."""

    def __init__(self, hidden_size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.query_position, self.key, self.key_position, self.value, self.output = (
            nn.Linear(hidden_size, hidden_size) for _ in range(6)
        )
        self.norm = nn.LayerNorm(hidden_size)

    def forward(
        self, states: Tensor, centers: Tensor, memory: Tensor, positions: Tensor, attention_mask: Tensor
    ) -> Tensor:
        query = self._concatenate_by_head(self.query(states), self.query_position(centers))
        key = self._concatenate_by_head(self.key(memory), self.key_position(positions))
        value = split_heads(self.value(memory), self.heads)
        return self.norm(states + self.output(apply_multihead_attention(query, key, value, attention_mask)))

    def _concatenate_by_head(self, content: Tensor, position: Tensor) -> Tensor:
        return torch.cat([split_heads(content, self.heads), split_heads(position, self.heads)], dim=-1)


class DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: CascadeHqpConfig) -> None:
        super().__init__()
        self.self_attention = (
            SelfAttention(config.hidden_size, config.num_attention_heads) if config.self_attention else None
        )
        self.cross_attention = CrossAttention(config.hidden_size, config.num_attention_heads)
        self.feed_forward = FeedForward(config.hidden_size, config.ffn_size)

    def forward(
        self,
        states: Tensor,
        positions: Tensor | None,
        centers: Tensor,
        attention_mask: Tensor | None,
        *memory: Tensor,
    ) -> Tensor:
        """`attention_mask` is for self-attention, and `memory` is an unpacked `encoder.EncoderMemory`."""
        if self.self_attention is not None:
            states = self.self_attention(states, positions, attention_mask)
        return self.feed_forward(self.cross_attention(states, centers, *memory))
