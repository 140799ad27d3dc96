"""Untrained detectors on pretrained backbones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from cascade_hqp.core.errors import InputError
from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.modeling import CascadeHqpForObjectDetection
from cascade_hqp.model.network.backbone import load_backbone
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor


@dataclass(frozen=True)
class ModelPreset:
    """A backbone, and how the config and the image processor differ from their defaults."""

    backbone: str
    config: Mapping[str, Any] = field(default_factory=dict)
    processor: Mapping[str, Any] = field(default_factory=dict)


PRESETS = {
    "base": ModelPreset(
        "facebook/dinov2-small",
        config={
            "hidden_size": 192,
            "num_attention_heads": 4,
            "ffn_size": 384,
            "decoder_layers": 3,
            "self_attention": False,
            "repool_regions": True,
            "proposal_head": True,
            "proposal_levels": 3,
            "join_head_proposals": True,
            "num_head_proposals": 100,
            "refine_head_proposals": False,
            "region_size": 6,
            "region_context": 1.4,
            "region_channels": 32,
            "neck_size": 256,
            "region_dropout": 0.1,
            "detail_channels": 12,
            "learned_maps": False,
            "extra_match_iou": 0.45,
            "practice_anchors": 16,
            "training_queries": 64,
            "giou_loss_weight": 4.0,
            "denoising_groups": 1,
        },
        processor={
            "keep_aspect_ratio": True,
            "size_divisor": 14,
            "nms_threshold": 0.55,
            "nesting_penalty": 0.75,
        },
    ),
    "small": ModelPreset("facebook/dinov2-small"),
    "paper": ModelPreset(
        "microsoft/resnet-50",
        config={
            "freeze_backbone": False,
            "ffn_size": 2048,
            "encoder_layers": 6,
            "context_stride": 1,
            "decoder_layers": 6,
            "relative_box_updates": False,
            "region_pooling": "max",
            "region_channels": None,
            "neck_size": 4096,
            "region_dropout": 0,
            "affinity_size": 0,
            "learned_maps": False,
            "practice_anchors": 0,
            "probe_scale": 0,
            "extra_match_iou": None,
            "iou_aware_loss": False,
            "class_loss_weight": 6.0,
        },
        processor={
            "size": {"shortest_edge": 800, "longest_edge": 1333},
            "sam": "paper",
            "nms_threshold": 1.0,
            "nesting_penalty": 0.0,
        },
    ),
}


def create_detector(
    class_names: Sequence[str], preset: str = "small", *, backbone: str | None = None, **settings: Any
) -> tuple[CascadeHqpForObjectDetection, CascadeHqpImageProcessor]:
    """Return a model to train, in which only the backbone is pretrained, and its image processor.

    Args:
        class_names: What to detect.
        preset: `small`, `paper`, or `base`, the architecture of the pretrained base.
        backbone: Any checkpoint that `AutoBackbone` knows, in place of the preset's.
        settings: Fields of `CascadeHqpConfig`.
    """
    if preset not in PRESETS:
        raise InputError(f"There is no preset '{preset}'. Choose one of: {', '.join(PRESETS)}.")
    check_settings(settings)
    model_preset = PRESETS[preset]
    name = str(backbone or model_preset.backbone)
    if Path(name).exists():  # A relative path could pass for a Hub name.
        name = str(Path(name).resolve())
    pretrained_backbone = load_backbone(name)
    config = CascadeHqpConfig(
        backbone_config=pretrained_backbone.config,
        backbone_name=name,
        id2label=dict(enumerate(class_names)),
        label2id={name: index for index, name in enumerate(class_names)},
        **{**model_preset.config, **settings},
    )
    model = CascadeHqpForObjectDetection(config)
    model.model.backbone.load_state_dict(pretrained_backbone.state_dict())
    processor = CascadeHqpImageProcessor(
        **model_preset.processor,
        use_sam=config.anchors == "proposals",
        use_sam_for_coco_annotations=not config.proposal_head,
    )
    return model, processor


def check_settings(settings: Mapping[str, Any]) -> None:
    """Raise `InputError` for unknown names, which a config would store silently, and for invalid values."""
    unknown = settings.keys() - {setting.name for setting in fields(CascadeHqpConfig)}
    if unknown:
        raise InputError(f"CascadeHqpConfig has no setting {', '.join(sorted(unknown))}. See docs/model.md.")
    try:
        CascadeHqpConfig(**settings)
    except StrictDataclassError as error:
        raise InputError(str(error)) from error
