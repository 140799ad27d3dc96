"""A tiny random detector of each supported family, with its processor."""

import torch
import transformers as hf

from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from tests.support.tiny import create_tiny_model

SQUARE = {"height": 64, "width": 64}
KEEP_SHAPE = {"shortest_edge": 64, "longest_edge": 128}
COMMON = {"num_labels": 3, "num_queries": 8, "decoder_layers": 3, "decoder_ffn_dim": 16}
CLASSIC = COMMON | {"encoder_layers": 1, "encoder_ffn_dim": 16}
CLASSIC |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
HYBRID = CLASSIC | {"d_model": 32, "encoder_hidden_dim": 32, "encoder_in_channels": [8, 8, 8]}
HYBRID |= {"decoder_in_channels": [32, 32, 32], "anchor_image_size": [64, 64], "num_denoising": 4}


def _create_resnet_config(stages):
    return hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic", out_indices=stages
    )


def _build_classic_detr(config_class, stages=(4,), **settings):
    config = config_class(backbone_config=_create_resnet_config(list(stages)), **CLASSIC | settings)
    return config, hf.DetrImageProcessor(size=KEEP_SHAPE)


def _build_hybrid_detr(config_class, **settings):
    config = config_class(backbone_config=_create_resnet_config([2, 3, 4]), **HYBRID | settings)
    return config, hf.RTDetrImageProcessor(size=SQUARE)


def _build_rf_detr(patch_size=7, image_size=56, **settings):
    backbone = hf.RfDetrDinov2Config(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        patch_size=patch_size,
        image_size=image_size,
        num_windows=2,
        out_indices=[1, 2],
    )
    heads = {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
    config = hf.RfDetrConfig(backbone_config=backbone, d_model=32, group_detr=2, **heads, **COMMON | settings)
    return config, hf.RfDetrImageProcessor(size={"height": image_size, "width": image_size})


def _build_deimv2_lite():
    levels = {"encoder_in_channels": [8], "feat_strides": [16], "num_feature_levels": 2}
    levels |= {"decoder_in_channels": [32, 32], "anchor_image_size": None, "encoder_type": "lite"}
    config = hf.Deimv2Config(backbone_config=_create_resnet_config([3]), **HYBRID | levels)
    return config, hf.RTDetrImageProcessor(size={"height": 320, "width": 320})


BUILDERS = {
    "detr": lambda: _build_classic_detr(hf.DetrConfig, d_model=32),
    "detr-auxiliary": lambda: _build_classic_detr(hf.DetrConfig, d_model=32, auxiliary_loss=True),
    "conditional": lambda: _build_classic_detr(hf.ConditionalDetrConfig, d_model=32),
    "dab": lambda: _build_classic_detr(hf.DabDetrConfig, hidden_size=32),
    "deformable": lambda: _build_classic_detr(
        hf.DeformableDetrConfig, (2, 3), d_model=64, num_feature_levels=2
    ),
    "deformable-two-stage": lambda: _build_classic_detr(
        hf.DeformableDetrConfig,
        (2, 3),
        d_model=64,
        num_feature_levels=2,
        with_box_refine=True,
        two_stage=True,
        two_stage_num_proposals=8,
    ),
    "rt-detr": lambda: _build_hybrid_detr(hf.RTDetrConfig),
    "rt-detr-v2": lambda: _build_hybrid_detr(hf.RTDetrV2Config),
    "d-fine": lambda: _build_hybrid_detr(hf.DFineConfig),
    "deimv2": lambda: _build_hybrid_detr(hf.Deimv2Config),
    "rf-detr": _build_rf_detr,
}
FAMILIES = ["cascade-hqp", *BUILDERS]
# The strides, input sizes and query counts of released checkpoints, on tiny layers.
BUILDERS |= {
    "deimv2-lite": _build_deimv2_lite,
    "rf-detr-nano": lambda: _build_rf_detr(16, 384, num_queries=300),
}


def create_tiny_detector(family):
    """Heads that start at zero would make every layer agree, so every weight gets some noise."""
    if family == "cascade-hqp":
        model = create_tiny_model(decoder_layers=3, anchors="learned", region_content=False)
        return model, CascadeHqpImageProcessor(size=SQUARE, use_sam=False)
    if family == "patch-14":
        backbone = hf.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=14)
        model = create_tiny_model(backbone=backbone, anchors="learned", region_content=False)
        return model, CascadeHqpImageProcessor(size={"height": 392, "width": 392}, use_sam=False)
    torch.manual_seed(0)
    config, processor = BUILDERS[family]()
    model = hf.AutoModelForObjectDetection.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    return model, processor
