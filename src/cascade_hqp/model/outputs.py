"""What Cascade HQP-DETR returns."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.network.layers import PADDING_LOGIT
from cascade_hqp.model.network.queries import DecoderOutput


@dataclass
class CascadeHqpOutput(ModelOutput):
    """What the model returns. Every tensor but the losses has the batch first.

    Attributes:
        loss: The training loss, if `labels` were given.
        loss_dict: Its weighted parts, which sum to it.
        logits: `(batch, queries, classes)`, each for a sigmoid. Padding queries score 0.
        pred_boxes: `(batch, queries, 4)` float32 `cxcywh`, normalized to the unpadded image.
        query_mask: `(batch, queries)`, 1 for a real query.
        last_hidden_state: `(batch, queries, hidden_size)`, from `CascadeHqpModel`.
        layer_logits: `(batch, layers, queries, classes)`, with `output_layers=True`.
        layer_boxes: `(batch, layers, queries, 4)`, with `output_layers=True`.
        score_threshold: `(batch,)`, `config.score_threshold`: the default of `post_process_object_detection`.
        tile_layout: The input of that name, by which `post_process_object_detection` merges tiles.
    """

    loss: Tensor | None = None
    loss_dict: dict[str, Tensor] | None = None
    logits: Tensor | None = None
    pred_boxes: Tensor | None = None
    query_mask: Tensor | None = None
    last_hidden_state: Tensor | None = None
    layer_logits: Tensor | None = None
    layer_boxes: Tensor | None = None
    score_threshold: Tensor | None = None
    tile_layout: Tensor | None = None


def build_output(
    config: CascadeHqpConfig, decoded: DecoderOutput, output_layers: bool, **extras: Any
) -> CascadeHqpOutput:
    predictions = decoded.predictions["reported"]
    if output_layers:
        extras.update(layer_logits=predictions.logits, layer_boxes=predictions.boxes)
    return CascadeHqpOutput(
        logits=predictions.logits[:, -1].masked_fill(~predictions.valid[..., None], PADDING_LOGIT),
        pred_boxes=predictions.boxes[:, -1],
        query_mask=predictions.valid.long(),  # Trainer pads a boolean output with True.
        score_threshold=torch.full_like(predictions.valid[:, 0], config.score_threshold, dtype=torch.float32),
        **extras,
    )
