"""Backbone features of a padded batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AutoBackbone, AutoConfig, AutoModel

from cascade_hqp.core.attention import compute_attention, disable_cudnn_attention
from cascade_hqp.core.batching import group_indices
from cascade_hqp.core.devices import upload_tensor
from cascade_hqp.core.errors import InputError, translate_model_errors
from cascade_hqp.core.linear import convert_linear_layers
from cascade_hqp.processing.padding import stack_padded

ATTENTION_NAME = "cascade_hqp"


@dataclass(frozen=True)
class FeatureMap:
    """A padded batch of maps.

    Attributes:
        values: `(batch, channels, rows, columns)`.
        valid_size: `(batch, 2)` float32, the columns and rows that each image fills from the top left.
        detail: A finer map of the same images, if the model has a detail branch.
        pixels: The images themselves.
    """

    values: Tensor
    valid_size: Tensor
    detail: "FeatureMap | None" = None
    pixels: "FeatureMap | None" = None

    @classmethod
    def from_unpadded(cls, values: Tensor) -> Self:
        valid_size = upload_tensor(torch.tensor([values.shape[3], values.shape[2]]).float(), values.device)
        return cls(values, valid_size.expand(values.shape[0], 2))

    @classmethod
    def from_maps(cls, maps: Sequence[Tensor]) -> Self:
        """Pad `(channels, rows, columns)` maps into a batch."""
        valid_size = torch.tensor([[values.shape[2], values.shape[1]] for values in maps])
        return cls(stack_padded(maps), upload_tensor(valid_size.float(), maps[0].device))

    def compute_cell_centers(self) -> Tensor:
        """Return `(batch, cells, 2)` x and y as fractions of each image. Padding lies beyond 1."""
        rows, columns = (torch.arange(size, device=self.values.device) for size in self.values.shape[2:])
        centers = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1).flatten(0, 1) + 0.5
        return centers / self.valid_size[:, None]


def is_inside_image(centers: Tensor) -> Tensor:
    """Return which of the cell `centers` are not padding, `(batch, cells)`."""
    return (centers < 1).all(-1)


def build_backbone(config: Any) -> Any:
    """Return an untrained backbone, whose attention and linear layers select the faster kernel for their input."""
    backbone = AutoBackbone.from_config(config)
    if backbone._supports_attention_backend and backbone.config._attn_implementation == "sdpa":
        backbone.set_attn_implementation(ATTENTION_NAME)
    convert_linear_layers(backbone)
    return backbone


def compute_backbone_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    is_inference = attention_mask is None and not options.get("dropout") and not query.requires_grad
    if not is_inference or query.dtype != torch.bfloat16:
        with disable_cudnn_attention(query):
            return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or key.shape[-1] ** -0.5
    return compute_attention(query, key, value, scale).transpose(1, 2), None


def load_backbone(name: str, out_indices: list[int] | None = None) -> nn.Module:
    """Return a pretrained backbone that outputs the given stages, by default the last."""
    with translate_model_errors(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not hasattr(config, "out_indices"):
            raise InputError(f"'{name}' ({config.model_type}) is not a backbone that AutoBackbone knows.")
        config.out_indices = out_indices or [len(config.stage_names) - 1]
        # `AutoBackbone.from_pretrained` needs the Hub even for a local directory.
        backbone = AutoBackbone.from_config(config, dtype=torch.float32)
        loaded = backbone.load_state_dict(
            AutoModel.from_pretrained(name, trust_remote_code=False).state_dict(), strict=False
        )
    # Backbone classes may add their own output norms; anything else would stay random.
    missing = [key for key in loaded.missing_keys if "norm" not in key]
    if missing:
        raise InputError(f"'{name}' has no weights for {missing[0]} of its backbone class.")
    return backbone


def is_padded(pixel_mask: Tensor | None) -> TypeGuard[Tensor]:
    return pixel_mask is not None and not pixel_mask.all()


def create_pixel_map(pixel_values: Tensor, pixel_mask: Tensor | None) -> FeatureMap:
    if pixel_mask is None:
        return FeatureMap.from_unpadded(pixel_values)
    sizes = torch.stack([pixel_mask[:, 0].sum(1), pixel_mask[:, :, 0].sum(1)], dim=1)
    return FeatureMap(pixel_values, sizes.float())


def apply_unpadded(function: Callable[..., Tensor], *maps: FeatureMap) -> list[Tensor]:
    """Return each image's row of `function(*values)`, for the `maps` without padding. Equal sizes share a call."""
    sizes_by_image = torch.stack([feature_map.valid_size for feature_map in maps], dim=1).long().tolist()
    rows_by_index: dict[int, Tensor] = {}
    for indices in group_indices(tuple(map(tuple, sizes)) for sizes in sizes_by_image):
        arguments = [
            torch.stack([feature_map.values[index, :, :rows, :columns] for index in indices])
            for feature_map, (columns, rows) in zip(maps, sizes_by_image[indices[0]], strict=True)
        ]
        rows_by_index.update(zip(indices, function(*arguments), strict=True))
    return [rows_by_index[index] for index in range(len(sizes_by_image))]


def extract_features(backbone: Any, pixel_values: Tensor, pixel_mask: Tensor | None) -> FeatureMap:
    """Run `backbone` on each image without its padding, so that no image depends on its batch."""
    if not is_padded(pixel_mask):
        return FeatureMap.from_unpadded(_concatenate_stages(backbone, pixel_values))
    pixels = create_pixel_map(pixel_values, pixel_mask)
    return FeatureMap.from_maps(apply_unpadded(partial(_concatenate_stages, backbone), pixels))


def _concatenate_stages(backbone: Any, pixel_values: Tensor) -> Tensor:
    patch_size = getattr(backbone.config, "patch_size", 1)
    if any(length % patch_size for length in pixel_values.shape[2:]):
        # The backbone would drop the last pixels, and its map would no longer span the image.
        rounded_size = [max(round(length / patch_size), 1) * patch_size for length in pixel_values.shape[2:]]
        pixel_values = F.interpolate(pixel_values, rounded_size, mode="bilinear")
    first, *others = backbone(pixel_values.to(backbone.dtype)).feature_maps
    size = first.shape[2:]
    others = [
        stage if stage.shape[2:] == size else F.interpolate(stage, size, mode="bilinear") for stage in others
    ]
    return torch.cat([first, *others], dim=1)
