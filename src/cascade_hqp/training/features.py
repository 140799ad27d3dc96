"""A disk cache of a frozen backbone's features, keyed by the input pixels."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from cascade_hqp.core.devices import autocast, get_fastest_dtype
from cascade_hqp.core.digests import compute_weights_digest
from cascade_hqp.io.tensor_cache import TensorCache
from cascade_hqp.model.network.backbone import extract_features
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.processing.inputs import ImageSample

Example = dict[str, Any]

_RESERVED_DISK_BYTES = 4 * 10**9


class FeatureCache:
    """Computes a view's features once for all runs, while that leaves 4 GB of the disk free.

    Args:
        root: The cache directory. None selects the package's cache.
    """

    def __init__(self, backbone: Any, root: Path | None = None) -> None:
        self.backbone = backbone
        self._cache = TensorCache("features", root, reserved_disk_bytes=_RESERVED_DISK_BYTES)
        dtype = get_fastest_dtype(backbone.device)
        self._backbone_key = f"{compute_weights_digest(backbone)} {backbone.config.out_indices} {dtype}"

    def encode_sample(self, sample: ImageSample, image_processor: CascadeHqpImageProcessor) -> Example:
        """Return the model's inputs for an already resized view, including `backbone_features`."""
        example = image_processor.encode_sample(sample)
        image = sample.loaded_image.image
        key_fields = self._backbone_key, image_processor.image_mean, image_processor.image_std, image.size
        key = hashlib.sha256(repr(key_fields).encode() + image.tobytes()).hexdigest()
        tensors = self._cache.read_tensors(key)
        if tensors is None:
            tensors = {"features": self._compute_features(example["pixel_values"])}
            self._cache.write_tensors(key, tensors)
        features = tensors["features"]
        valid_size = torch.tensor([features.shape[2], features.shape[1]]).float()
        return example | {"backbone_features": features, "backbone_extent": valid_size}

    @torch.no_grad()
    def _compute_features(self, pixel_values: torch.Tensor) -> torch.Tensor:
        device = self.backbone.device
        with autocast(device, get_fastest_dtype(device)):
            features = extract_features(self.backbone, pixel_values[None].to(device), None).values[0]
        return features.to("cpu", torch.bfloat16).contiguous()
