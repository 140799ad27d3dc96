"""Class-agnostic proposals from SAM, with a cache on disk."""

import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor
from torchvision import ops

from cascade_hqp.core.batching import map_in_threads
from cascade_hqp.core.defaults import DEFAULT_BATCH_SIZE
from cascade_hqp.core.devices import Device, get_fastest_dtype, resolve_device
from cascade_hqp.io.images import ImageSource, load_reduced_image, load_reduced_images
from cascade_hqp.proposals.cache import compute_cache_key, read_entry, write_entry
from cascade_hqp.proposals.candidates import (
    deduplicate_proposals,
    generate_ranked_candidates,
    generate_reference_candidates,
)
from cascade_hqp.proposals.prompting import EmbeddedWindow
from cascade_hqp.proposals.sam.identity import find_weights
from cascade_hqp.proposals.sam.model import (
    GPU_BATCH_SIZE,
    SamRunner,
    get_shared_sam,
    scale_to_longest_edge,
    use_inference_mode,
)
from cascade_hqp.proposals.settings import ALGORITHM_VERSION, ProposalSettings, Scale, get_preset_settings
from cascade_hqp.structures.boxes import compute_box_iou, scale_boxes, to_box_tensor
from cascade_hqp.structures.detections import Proposals
from cascade_hqp.structures.tiling import TILE_OVERLAP, Tile, compute_grid_windows
from cascade_hqp.structures.views import Size, View, Window

_PROMPTING_SIZE = 512
_MIN_BOX_SIZE = 1e-3
_REFINEMENT_MIN_IOU = 0.8


class SamProposer:
    """Class-agnostic boxes from SAM, without ever building a mask at image size.

    Args:
        settings: The model, prompts and filters.
        device: Where SAM runs. By default, this process's GPU if it has one.
        cache: Whether to use the shared cache on disk.
    """

    def __init__(
        self, settings: ProposalSettings, *, device: Device | None = None, cache: bool = True
    ) -> None:
        self.settings = settings
        self.device = resolve_device(device)
        self.cache = cache
        self._durations: deque[float] = deque(maxlen=1000)

    @classmethod
    def from_preset(
        cls,
        name: str = "fast",
        *,
        model: str | None = None,
        device: Device | None = None,
        cache: bool = True,
        **changes: Any,
    ) -> Self:
        """Start from `fast`, `thorough` or `paper`. `changes` are fields of `ProposalSettings`."""
        return cls(get_preset_settings(name, model, **changes), device=device, cache=cache)

    @property
    def sam(self) -> SamRunner:
        return get_shared_sam(find_weights(self.settings.model), self.device, self._dtype)

    @property
    def default_batch_size(self) -> int:
        return DEFAULT_BATCH_SIZE if self.device.type == "cpu" else GPU_BATCH_SIZE

    @property
    def seconds_per_image(self) -> float | None:
        """The median time that SAM has taken for an image, not counting loading. None if it has not run."""
        return statistics.median(self._durations) if self._durations else None

    def __call__(self, images: ImageSource | Sequence[ImageSource]) -> list[Proposals]:
        """Return each image's proposals in its own pixels, best first."""
        loaded_images = load_reduced_images(images)
        if not loaded_images:
            return []
        generate = self._read_or_generate if self.cache else self._generate_proposals
        results = []
        for loaded, proposals in zip(
            loaded_images, generate([loaded.image for loaded in loaded_images]), strict=True
        ):
            x_scale = loaded.width / loaded.image.width
            y_scale = loaded.height / loaded.image.height
            results.append(proposals.with_boxes(scale_boxes(proposals.boxes_xyxy, x_scale, y_scale)))
        return results

    def embed(self, image: ImageSource, window: Window | None = None) -> EmbeddedWindow:
        """Prepare an image for clicks and boxes, or only its pixel `xyxy` `window`, at a higher resolution."""
        sam = self.sam
        return EmbeddedWindow(sam, load_reduced_image(image), window, min(_PROMPTING_SIZE, sam.max_size))

    def refine_boxes(self, image: ImageSource, boxes_xyxy: Tensor) -> Tensor:
        """Snap boxes to the masks that they prompt (section 3.6.2), where mask and box nearly agree."""
        if not len(boxes_xyxy):
            return boxes_xyxy
        # These are the settings of the first scale, so that its cached embedding is reused.
        side = self.settings.scales[0].side
        pad_to_canvas = self.settings.method == "reference"
        embedded = EmbeddedWindow(
            self.sam, load_reduced_image(image), None, side, pad_to_canvas=pad_to_canvas
        )
        snapped = embedded.masks_to_boxes(embedded.predict_mask_logits(boxes_xyxy)).to(boxes_xyxy)
        is_consistent = compute_box_iou(snapped, boxes_xyxy) >= _REFINEMENT_MIN_IOU
        return torch.where(is_consistent[:, None], snapped, boxes_xyxy)

    def segment_box(self, image: ImageSource, box_xyxy: Tensor | Sequence[float]) -> Tensor:
        """Return the `(height, width)` boolean mask of the object in a box."""
        embedded = self.embed(image)
        (logits,) = embedded.predict_mask_logits(to_box_tensor(box_xyxy))
        return torch.from_numpy(embedded.crop_mask(logits, embedded.window))

    @property
    def _dtype(self) -> torch.dtype:
        return get_fastest_dtype(self.device) if self.settings.precision == "fast" else torch.float32

    def _read_or_generate(self, images: list[Image.Image]) -> list[Proposals]:
        key_fields = asdict(self.settings) | {"model": find_weights(self.settings.model).identity}
        method = f"{ALGORITHM_VERSION} {self._dtype} {key_fields}"
        keys = map_in_threads(partial(compute_cache_key, method), images)
        entries = {key: read_entry(key) for key in keys}
        results = {key: proposals for key, proposals in entries.items() if proposals is not None}
        missing = {key: image for key, image in zip(keys, images, strict=True) if key not in results}
        if missing:
            for key, proposals in zip(missing, self._generate_proposals(list(missing.values())), strict=True):
                write_entry(key, proposals)
                results[key] = proposals
        return [results[key] for key in keys]

    def _generate_proposals(self, images: list[Image.Image]) -> list[Proposals]:
        candidates_by_image: list[list[Proposals]] = [[] for _ in images]
        sam = self.sam
        start = time.perf_counter()
        with use_inference_mode(self.device):
            for scale in self.settings.scales:
                for index, candidates in self._generate_candidates(sam, images, scale):
                    candidates_by_image[index].append(candidates)
        results = map_in_threads(self._select_proposals, candidates_by_image)
        self._durations.extend([(time.perf_counter() - start) / len(images)] * len(images))
        return results

    def _generate_candidates(
        self, sam: SamRunner, images: list[Image.Image], scale: Scale
    ) -> Iterator[tuple[int, Proposals]]:
        """Yield an image's index with boxes in its pixels, except those that a tile truncates."""
        is_reference = self.settings.method == "reference"
        views = [
            (index, view)
            for index, image in enumerate(images)
            for view in _create_tile_views(image.size, scale)
        ]
        crops = [view.crop_image(images[index]) for index, view in views]
        embeddings = sam.embed_images(
            crops, scale.side, pad_to_canvas=is_reference, use_cache=scale.tiles == 1
        )
        if is_reference:
            # The copy is temporary, and so is the memory of its decoder.
            candidates_by_view = [
                generate_reference_candidates(
                    replace(embedded), scale.points, self.settings, view.window_size
                )
                for (_, view), embedded in zip(views, embeddings, strict=True)
            ]
        else:
            candidates_by_view = generate_ranked_candidates(embeddings, scale.points, self.settings)
        for (index, view), candidates in zip(views, candidates_by_view, strict=True):
            boxes = view.denormalize_boxes(candidates.boxes_xyxy)
            is_truncated = Tile(view.window, images[index].size).truncates_boxes(boxes)
            yield index, candidates.with_boxes(boxes)[~is_truncated]

    def _select_proposals(self, parts: Sequence[Proposals]) -> Proposals:
        candidates = Proposals.concatenate(parts)
        candidates = candidates[ops.remove_small_boxes(candidates.boxes_xyxy, _MIN_BOX_SIZE)]
        return deduplicate_proposals(candidates, self.settings)[: self.settings.max_proposals]


def _create_tile_views(size: Size, scale: Scale) -> list[View]:
    """Return the overlapping tiles of a `scale`, which have the image's shape."""
    width, height = (
        max(round(length / (scale.tiles - (scale.tiles - 1) * TILE_OVERLAP)), 1) for length in size
    )
    windows = compute_grid_windows(size, (width, height), (scale.tiles, scale.tiles))
    return [View(window, scale_to_longest_edge((width, height), scale.side)) for window in windows]
