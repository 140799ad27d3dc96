"""Tiny random models of the real classes, and a dataset of colored rectangles."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import Dinov2Config, ResNetConfig, SamConfig, SamModel

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.modeling import CascadeHqpForObjectDetection
from cascade_hqp.model.presets import PRESETS
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.proposals.settings import ProposalSettings, Scale

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "ffn_size": 16, "neck_size": 16, "decoder_layers": 2}
BASE = dict(PRESETS["base"].config) | SIZES
BASE |= {
    "region_channels": 4,
    "region_size": 3,
    "region_dropout": 0,
    "detail_channels": 2,
    "num_head_proposals": 8,
}
COLORS = {"red": (220, 30, 30), "blue": (30, 30, 220)}


def create_tiny_sam(image_size=64):
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "global_attn_indexes": [1]}
    vision |= {"output_channels": 32, "num_pos_feats": 16, "window_size": 3, "image_size": image_size}
    sam = SamModel(
        SamConfig(
            vision_config=vision,
            prompt_encoder_config={"hidden_size": 32, "image_size": image_size},
            mask_decoder_config={
                "hidden_size": 32,
                "mlp_dim": 32,
                "num_attention_heads": 2,
                "iou_head_hidden_dim": 8,
            },
        )
    )
    # SAM's own initialisation is nearly zero, which would hide most bugs.
    with torch.no_grad():
        for name, weight in sam.named_parameters():
            weight.normal_(float("norm" in name and name.endswith("weight")), 0.25)
        sam.mask_decoder.iou_prediction_head.proj_out.weight *= 0.2
        sam.mask_decoder.iou_prediction_head.proj_out.bias.fill_(0.7)
    return sam.eval()


def create_tiny_proposal_settings(directory, **changes):
    create_tiny_sam().save_pretrained(directory)
    return ProposalSettings(
        **{"model": str(directory), "scales": (Scale(64, 16),), "precision": "float32"} | changes
    )


def create_tiny_vit_config():
    return Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=8, image_size=64
    )


def create_tiny_resnet_config():
    return ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")


def create_tiny_model(names=("red", "blue"), *, backbone=None, trained=True, **settings):
    """With `trained`, the heads that start as constants are random too, so outputs depend on the image."""
    torch.manual_seed(0)
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
    settings = (
        SIZES | {"region_channels": 4, "region_size": 3, "num_queries": 6, "region_dropout": 0} | settings
    )
    model = CascadeHqpForObjectDetection(
        CascadeHqpConfig(backbone_config=backbone or create_tiny_vit_config(), **labels, **settings)
    )
    if trained:
        with torch.no_grad():
            for module in model.modules():
                if hasattr(module, "initial_value"):
                    module.weight.normal_(0, 0.05)
    return model.eval()


def save_tiny_checkpoint(directory, names=("red", "blue"), **settings):
    directory = Path(directory)
    sam = asdict(create_tiny_proposal_settings(directory.with_name(f"{directory.name}-sam")))
    create_tiny_model(names, **settings).save_pretrained(directory)
    CascadeHqpImageProcessor(size={"height": 64, "width": 64}, sam=sam).save_pretrained(directory)
    return directory


def create_noise_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def create_rectangle_dataset(box_counts, seed=0):
    """Return a dataset with these numbers of objects, and proposals near them and elsewhere."""
    from datasets import Dataset

    from cascade_hqp.data.schema import create_detection_features
    from cascade_hqp.proposals.column import PROPOSALS_FEATURE

    rng = np.random.default_rng(seed)
    rows = []
    for index, count in enumerate(box_counts):
        width, height = 80 + 4 * (index % 3), 64
        pixels = rng.integers(110, 140, (height, width, 3), dtype=np.uint8)
        corners = [(40 * (cell % 2), 32 * (cell // 2)) for cell in rng.permutation(4)]
        boxes = [[x + int(rng.integers(8)), y + int(rng.integers(6)), 28, 24] for x, y in corners]
        classes = rng.integers(2, size=count).tolist()
        for (x, y, w, h), label in zip(boxes, classes, strict=False):
            pixels[y : y + h, x : x + w] = list(COLORS.values())[label]
        flags = [False] * count
        objects = {"bbox": boxes[:count], "category": classes, "area": [672] * count}
        rows.append(
            {"image": Image.fromarray(pixels), "image_id": index, "file_name": f"{index}.png"}
            | {"width": width, "height": height, "objects": objects | {"iscrowd": flags, "difficult": flags}}
            | {
                "proposals": {
                    "bbox": [[x + 1, y, w, h] for x, y, w, h in boxes],
                    "score": [1.0] * 4,
                    "made_by": "custom",
                }
            }
        )
    features = create_detection_features(list(COLORS))
    features["proposals"] = PROPOSALS_FEATURE
    return Dataset.from_list(rows, features=features)
