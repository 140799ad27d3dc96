"""Cascade HQP-DETR: SAM's boxes and the features under them are a DETR's queries."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import can_return_tuple

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.remote_code import InstalledCodeMixin
from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.fusion import NanoBranch
from cascade_hqp.model.loss.denoising import build_group_attention_mask, compute_cascade_weights
from cascade_hqp.model.network.backbone import FeatureMap, build_backbone, create_pixel_map, extract_features
from cascade_hqp.model.network.decoder import AnchorEncoder, DecoderLayer
from cascade_hqp.model.network.detail import DetailBranch
from cascade_hqp.model.network.encoder import Encoder
from cascade_hqp.model.network.heads import BoxHead, ClassHead
from cascade_hqp.model.network.kernel import BoxEmbedder, KernelCalibration, KernelHead, KernelRegression
from cascade_hqp.model.network.layers import ConstantLinear
from cascade_hqp.model.network.maps import AffinityEncoder, MapLogits
from cascade_hqp.model.network.pooling import pool_roi_mean
from cascade_hqp.model.network.proposal_head import InitialAnchors, ProposalHead
from cascade_hqp.model.network.queries import (
    Anchors,
    DecoderOutput,
    compute_group_indices,
    split_predictions,
)
from cascade_hqp.model.network.regions import RegionEncoder
from cascade_hqp.model.outputs import CascadeHqpOutput, build_output

ContentQueries = tuple[Tensor, Tensor | None, MapLogits | None]


class CascadeHqpPreTrainedModel(InstalledCodeMixin, PreTrainedModel):
    config_class = CascadeHqpConfig
    base_model_prefix = "model"
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False
    _supports_sdpa = True
    _keep_in_fp32_modules_strict: ClassVar[list[str]] = ["kernel_head", "nano"]
    _no_split_modules: ClassVar[list[str]] = ["CascadeHqpModel"]

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        """Also accept a checkpoint's stored parameter names, which Transformers renames for some backbones.

        `Trainer` loads checkpoints through this method, and would otherwise skip those weights on resuming.
        """
        if any("backbone." in name for name in state_dict.keys() - self.state_dict().keys()):
            renamed, loading_info = self.from_pretrained(
                None, config=self.config, state_dict=dict(state_dict), output_loading_info=True
            )
            unknown = {
                name: state_dict[name] for name in loading_info["unexpected_keys"] if name in state_dict
            }
            weights = renamed.state_dict()
            state_dict = {
                name: weights[name] for name in weights if name not in loading_info["missing_keys"]
            } | unknown
        return super().load_state_dict(state_dict, *args, **kwargs)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ConstantLinear):
            init.zeros_(module.weight)
            init.constant_(module.bias, module.initial_value)
        elif isinstance(module, nn.Linear | nn.Conv2d):
            init.xavier_uniform_(module.weight)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):  # Learned anchors, as logits.
            init.normal_(module.weight)
        elif isinstance(module, BoxEmbedder | KernelRegression | KernelCalibration | NanoBranch):
            for buffer in module.buffers(recurse=False):
                init.zeros_(buffer)
        else:
            super()._init_weights(module)


class CascadeHqpModel(CascadeHqpPreTrainedModel):
    """The whole network. Its heads belong here because each decoder layer starts from the last one's boxes."""

    def __init__(self, config: CascadeHqpConfig) -> None:
        super().__init__(config)
        self.backbone = build_backbone(config.backbone_config)
        channels = sum(self.backbone.channels)
        self.encoder = Encoder(config, channels)
        self.learned_anchors = nn.Embedding(config.num_queries, 4) if config.anchors == "learned" else None
        self.proposal_head = ProposalHead(config, channels) if config.proposal_head else None
        self.regions = RegionEncoder(config, channels) if config.region_content else None
        self.affinity = (
            AffinityEncoder(config, channels) if config.region_content and config.affinity_size else None
        )
        self.detail = DetailBranch(config, channels) if config.detail_channels else None
        self.anchor_encoder = AnchorEncoder(config)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.class_head = ClassHead(config, channels)
        self.box_head = BoxHead(config)
        self.kernel_head = KernelHead(config, channels) if config.kernel_centres else None
        self.nano = None if config.nano is None else NanoBranch(config)
        self.gradient_checkpointing = False
        self.post_init()
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep a frozen backbone, all batch norms and the nano branch frozen."""
        super().train(mode)
        norms = [module for module in self.backbone.modules() if isinstance(module, nn.BatchNorm2d)]
        for module in [self.backbone] if self.config.freeze_backbone else norms:
            module.eval().requires_grad_(False)
        if self.nano is not None:
            self.nano.eval().requires_grad_(False)
        return self

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        pixel_mask: Tensor | None = None,
        proposal_boxes: Tensor | None = None,
        proposal_mask: Tensor | None = None,
        output_layers: bool = False,
        tile_layout: Tensor | None = None,
    ) -> CascadeHqpOutput:
        """Detect objects. The arguments are those of `CascadeHqpForObjectDetection`."""
        features = self.extract_features(pixel_values, pixel_mask)
        initial_anchors = self.build_anchors(features, proposal_boxes, proposal_mask)
        decoded = self.predict_queries(features, initial_anchors, pixel_values, pixel_mask)
        return build_output(
            self.config, decoded, output_layers, tile_layout=tile_layout, last_hidden_state=decoded.states
        )

    def predict_queries(
        self, features: FeatureMap, initial: InitialAnchors, pixel_values: Tensor, pixel_mask: Tensor | None
    ) -> DecoderOutput:
        """Return the final predictions. The nano branch's boxes are further queries, and are then fused with all."""
        if self.nano is None or self.training:
            return self.decode_and_rescore(
                features, {"reported": initial.output_anchors}, initial.input_proposals
            )
        nano_boxes = self.nano(pixel_values, pixel_mask)
        nano_anchors = Anchors.from_proposals(nano_boxes.boxes, nano_boxes.valid)
        anchors = Anchors.concatenate([initial.output_anchors, nano_anchors])
        decoded = self.decode_and_rescore(features, {"reported": anchors}, initial.input_proposals)
        return self.nano.fuse_queries(decoded, nano_boxes)

    def extract_features(
        self, pixel_values: Tensor, pixel_mask: Tensor | None = None, cached: FeatureMap | None = None
    ) -> FeatureMap:
        """Return the backbone's features, or the `cached` ones, with the pixels and the detail branch's."""
        features = cached or extract_features(self.backbone, pixel_values, pixel_mask)
        features = replace(features, pixels=create_pixel_map(pixel_values, pixel_mask))
        return features if self.detail is None else self.detail(features, pixel_values, pixel_mask)

    def build_anchors(
        self, features: FeatureMap, boxes: Tensor | None, mask: Tensor | None
    ) -> InitialAnchors:
        """Return the anchors that come from the caller's `boxes`, from the proposal head, or from both."""
        if self.learned_anchors is not None:
            learned = self.learned_anchors.weight.float().sigmoid().expand(features.values.shape[0], -1, -1)
            return InitialAnchors(Anchors.from_proposals(learned, None), None)
        input_proposals = None if boxes is None else Anchors.from_proposals(boxes, mask)
        joins_proposals = self.config.join_head_proposals
        needs_head = input_proposals is None or joins_proposals or self.training
        if self.proposal_head is None or not needs_head:
            if input_proposals is None:
                raise InputError(
                    "This checkpoint has no proposal head, so it needs `proposal_boxes`. "
                    "Pass all that the image processor returns, with `use_sam=True` or your own `proposals=`."
                )
            return InitialAnchors(input_proposals, input_proposals)
        dense = self.proposal_head(features)
        head_anchors = dense.select_top_anchors(self.config.num_head_proposals)
        if self.config.refine_head_proposals and not self.training:
            # They are less precise than SAM's boxes, so an additional decoder pass refines them first.
            refined = self.decode_anchors(features, {"head": head_anchors}).predictions["head"]
            head_anchors = Anchors(refined.boxes[:, -1], head_anchors.valid)
        if input_proposals is None:
            return InitialAnchors(head_anchors, None, dense)
        if joins_proposals:
            return InitialAnchors(
                Anchors.concatenate([input_proposals, head_anchors]), input_proposals, dense
            )
        return InitialAnchors(input_proposals, input_proposals, dense, auxiliary_anchors=head_anchors)

    def decode_and_rescore(
        self, features: FeatureMap, anchor_sets: Mapping[str, Anchors], input_proposals: Anchors | None
    ) -> DecoderOutput:
        """Decode, and apply the kernel head to the reported set. Outside training it prepends `input_proposals`."""
        decoded = self.decode_anchors(features, anchor_sets)
        if self.kernel_head is None:
            return decoded
        reported = self.kernel_head(
            features, decoded.predictions["reported"], None if self.training else input_proposals
        )
        prepended_count = reported.valid.shape[1] - anchor_sets["reported"].valid.shape[1]
        states = torch.cat([decoded.states[:, :prepended_count], decoded.states], dim=1)
        return DecoderOutput(decoded.predictions | {"reported": reported}, states, decoded.maps)

    def decode_anchors(self, features: FeatureMap, anchor_sets: Mapping[str, Anchors]) -> DecoderOutput:
        """Refine sets of anchors without attention between the sets. A denoising set must be the last."""
        initial = Anchors.concatenate(anchor_sets.values())
        attention_mask = None
        if self.config.self_attention:
            attention_mask = build_group_attention_mask(
                compute_group_indices(anchor_sets.values()), initial.valid
            )
        source_boxes = (
            list(anchor_sets.values())[-1].source_boxes if self.config.denoising == "cascade" else None
        )
        memory = self.encoder(features)
        encode_content = self._create_content_encoder(features)

        anchors = initial.boxes
        pooled_boxes = anchors.detach()
        states, probe_logits, maps = encode_content(pooled_boxes)
        layer_outputs = []
        for depth, layer in enumerate(self.layers):
            if depth and self.config.repool_regions:
                pooled_boxes = anchors
                content, probe_logits, _ = encode_content(pooled_boxes)
                states = (states + content) * 0.5**0.5
            positions, centers = self.anchor_encoder(anchors, states, first_layer=depth == 0)
            states = layer(states, positions, centers, attention_mask, *memory)
            refined_boxes = self.box_head(states, anchors)
            head_states, boxes = states, refined_boxes
            if source_boxes is not None:
                count = source_boxes.shape[1]
                weights = compute_cascade_weights(self.config, depth, refined_boxes[:, -count:], source_boxes)
                weights = F.pad(weights, (states.shape[1] - count, 0), value=1.0)
                head_states = states * weights[..., None].to(states.dtype)  # Eq. 10, for the loss only.
                boxes = self.box_head(head_states, anchors)
            layer_outputs.append((self.class_head(head_states, probe_logits), boxes, pooled_boxes))
            anchors = refined_boxes.detach()
        return DecoderOutput(split_predictions(layer_outputs, anchor_sets), states, maps)

    def _create_content_encoder(self, features: FeatureMap) -> Callable[[Tensor], ContentQueries]:
        """Return a function from anchors to their content queries, the probe's logits and the learned maps."""
        reduced = None if self.regions is None else self.regions.reduce_channels(features)
        unit_features = None
        if self.affinity is not None:
            unit_features = FeatureMap(F.normalize(features.values, dim=1, eps=1e-4), features.valid_size)

        def encode_content(anchors: Tensor) -> ContentQueries:
            mean_features = F.normalize(pool_roi_mean(features, anchors), dim=-1, eps=1e-4)
            probe_logits = self.class_head.compute_probe_logits(mean_features)
            maps = None
            content = features.values.new_zeros(*anchors.shape[:2], self.config.hidden_size)
            if self.regions is not None:
                content = self.regions(reduced, anchors)
            if self.affinity is not None:
                embedded, maps = self.affinity(unit_features, anchors, mean_features, probe_logits)
                content = content + embedded
            if self.detail is not None and features.detail is not None:
                content = content + self.detail.embed_boxes(features.detail, anchors)
            # Without normalization, the content queries saturate the first layer's attention.
            return F.layer_norm(content, content.shape[-1:]), probe_logits, maps

        return encode_content
