"""Cascade HQP-DETR as a Transformers object detector, with its training loss and its classes."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.utils import can_return_tuple

from cascade_hqp.core.errors import InputError
from cascade_hqp.model.base_model import CascadeHqpModel, CascadeHqpPreTrainedModel
from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.loading import find_source_labels, get_class_names, read_stored_class_names
from cascade_hqp.model.loss.criterion import Criterion
from cascade_hqp.model.loss.targets import Labels, Targets, normalize_labels, restore_pixel_mask
from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.layers import ConstantLinear
from cascade_hqp.model.outputs import CascadeHqpOutput, build_output

logger = logging.getLogger(__name__)


class CascadeHqpForObjectDetection(CascadeHqpPreTrainedModel):
    """`CascadeHqpModel` with its training loss."""

    def __init__(self, config: CascadeHqpConfig) -> None:
        super().__init__(config)
        self.model = CascadeHqpModel(config)
        self.post_init()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint. If `id2label` renames the classes of a kernel head, match them by name."""
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if model.model.kernel_head is not None:
            model._match_stored_classes(read_stored_class_names(pretrained_model_name_or_path, kwargs))
        return loaded

    def _match_stored_classes(self, stored_names: list[str] | None) -> None:
        """Gradient descent cannot retrain the kernel head, so it must not score a class under another name."""
        names = get_class_names(self.config)
        if stored_names is None or stored_names == names:
            return
        if len(names) != len(stored_names):  # Transformers has reinitialized the class layers.
            stored_names = []
        self.set_classes(names, find_source_labels(names, stored_names))
        untrained_names = [name for name in names if name not in stored_names]
        if untrained_names:
            logger.warning(
                "id2label differs from the checkpoint's, so these classes are untrained: %s. "
                "To rename classes and keep their weights, set model.config.id2label after loading.",
                ", ".join(untrained_names),
            )

    def get_class_layers(self) -> list[ConstantLinear]:
        """Return the trainable layers that have an output for each class."""
        layers = self.model.class_head.get_class_layers()
        if self.model.affinity is not None and self.model.affinity.learned is not None:
            layers.append(self.model.affinity.learned.classes)
        return layers

    def drop_kernel_head(self) -> None:
        """Remove the kernel head and the nano branch, so that the network's class layers give the scores."""
        self.config.kernel_centres = 0
        self.model.kernel_head = None
        self.drop_nano_branch()

    def drop_nano_branch(self) -> None:
        self.config.nano = None
        self.model.nano = None

    def set_classes(self, names: Sequence[str], source_labels: Sequence[int | None] = ()) -> None:
        """Give the model other classes.

        Args:
            source_labels: For each new class, the label of the old one whose weights it keeps, or None.
        """
        self.config.id2label = dict(enumerate(names))
        self.config.category_ids = None
        self.config.label2id = {name: label for label, name in enumerate(names)}
        if all(label is None for label in source_labels):
            self.drop_kernel_head()
        layers: list[Any] = [*self.get_class_layers(), self.model.kernel_head, self.model.nano]
        for layer in filter(None, layers):
            layer.resize_outputs(source_labels or [None] * len(names))

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor | None = None,
        pixel_mask: Tensor | None = None,
        proposal_boxes: Tensor | None = None,
        proposal_mask: Tensor | None = None,
        labels: Labels | None = None,
        backbone_features: Tensor | None = None,
        backbone_extent: Tensor | None = None,
        output_layers: bool = False,
        tile_layout: Tensor | None = None,
    ) -> CascadeHqpOutput:
        """Detect objects, and compute the loss if there are `labels`.

        Args:
            pixel_values: `(batch, 3, height, width)`, padded at the right and the bottom.
            pixel_mask: `(batch, height, width)`, 1 for real pixels.
            proposal_boxes: `(batch, proposals, 4)` normalized `cxcywh`. Optional with a proposal head.
            proposal_mask: `(batch, proposals)`, 1 for real proposals.
            labels: `class_labels` `(batch, objects)` padded with -100, and `boxes` like `proposal_boxes`.
                Or DETR's list of dicts, from which a missing `pixel_mask` and `proposal_boxes` are restored.
            backbone_features: The frozen backbone's padded output for `pixel_values`, if it is known already.
            backbone_extent: `(batch, 2)`, the columns and rows that each image fills in it.
            output_layers: Also return every decoder layer's logits and boxes.
            tile_layout: `(batch, 3)`, from a processor that tiles. It is only copied to the output.
        """
        if pixel_values is None:
            raise InputError("Pass `pixel_values`, from the image processor.")
        if labels is not None:
            labels = normalize_labels(labels)
            if pixel_mask is None:
                pixel_mask = restore_pixel_mask(labels, pixel_values)
            if proposal_boxes is None:
                proposal_boxes, proposal_mask = labels.get("proposal_boxes"), labels.get("proposal_mask")
        cached = None
        if backbone_features is not None:
            cached = FeatureMap.from_unpadded(backbone_features.to(self.dtype))
            if backbone_extent is not None:
                cached = FeatureMap(cached.values, backbone_extent)
        features = self.model.extract_features(pixel_values, pixel_mask, cached)
        initial_anchors = self.model.build_anchors(features, proposal_boxes, proposal_mask)
        if labels is None:
            decoded = self.model.predict_queries(features, initial_anchors, pixel_values, pixel_mask)
            return build_output(self.config, decoded, output_layers, tile_layout=tile_layout)

        criterion = Criterion(self.config)
        targets = Targets.from_labels(labels, self.config.num_labels)
        anchor_sets = {"reported": initial_anchors.output_anchors}
        if self.training:
            anchor_sets = criterion.build_anchor_sets(initial_anchors, targets)
        decoded = self.model.decode_and_rescore(features, anchor_sets, initial_anchors.input_proposals)
        losses = criterion(
            features, initial_anchors, anchor_sets, decoded, targets, across_processes=self.training
        )
        if self.model.nano is not None and not self.training:
            decoded = self.model.predict_queries(features, initial_anchors, pixel_values, pixel_mask)
        return build_output(
            self.config,
            decoded,
            output_layers,
            tile_layout=tile_layout,
            loss=sum(losses.values()),
            loss_dict=losses,
        )
