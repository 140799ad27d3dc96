"""Sets of anchors, which the decoder refines in one pass, and its predictions for them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.core.indexing import gather_rows
from cascade_hqp.model.network.maps import MapLogits


@dataclass(frozen=True)
class Anchors:
    """The initial boxes of queries.

    Attributes:
        boxes: `(batch, queries, 4)` normalized `cxcywh`.
        valid: `(batch, queries)`, false for padding.
        group_size: Self-attention is limited to runs of this many queries. By default the set is one group.
        source_boxes: For denoising queries, the ground-truth boxes that they were made from.
    """

    boxes: Tensor
    valid: Tensor
    group_size: int | None = None
    source_boxes: Tensor | None = None

    @classmethod
    def from_proposals(cls, boxes: Tensor, mask: Tensor | None) -> Self:
        """Make padding the whole-image box, which an image with no proposals then uses as its one anchor."""
        valid = torch.ones_like(boxes[..., 0], dtype=torch.bool) if mask is None else mask == 1
        if not boxes.shape[1]:
            boxes, valid = F.pad(boxes, (0, 0, 0, 1)), F.pad(valid, (0, 1))
        boxes = torch.where(valid[..., None], boxes.float(), boxes.new_tensor([0.5, 0.5, 1.0, 1.0]))
        is_first = torch.arange(valid.shape[1], device=valid.device) == 0
        return cls(boxes, valid | (is_first & ~valid.any(1, keepdim=True)))

    def gather_by_index(self, indices: Tensor) -> Self:
        """Return the anchors at `(batch, count)` indices."""
        return type(self)(gather_rows(self.boxes, indices), self.valid.gather(1, indices))

    @classmethod
    def concatenate(cls, sets: Iterable[Self]) -> Self:
        boxes, valid = zip(*((part.boxes, part.valid) for part in sets), strict=True)
        return cls(torch.cat(boxes, dim=1), torch.cat(valid, dim=1))


@dataclass(frozen=True)
class QueryPredictions:
    """One set of queries. `valid` is `(batch, queries)`, and the rest are `(batch, layers, queries, ...)`.

    Attributes:
        anchors: The boxes that each layer's contents were pooled from.
    """

    logits: Tensor
    boxes: Tensor
    anchors: Tensor
    valid: Tensor


@dataclass(frozen=True)
class DecoderOutput:
    """Each set's predictions, the last layer's states of all queries, and the learned maps."""

    predictions: dict[str, QueryPredictions]
    states: Tensor
    maps: MapLogits | None


def compute_group_indices(anchor_sets: Iterable[Anchors]) -> Tensor:
    """Return the `(queries,)` group index of each query of the concatenated sets. Groups never span sets."""
    group_indices = []
    offset = 0
    for anchors in anchor_sets:
        indices = torch.arange(anchors.valid.shape[1], device=anchors.valid.device)
        groups = indices // anchors.group_size if anchors.group_size else torch.zeros_like(indices)
        group_indices.append(offset + groups)
        offset += anchors.valid.shape[1]
    return torch.cat(group_indices)


def split_predictions(
    layer_outputs: Sequence[tuple[Tensor, Tensor, Tensor]], anchor_sets: Mapping[str, Anchors]
) -> dict[str, QueryPredictions]:
    """Stack each decoder layer's logits, boxes and pooled boxes, and split them by anchor set."""
    query_counts = [anchors.valid.shape[1] for anchors in anchor_sets.values()]
    logits, boxes, pooled_boxes = (
        torch.stack(column, 1).split(query_counts, 2) for column in zip(*layer_outputs, strict=True)
    )
    return {
        name: QueryPredictions(logits[index], boxes[index], pooled_boxes[index], anchors.valid)
        for index, (name, anchors) in enumerate(anchor_sets.items())
    }
