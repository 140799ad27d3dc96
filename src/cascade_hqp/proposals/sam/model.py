"""A loaded SAM, which embeds images for its mask decoder."""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from typing import Self

import numpy as np
import torch
from cachetools import LRUCache
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from transformers import SamModel
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from cascade_hqp.core.batching import group_indices, map_in_threads
from cascade_hqp.core.devices import autocast, upload_tensor
from cascade_hqp.core.errors import InputError
from cascade_hqp.core.linear import convert_linear_layers
from cascade_hqp.proposals.sam.decoder import MaskDecoder
from cascade_hqp.proposals.sam.encoder import encode_pixels
from cascade_hqp.proposals.sam.identity import SamWeights
from cascade_hqp.proposals.sam.weights import load_sam
from cascade_hqp.structures.boxes import scale_boxes

_EMBEDDING_CACHE_SIZE = 64
GPU_BATCH_SIZE = 16
_load_lock = threading.Lock()

_CacheKey = tuple[int, tuple[int, int], bool]


@dataclass(frozen=True)
class ImageEmbedding:
    """The `(images, channels, rows, columns)` `values` of images with one input `width` and `height`."""

    sam: SamModel
    values: Tensor
    width: int
    height: int

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return replace(parts[0], values=torch.cat([part.values for part in parts]))

    @functools.cached_property
    def decoder(self) -> MaskDecoder:
        return MaskDecoder(self.sam, self.values)

    @property
    def stride(self) -> int:
        """The size of a cell of the mask logits, in input pixels."""
        return self.sam.config.vision_config.patch_size // 4

    @property
    def token_count(self) -> int:
        """The number of tokens of one image."""
        return self.values.shape[2] * self.values.shape[3]

    def remove_padding(self, logits: Tensor) -> Tensor:
        return logits[..., : -(-self.height // self.stride), : -(-self.width // self.stride)]

    def normalize_boxes(self, cells_xyxy: Tensor) -> Tensor:
        return scale_boxes(cells_xyxy, self.stride / self.width, self.stride / self.height).clamp(0, 1)

    def upsample_logits(self, logits: Tensor, width: int, height: int) -> Tensor:
        """Resize `(masks, rows, columns)` logits in SAM's own two steps."""
        logits = logits[:, None, : self.height // self.stride + 2, : self.width // self.stride + 2].float()
        upsampled = F.interpolate(logits, scale_factor=self.stride, mode="bilinear")
        return F.interpolate(upsampled[..., : self.height, : self.width], (height, width), mode="bilinear")[
            :, 0
        ]


class SamRunner:
    """SAM on a device. The prompt encoder and the IoU head, which are tiny and sensitive, stay in float32."""

    def __init__(self, weights: SamWeights, device: torch.device, dtype: torch.dtype) -> None:
        self.model = load_sam(weights.name, weights.commit).requires_grad_(False)
        self.max_size: int = self.model.config.vision_config.image_size
        self.device = device
        decoder = self.model.mask_decoder
        float32_modules = decoder.iou_prediction_head, decoder.iou_token, decoder.mask_tokens
        for module in (
            self.model.vision_encoder,
            *(module for module in decoder.children() if module not in float32_modules),
        ):
            module.to(dtype)
        # Any weight left in the mapped file would keep all of it in memory.
        for weight in self.model.parameters():
            weight.data = weight.data.to(device, copy=True)
        convert_linear_layers(self.model)
        self._pixel_mean = torch.tensor(IMAGENET_DEFAULT_MEAN, device=device)[:, None, None]
        self._pixel_std = torch.tensor(IMAGENET_DEFAULT_STD, device=device)[:, None, None]
        self._embedding_cache: LRUCache[_CacheKey, Tensor] = LRUCache(_EMBEDDING_CACHE_SIZE)
        self._embedding_cache_lock = threading.Lock()

    def embed_images(
        self, images: Sequence[Image.Image], longest_edge: int, *, pad_to_canvas: bool, use_cache: bool = True
    ) -> list[ImageEmbedding]:
        """Embed images resized to `longest_edge`. Recent embeddings are reused, which makes refinement cheap."""
        vision = self.model.config.vision_config
        if longest_edge > self.max_size:
            raise InputError(
                f"This SAM takes at most {self.max_size} pixels a side, not {longest_edge}. Use tiles."
            )

        def resize_image(image: Image.Image) -> tuple[_CacheKey, Tensor]:
            size = scale_to_longest_edge(image.size, longest_edge)
            pixels = np.array(image.resize(size, Image.Resampling.BILINEAR))
            return (hash(pixels.tobytes()), size, pad_to_canvas), torch.from_numpy(pixels)

        resized = map_in_threads(resize_image, images)
        with self._embedding_cache_lock:
            cache = self._embedding_cache
            embeddings = {key: cache[key] for key, _ in resized if key in cache}
        missing = {key: pixels for key, pixels in resized if key not in embeddings}
        multiple = vision.image_size if pad_to_canvas else vision.patch_size
        # Batching is no faster on a CPU, and one full canvas saturates a GPU.
        batch_size = 1 if self.device.type == "cpu" or pad_to_canvas else GPU_BATCH_SIZE
        embeddings.update(
            zip(missing, self._encode(list(missing.values()), multiple, batch_size), strict=True)
        )
        if use_cache:
            with self._embedding_cache_lock:
                self._embedding_cache.update(embeddings)
        return [ImageEmbedding(self.model, embeddings[key], *key[1]) for key, _ in resized]

    def clear_embedding_cache(self) -> None:
        self._embedding_cache.clear()

    def _encode(self, images: Sequence[Tensor], multiple: int, batch_size: int) -> list[Tensor]:
        """Embed uint8 `(height, width, 3)` `images`, in batches of those whose padded shapes are equal."""
        padded_shapes = [tuple(length + -length % multiple for length in image.shape[:2]) for image in images]
        embeddings: dict[int, Tensor] = {}
        for group in group_indices(padded_shapes):
            for indices in batched(group, batch_size):
                pixels = [self._normalize_and_pad(images[index], multiple) for index in indices]
                batch_embeddings = encode_pixels(self.model.vision_encoder, torch.stack(pixels))
                embeddings.update(zip(indices, batch_embeddings.split(1), strict=True))
        return [embeddings[index] for index in range(len(images))]

    def _normalize_and_pad(self, image: Tensor, multiple: int) -> Tensor:
        values = upload_tensor(image, self.device).permute(2, 0, 1) / 255
        values = (values - self._pixel_mean) / self._pixel_std
        return F.pad(values, (0, -image.shape[1] % multiple, 0, -image.shape[0] % multiple))


def get_shared_sam(weights: SamWeights, device: torch.device, dtype: torch.dtype) -> SamRunner:
    """Load SAM once for all the processors, proposers and threads of a process, which then hold no weights."""
    if device.type == "cuda" and torch.utils.data.get_worker_info() is not None:
        raise InputError(
            "SAM can't use the GPU in a data loader's worker. "
            "Call `add_proposals` on the dataset first, or set `dataloader_num_workers=0`."
        )
    with _load_lock, torch.inference_mode(False):
        return _load_cached_sam(weights, device, dtype)


_load_cached_sam = functools.lru_cache(maxsize=2)(SamRunner)


@contextmanager
def use_inference_mode(device: torch.device) -> Iterator[None]:
    """Run SAM without gradients, and without a caller's autocast, which would change the cached boxes."""
    with torch.no_grad(), autocast(device, torch.float32):
        yield


def scale_to_longest_edge(size: tuple[float, float], longest_edge: int) -> tuple[int, int]:
    """Return the size of the same shape whose longer edge is `longest_edge`, rounded as SAM rounds it."""
    width, height = (max(int(length * longest_edge / max(size) + 0.5), 1) for length in size)
    return width, height
