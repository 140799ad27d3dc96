"""The model's settings. The defaults are the `small` preset."""

from typing import Any, ClassVar, Literal

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig

from cascade_hqp.model.base_configuration import DetectorConfig
from cascade_hqp.model.migration import FORMAT_VERSION, upgrade_config


@strict
class CascadeHqpConfig(DetectorConfig):
    """Settings of Cascade HQP-DETR. `docs/model.md` explains each one."""

    model_type = "cascade_hqp"
    auto_model_classes: ClassVar[dict[str, str]] = {
        "AutoModel": "CascadeHqpModel",
        "AutoModelForObjectDetection": "CascadeHqpForObjectDetection",
    }
    sub_configs: ClassVar[dict[str, type]] = {"backbone_config": AutoConfig}
    keys_to_ignore_at_inference: ClassVar[list[str]] = [
        "last_hidden_state",
        "layer_boxes",
        "layer_logits",
        "score_threshold",
        "tile_layout",
    ]

    format_version: int = FORMAT_VERSION

    backbone_config: dict | PreTrainedConfig | None = None
    backbone_name: str | None = None
    freeze_backbone: bool = True

    hidden_size: int = 256
    num_attention_heads: int = 8
    ffn_size: int = 512
    encoder_layers: int = 0
    dense_fusion: bool = True
    context_stride: int = 2
    decoder_layers: int = 1
    self_attention: bool = True
    repool_regions: bool = False
    relative_box_updates: bool = True

    anchors: Literal["proposals", "learned"] = "proposals"
    num_queries: int = 300
    proposal_head: bool = False
    proposal_levels: int = 1
    join_head_proposals: bool = False
    num_head_proposals: int = 64
    refine_head_proposals: bool = True

    region_content: bool = True
    region_pooling: Literal["align", "max"] = "align"
    region_size: int = 7
    region_context: float | int = 1.0
    region_channels: int | None = 64
    neck_size: int = 512
    region_dropout: float | int = 0.5
    detail_channels: int = 0
    affinity_size: int = 14
    learned_maps: bool = True
    probe_scale: float | int = 50.0
    kernel_centres: int = 0
    kernel_edges: bool = True
    box_voting: bool = True

    nano: dict | None = None
    nano_input_size: int = 416

    stable_matching: bool = True
    iou_aware_loss: bool = True
    extra_match_iou: float | int | None = 0.5
    practice_anchors: int = 32
    training_queries: int | None = None
    focal_alpha: float | int = 0.25
    focal_gamma: float | int = 2.0
    class_cost: float | int = 2.0
    bbox_cost: float | int = 5.0
    giou_cost: float | int = 2.0
    class_loss_weight: float | int = 2.0
    bbox_loss_weight: float | int = 5.0
    giou_loss_weight: float | int = 2.0

    denoising: Literal["none", "uniform", "cascade"] = "cascade"
    denoising_groups: int = 5
    denoising_box_noise: float | int = 0.4
    denoising_class_loss_weight: float | int = 1.0
    cascade_first_iou: float | int = 0.3
    cascade_last_iou: float | int = 0.9
    cascade_temperature: float | int = 0.1

    def __post_init__(self, **kwargs: Any) -> None:
        upgrade_config(self)
        if self.backbone_config is None:
            self.backbone_config = AutoConfig.for_model(
                "dinov2", hidden_size=384, num_attention_heads=6, image_size=518
            )
        elif isinstance(self.backbone_config, dict):
            self.backbone_config = AutoConfig.for_model(**self.backbone_config)
        super().__post_init__(**kwargs)

    def validate_architecture(self) -> None:
        if self.hidden_size % 4 or self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of 4 and of num_attention_heads.")
        if self.decoder_layers < 1:
            raise ValueError("decoder_layers must be at least 1.")
        if self.proposal_head and self.anchors == "learned":
            raise ValueError("A proposal head needs anchors='proposals'.")
