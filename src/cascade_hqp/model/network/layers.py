"""Blocks that the encoder, the decoder and the heads share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import ops

from cascade_hqp.core.attention import compute_attention

PRIOR_LOGIT = math.log(0.01 / 0.99)
# Its sigmoid is 0 in every precision, so padding yields no detection even where `query_mask` is dropped.
PADDING_LOGIT = -1e4


class ConstantLinear(nn.Linear):
    """A linear layer that is initialized to output `initial_value` for every input."""

    def __init__(self, in_features: int, out_features: int, initial_value: float = 0.0) -> None:
        super().__init__(in_features, out_features)
        self.initial_value = initial_value

    @torch.no_grad()
    def resize_outputs(self, source_indices: Sequence[int | None]) -> None:
        """Keep the outputs at `source_indices`, in that order. For None, add one in its initial state."""
        rows = [self.out_features if source is None else source for source in source_indices]
        self.weight = nn.Parameter(F.pad(self.weight, (0, 0, 0, 1))[rows])
        self.bias = nn.Parameter(F.pad(self.bias, (0, 1), value=self.initial_value)[rows])
        self.out_features = len(rows)


class FeedForward(nn.Module):
    def __init__(self, hidden_size: int, ffn_size: int) -> None:
        super().__init__()
        self.mlp = ops.MLP(hidden_size, [ffn_size, hidden_size])
        self.norm = nn.LayerNorm(hidden_size)

    def forward(self, states: Tensor) -> Tensor:
        return self.norm(states + self.mlp(states))


class SelfAttention(nn.Module):
    """Post-norm self-attention in which positions are added to queries and keys, but not to values."""

    def __init__(self, hidden_size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_and_key = nn.Linear(hidden_size, 2 * hidden_size)
        self.value = nn.Linear(hidden_size, hidden_size)
        self.output = nn.Linear(hidden_size, hidden_size)
        self.norm = nn.LayerNorm(hidden_size)

    def forward(self, states: Tensor, positions: Tensor, attention_mask: Tensor) -> Tensor:
        projections = *self.query_and_key(states + positions).chunk(2, dim=-1), self.value(states)
        query, key, value = (split_heads(part, self.heads) for part in projections)
        return self.norm(states + self.output(apply_multihead_attention(query, key, value, attention_mask)))


def split_heads(states: Tensor, heads: int) -> Tensor:
    """Turn `(batch, length, channels)` into `(batch, heads, length, channels / heads)`."""
    return states.unflatten(2, (heads, -1)).transpose(1, 2)


def apply_multihead_attention(query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor) -> Tensor:
    """Attend head by head and join the heads. `attention_mask` broadcasts to `(batch, queries, keys)`."""
    output = compute_attention(query, key, value, key.shape[-1] ** -0.5, attention_mask[:, None])
    return output.transpose(1, 2).flatten(2)


def compute_sine_embedding(coordinates: Tensor, size: int) -> Tensor:
    """Embed `(..., n)` normalized coordinates as `(..., n, size)`, at DAB-DETR's temperature of 20."""
    exponents = torch.arange(0, size, 2, device=coordinates.device) / size
    angles = coordinates[..., None] * (2 * math.pi / 20**exponents)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)
