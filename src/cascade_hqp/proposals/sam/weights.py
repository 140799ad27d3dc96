"""SAM's weights: from the Hub, a Transformers directory, or one of Meta's `.pth` files."""

import pickle
import re
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, SamConfig, SamModel

from cascade_hqp.core.errors import InputError, translate_model_errors
from cascade_hqp.proposals.sam.identity import is_original_format

# Applied in order, from Meta's parameter names to those of Transformers.
_RENAMES = {
    r"^image_encoder": "vision_encoder",
    r"\.blocks\.": ".layers.",
    r"patch_embed\.proj": "patch_embed.projection",
    r"neck\.0": "neck.conv1",
    r"neck\.1": "neck.norm1",
    r"neck\.2": "neck.conv2",
    r"neck\.3": "neck.norm2",
    r"mask_downscaling\.0": "mask_embed.conv1",
    r"mask_downscaling\.1": "mask_embed.norm1",
    r"mask_downscaling\.3": "mask_embed.conv2",
    r"mask_downscaling\.4": "mask_embed.norm2",
    r"mask_downscaling\.6": "mask_embed.conv3",
    r"point_embeddings": "point_embed",
    r"output_upscaling\.0": "upscale_conv1",
    r"output_upscaling\.1": "upscale_layer_norm",
    r"output_upscaling\.3": "upscale_conv2",
    r"(mlps\.\d+|head)\.layers\.0": r"\1.proj_in",
    r"(mlps\.\d+|head)\.layers\.1": r"\1.layers.0",
    r"(mlps\.\d+|head)\.layers\.2": r"\1.proj_out",
    r"\.norm": ".layer_norm",
    r"pe_layer\.positional_encoding_gaussian_matrix": "shared_embedding.positional_embedding",
}


def load_sam(name: str, revision: str | None = None) -> SamModel:
    """Return the float32 model that `name` refers to."""
    with translate_model_errors(name):
        if is_original_format(name):
            return _load_original(Path(name))
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        if config.model_type != "sam":
            raise InputError(
                f"'{name}' is a {config.model_type} model. Name a SAM, such as facebook/sam-vit-base."
            )
        return SamModel.from_pretrained(name, revision=revision, config=config, dtype=torch.float32)


def _load_original(path: Path) -> SamModel:
    try:
        original = torch.load(path, map_location="cpu", weights_only=True)
        state = {to_transformers_key(key): tensor for key, tensor in original.items()}
        shared_key = "prompt_encoder.shared_embedding.positional_embedding"
        state["shared_image_embedding.positional_embedding"] = state[shared_key]
        with torch.device("meta"):
            sam = SamModel(_infer_config(state))
        sam.load_state_dict(state, assign=True)
    except (pickle.UnpicklingError, AttributeError, EOFError, LookupError, RuntimeError, TypeError) as error:
        raise InputError(
            f"{path} does not hold the plain weights of a SAM ViT-B, L or H. Download it again."
        ) from error
    return sam.float().eval()


def to_transformers_key(key: str) -> str:
    """Return what Transformers calls one of Meta's parameters."""
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def _infer_config(state: dict[str, Tensor]) -> SamConfig:
    """Read the encoder's size from its weights; the three SAMs share everything else."""
    _, grid, _, width = state["vision_encoder.pos_embed"].shape
    depth = sum(key.endswith("rel_pos_h") for key in state)
    tables = [state[f"vision_encoder.layers.{index}.attn.rel_pos_h"] for index in range(depth)]
    vision = {
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": width // tables[0].shape[1],
        "global_attn_indexes": [index for index, table in enumerate(tables) if len(table) == 2 * grid - 1],
    }
    return SamConfig(vision_config=vision)
