"""SAM's prompt encoder and mask decoder on low-rank image tokens. The results are `SamModel`'s."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import SamModel

from cascade_hqp.core.attention import disable_cudnn_attention
from cascade_hqp.core.linear import apply_linear
from cascade_hqp.proposals.sam.lowrank import ImageTokens, SharedImageTokens


@dataclass(frozen=True)
class DecodedPrompts:
    """Prompts after the transformer. Each has four masks: the single-mask output, then three multimask ones."""

    predicted_iou: Tensor  # (prompts, 4)
    classifiers: Tensor  # (prompts, 4, channels)
    image: ImageTokens

    def __getitem__(self, prompts: Tensor | slice) -> "DecodedPrompts":
        """Select the same `prompts` of each image."""
        predicted_iou = self.image.select_prompts(self.predicted_iou, prompts)
        classifiers = self.image.select_prompts(self.classifiers, prompts)
        return DecodedPrompts(predicted_iou, classifiers, self.image[prompts])


class MaskDecoder:
    """Decodes prompts, in pixels of the encoder's input, on `([images,] channels, rows, columns)` embeddings.

    Every image gets every prompt. The results have a row for each pair: the first image's, then the second's.
    """

    def __init__(self, sam: SamModel, embeddings: Tensor) -> None:
        self._prompts = sam.prompt_encoder
        self._decoder = sam.mask_decoder
        self._dtype = self._decoder.upscale_conv1.weight.dtype
        channels, self._rows, self._columns = embeddings.shape[-3:]
        self.device = embeddings.device
        self.tokens = self._rows * self._columns
        # Upscaling leaves each token's 16 pixels together. A gather is far faster than a permuted copy.
        pixels = torch.arange(16 * self.tokens, device=self.device).view(self._rows, -1, 2, 2, 2, 2)
        self._raster_order = pixels.permute(0, 2, 4, 1, 3, 5).flatten()
        rows, columns = (torch.arange(size, device=self.device) for size in (self._rows, self._columns))
        centers = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1).flatten(0, 1) + 0.5
        positions = sam.shared_image_embedding(
            centers / sam.config.prompt_encoder_config.image_embedding_size
        )
        base = embeddings.reshape(-1, channels, self.tokens).mT + self._prompts.no_mask_embed.weight
        self._image = SharedImageTokens(base.float().contiguous(), positions.float())

    def decode_points(self, points_xy: Tensor) -> DecodedPrompts:
        encoder = self._prompts
        points = encoder.shared_embedding((points_xy + 0.5) / encoder.input_image_size)
        points = points + encoder.point_embed[1].weight  # The label of a foreground point.
        return self._decode(torch.stack([points, encoder.not_a_point_embed.weight.expand_as(points)], dim=1))

    def decode_boxes(self, boxes_xyxy: Tensor) -> DecodedPrompts:
        return self._decode(self._prompts(None, None, boxes_xyxy[None], None)[0][0])

    def compute_mask_logits(self, decoded: DecodedPrompts) -> Tensor:
        """Return `(prompts, 4, 4 * rows, 4 * columns)` logits."""
        first, second = self._decoder.upscale_conv1, self._decoder.upscale_conv2
        norm = self._decoder.upscale_layer_norm
        # A transposed convolution whose stride is its size is a linear layer on each token.
        pixels = decoded.image.project_tokens(
            first, first.weight.permute(0, 2, 3, 1).flatten(1), first.bias.repeat(4)
        )
        pixels = pixels.view(len(pixels), -1, first.out_channels)
        pixels = F.gelu(F.layer_norm(pixels, norm.normalized_shape, norm.weight, norm.bias, norm.eps))
        second_weight = second.weight.permute(2, 3, 1, 0).flatten(0, 2)
        pixels = apply_linear(pixels, second_weight, second.bias.repeat(4), "gelu")
        logits = decoded.classifiers @ pixels.view(len(pixels), -1, second.out_channels).mT
        return logits.gather(2, self._raster_order.expand_as(logits)).unflatten(2, (4 * self._rows, -1))

    def _decode(self, prompts: Tensor) -> DecodedPrompts:
        decoder, transformer = self._decoder, self._decoder.transformer
        prompts = prompts.repeat(len(self._image.base), 1, 1)
        outputs = torch.cat([decoder.iou_token.weight, decoder.mask_tokens.weight])
        tokens = initial = torch.cat([outputs.expand(len(prompts), -1, -1), prompts], dim=1).to(self._dtype)
        image = ImageTokens.from_shared(self._image, tokens)
        for depth, layer in enumerate(transformer.layers):
            attended = _attend_to_tokens(layer.self_attn, tokens + initial if depth else tokens, tokens)
            tokens = layer.layer_norm1(tokens + attended if depth else attended)
            image_context = _attend_to_image(layer.cross_attn_token_to_image, tokens + initial, image)
            tokens = layer.layer_norm2(tokens + image_context)
            tokens = layer.layer_norm3(tokens + layer.mlp(tokens))
            update = _attend_from_image(layer.cross_attn_image_to_token, tokens + initial, tokens, image)
            image = image.add_and_normalize(*update, layer.layer_norm4)
        image_context = _attend_to_image(transformer.final_attn_token_to_image, tokens + initial, image)
        tokens = transformer.layer_norm_final_attn(tokens + image_context)
        classifiers = [mlp(tokens[:, 1 + i]) for i, mlp in enumerate(decoder.output_hypernetworks_mlps)]
        return DecodedPrompts(
            decoder.iou_prediction_head(tokens[:, 0].float()), torch.stack(classifiers, 1), image
        )


def _split_heads(attention: Any, tokens: Tensor) -> Tensor:
    """Split `(prompts, count, channels)` into `(heads, prompts, count, size)`."""
    return tokens.unflatten(2, (attention.num_attention_heads, -1)).permute(2, 0, 1, 3).contiguous()


def _split_and_scale_heads(attention: Any, tokens: Tensor) -> Tensor:
    projections = _split_heads(attention, tokens)
    return projections * projections.shape[-1] ** -0.5


def _attend_to_tokens(attention: Any, keys: Tensor, values: Tensor) -> Tensor:
    parts = attention.q_proj(keys), attention.k_proj(keys), attention.v_proj(values)
    query, key, value = (_split_heads(attention, part) for part in parts)
    with disable_cudnn_attention(query):
        attended = F.scaled_dot_product_attention(query, key, value)
    return attention.out_proj(attended.permute(1, 2, 0, 3).flatten(2))


def _attend_to_image(attention: Any, queries: Tensor, image: ImageTokens) -> Tensor:
    scores = image.compute_scores(
        attention.k_proj, _split_and_scale_heads(attention, attention.q_proj(queries)), as_keys=True
    )
    return attention.out_proj(image.average_values(attention.v_proj, scores.softmax(-1)))


def _attend_from_image(
    attention: Any, keys: Tensor, values: Tensor, image: ImageTokens
) -> tuple[Tensor, Tensor]:
    """Return image-to-token attention as its two factors, with one direction for each head and token."""
    heads = attention.num_attention_heads
    # The keys' bias is large, and the softmax ignores it.
    projections = _split_and_scale_heads(attention, F.linear(keys, attention.k_proj.weight))
    weights = image.compute_scores(attention.q_proj, projections, as_keys=False).softmax(2)
    matrices = attention.out_proj.weight.T.unflatten(0, (heads, -1))
    directions = _split_heads(attention, attention.v_proj(values)).flatten(1, 2) @ matrices
    # Each head's weights sum to one, so the heads can share the bias between them.
    directions += attention.out_proj.bias / heads
    return weights.flatten(1, 2), directions.unflatten(1, values.shape[:2]).transpose(0, 1).flatten(1, 2)
