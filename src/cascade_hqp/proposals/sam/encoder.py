"""SAM's image encoder for an image that fills only the top-left part of SAM's canvas.

Position tables are cropped, never interpolated, so every token sees the positions it was trained on
and the rest of the canvas costs nothing. On a full canvas the result is `SamModel`'s.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.core.attention import HEAD_SIZE_MULTIPLE, compute_attention


@dataclass(frozen=True)
class _KeyGrid:
    """The positions of a grid of keys, which all layers with that grid share.

    Attributes:
        row_indices: `(rows, rows)` indices into `rel_pos_h`, for each query row and key row.
        column_indices: `(columns, columns)` indices into `rel_pos_w`.
        one_hot_positions: `(rows * columns, size)`, each key's row and column, padded with zeros.
    """

    row_indices: Tensor
    column_indices: Tensor
    one_hot_positions: Tensor

    @classmethod
    def from_shape(cls, attention: Any, rows: int, columns: int) -> Self:
        table = attention.rel_pos_h
        positions = torch.arange(max(rows, columns), device=table.device)
        indices = positions[:, None] - positions + len(table) // 2
        padded_size = rows + columns + -(table.shape[1] + rows + columns) % HEAD_SIZE_MULTIPLE
        identity = torch.eye(padded_size, dtype=table.dtype, device=table.device)
        one_hot_positions = identity[:rows, None] + identity[rows : rows + columns]
        return cls(indices[:rows, :rows], indices[:columns, :columns], one_hot_positions.flatten(0, 1))


def encode_pixels(encoder: Any, pixels: Tensor) -> Tensor:
    """Embed normalized `(batch, 3, height, width)` pixels as `(batch, channels, rows, columns)`.

    Args:
        encoder: `SamModel.vision_encoder`.
        pixels: Each side a multiple of the patch size, and no larger than the canvas.
    """
    states = encoder.patch_embed.projection(pixels.to(encoder.pos_embed.dtype)).permute(0, 2, 3, 1)
    _, rows, columns, _ = states.shape
    states = (states + encoder.pos_embed[:, :rows, :columns]).contiguous()
    grids: dict[int, _KeyGrid] = {}
    for layer in encoder.layers:
        size = layer.window_size
        if size not in grids:
            grids[size] = _KeyGrid.from_shape(layer.attn, size or rows, size or columns)
        qkv = layer.attn.qkv(layer.layer_norm1(states))
        if size:
            attended = _attend_in_windows(layer.attn, qkv, grids[size], size)
        else:
            attended = _apply_attention(layer.attn, qkv, grids[size], rows, columns)
        states += layer.attn.proj(attended.contiguous())
        states += layer.mlp(layer.layer_norm2(states))
    return encoder.neck(states)


def _attend_in_windows(attention: Any, qkv: Tensor, grid: _KeyGrid, size: int) -> Tensor:
    batch, rows, columns, channels = qkv.shape
    window_rows, window_columns = -(-rows // size), -(-columns // size)
    # SAM pads with zeros before its projection, which turns them into the bias.
    padded = attention.qkv.bias.repeat(batch, window_rows * size, window_columns * size, 1)
    padded[:, :rows, :columns] = qkv
    if qkv.is_cpu:  # Up to half of the queries are padding, which a loop over the windows can skip.
        attended = qkv.new_empty(batch, rows, columns, channels // 3)
        for top, left in product(range(0, rows, size), range(0, columns, size)):
            window = slice(None), slice(top, top + size), slice(left, left + size)
            attended[window] = _apply_attention(attention, padded[window], grid, *qkv[window].shape[1:3])
        return attended
    windows = padded.view(batch, window_rows, size, window_columns, size, channels).transpose(2, 3)
    attended = _apply_attention(attention, windows.reshape(-1, size, size, channels), grid, size, size)
    attended = attended.reshape(batch, window_rows, window_columns, size, size, -1).transpose(2, 3)
    return attended.reshape(batch, window_rows * size, window_columns * size, -1)[:, :rows, :columns]


def _apply_attention(attention: Any, qkv: Tensor, grid: _KeyGrid, rows: int, columns: int) -> Tensor:
    """Attend from the top-left `rows` x `columns` tokens of `qkv` to all of its tokens."""
    heads = attention.num_attention_heads
    query, key, value = qkv.unflatten(3, (3, heads, -1)).permute(3, 0, 4, 1, 2, 5)
    query = query[:, :, :rows, :columns]
    by_row = torch.einsum("bnyxc,ykc->bnyxk", query, attention.rel_pos_h[grid.row_indices[:rows]])
    by_column = torch.einsum("bnyxc,xkc->bnyxk", query, attention.rel_pos_w[grid.column_indices[:columns]])
    # Each key also carries its row and column, one-hot, so the position bias is never built.
    one_hot_positions = grid.one_hot_positions.view(*key.shape[2:4], -1).expand(*key.shape[:2], -1, -1, -1)
    by_column = F.pad(by_column, (0, one_hot_positions.shape[-1] - sum(key.shape[2:4])))
    query = torch.cat([query * key.shape[-1] ** -0.5, by_row, by_column], dim=-1).flatten(2, 3)
    key = torch.cat([key, one_hot_positions], dim=-1).flatten(2, 3)
    attended = compute_attention(query, key, value.flatten(2, 3), 1)
    return attended.transpose(1, 2).reshape(len(qkv), rows, columns, -1)
