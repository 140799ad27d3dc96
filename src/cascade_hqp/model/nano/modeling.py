"""The nano model as a Transformers object detector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput, can_return_tuple

from cascade_hqp.io.remote_code import InstalledCodeMixin
from cascade_hqp.model.loading import (
    find_source_labels,
    get_class_names,
    read_stored_class_names,
    select_hub_options,
)
from cascade_hqp.model.loss.targets import Labels, Targets, normalize_labels, restore_pixel_mask
from cascade_hqp.model.nano.configuration import CascadeHqpNanoConfig
from cascade_hqp.model.nano.loss import compute_losses
from cascade_hqp.model.nano.network import STRIDES, NanoNetwork, create_anchors
from cascade_hqp.model.network.layers import PADDING_LOGIT
from cascade_hqp.structures.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh

_PRIOR_PROBABILITY = 0.001


@dataclass
class CascadeHqpNanoOutput(ModelOutput):
    """What the nano model returns, with the same meaning as the fields of `CascadeHqpOutput`.

    Attributes:
        logits: `(batch, anchors, classes)`, each for a sigmoid.
        pred_boxes: `(batch, anchors, 4)` float32 `cxcywh`, as fractions of the unpadded image.
        query_mask: `(batch, anchors)`, 0 for an anchor in the padding.
        score_threshold: `(batch,)`, the default of `post_process_object_detection`.
        tile_layout: The input of that name, by which `post_process_object_detection` merges tiles.
        hidden_states: Each level's class embeddings, with `output_hidden_states=True`.
    """

    loss: Tensor | None = None
    loss_dict: dict[str, Tensor] | None = None
    logits: Tensor | None = None
    pred_boxes: Tensor | None = None
    query_mask: Tensor | None = None
    score_threshold: Tensor | None = None
    tile_layout: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None


class CascadeHqpNanoForObjectDetection(InstalledCodeMixin, PreTrainedModel):
    """`NanoNetwork` with padding, normalized boxes and its training loss."""

    config_class = CascadeHqpNanoConfig
    base_model_prefix = "model"
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    accepts_loss_kwargs = False

    def __init__(self, config: CascadeHqpNanoConfig) -> None:
        super().__init__(config)
        self.model = NanoNetwork(config)
        self.post_init()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint. If `id2label` has another length, the classifier starts as after `set_classes`."""
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        if not kwargs.get("ignore_mismatched_sizes"):
            return loaded
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        names = get_class_names(model.config)
        stored_names = read_stored_class_names(pretrained_model_name_or_path, kwargs)
        if stored_names is not None and len(stored_names) != len(names):
            # A random classifier would have to learn objectness again, which the old classes share.
            stored_model = super().from_pretrained(
                pretrained_model_name_or_path, **select_hub_options(kwargs)
            )
            if stored_model.config.embedding_size == model.config.embedding_size:
                stored_model.set_classes(names, find_source_labels(names, stored_names))
                model.model.classifier.load_state_dict(stored_model.model.classifier.state_dict())
        return loaded

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if module is self.model.classifier:
            init.normal_(module.weight, std=0.01)
            init.constant_(module.bias, math.log(_PRIOR_PROBABILITY))
        elif isinstance(module, nn.Conv2d) and module.bias is not None:  # Log distances.
            init.normal_(module.weight, std=0.01)
            init.constant_(module.bias, 1.0)
        elif isinstance(module, nn.Conv2d):
            init.kaiming_uniform_(module.weight, a=math.sqrt(5))
        else:
            super()._init_weights(module)

    def set_classes(self, names: Sequence[str], source_labels: Sequence[int | None] = ()) -> None:
        """Give the model other classes. A new class starts as the mean of the old ones.

        Args:
            source_labels: For each new class, the label of the old one whose weights it keeps, or None.
        """
        self.config.id2label = dict(enumerate(names))
        self.config.label2id = {name: label for label, name in enumerate(names)}
        self.config.category_ids = None
        self.model.resize_outputs(source_labels or [None] * len(names))

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        pixel_mask: Tensor | None = None,
        labels: Labels | None = None,
        tile_layout: Tensor | None = None,
        output_hidden_states: bool = False,
    ) -> CascadeHqpNanoOutput:
        """Detect objects, and compute the loss if there are `labels`.

        Args:
            pixel_values: `(batch, 3, height, width)` RGB from 0 to 1, or uint8, padded at the right and the bottom.
            pixel_mask: `(batch, height, width)`, 1 for real pixels.
            labels: As for `CascadeHqpForObjectDetection`.
        """
        if labels is not None:
            labels = normalize_labels(labels)
            if pixel_mask is None:
                pixel_mask = restore_pixel_mask(labels, pixel_values)
        # Validating the labels waits for the device, so it comes before the network's kernels are queued.
        targets = None if labels is None else Targets.from_labels(labels, self.config.num_labels)
        image_sizes = _get_image_sizes(pixel_values, pixel_mask)
        predictions = self.model(self._prepare_pixels(pixel_values))
        centers, _ = create_anchors(predictions.grid_shapes, pixel_values.device)
        box_scales = image_sizes.tile(2)[:, None]
        is_valid = (centers < image_sizes[..., None]).all(1)
        logits = predictions.logits
        if pixel_mask is not None:
            logits = logits.masked_fill(~is_valid[..., None], PADDING_LOGIT)
        output = CascadeHqpNanoOutput(
            logits=logits,
            pred_boxes=xyxy_to_cxcywh(predictions.boxes_xyxy / box_scales),
            query_mask=is_valid.long(),
            score_threshold=torch.full_like(image_sizes[:, 0], self.config.score_threshold),
            tile_layout=tile_layout,
            hidden_states=tuple(predictions.embeddings) if output_hidden_states else None,
        )
        if labels is None or targets is None:
            return output
        target_boxes_xyxy = cxcywh_to_xyxy(targets.boxes) * box_scales
        class_loss, giou_loss = compute_losses(
            predictions, targets, target_boxes_xyxy, labels.get("class_mask")
        )
        losses = {"loss_class": class_loss, "loss_giou": self.config.giou_loss_weight * giou_loss}
        return CascadeHqpNanoOutput(loss=class_loss + losses["loss_giou"], loss_dict=losses, **output)

    def _prepare_pixels(self, pixel_values: Tensor) -> Tensor:
        """Pad to a multiple of the largest stride, in the memory format in which convolutions are fastest."""
        height, width = pixel_values.shape[2:]
        if height % STRIDES[-1] or width % STRIDES[-1]:
            pixel_values = F.pad(pixel_values, (0, -width % STRIDES[-1], 0, -height % STRIDES[-1]))
        pixel_values = pixel_values.contiguous(memory_format=torch.channels_last)
        if pixel_values.dtype == torch.uint8:
            return pixel_values.to(self.dtype) / 255
        return pixel_values.to(self.dtype)


def _get_image_sizes(pixel_values: Tensor, pixel_mask: Tensor | None) -> Tensor:
    """Return the `(batch, 2)` float32 width and height of each image without its padding."""
    if pixel_mask is None:
        pixel_mask = pixel_values.new_ones(()).expand_as(pixel_values[:, 0])
    return torch.stack([(pixel_mask[:, 0] == 1).sum(1), (pixel_mask[:, :, 0] == 1).sum(1)], dim=1).float()
