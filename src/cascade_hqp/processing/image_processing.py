"""The Transformers image processor. It holds the settings, and delegates each job to a module of this package."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from transformers import BatchFeature
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, PILImageResampling
from transformers.processing_utils import ImagesKwargs

from cascade_hqp.core.devices import Device
from cascade_hqp.core.errors import InputError
from cascade_hqp.io.images import ImageSource, LoadedImage, to_image_list
from cascade_hqp.io.remote_code import InstalledCodeMixin, build_auto_map, write_import_module
from cascade_hqp.processing.detr_format import is_coco_annotation, to_detr_labels
from cascade_hqp.processing.inputs import ImageSample
from cascade_hqp.processing.padding import pad_examples, pad_to_size
from cascade_hqp.processing.postprocessing import (
    CANDIDATES_PER_RESULT,
    TOP_K,
    filter_by_score,
    get_score_threshold,
    select_top_candidates,
)
from cascade_hqp.processing.resizing import compute_resized_shape, load_for_input_size
from cascade_hqp.processing.tiling import (
    merge_candidates,
    split_into_tiles,
)
from cascade_hqp.proposals.proposer import SamProposer
from cascade_hqp.proposals.settings import ProposalSettings, get_preset_settings
from cascade_hqp.structures.boxes import scale_boxes
from cascade_hqp.structures.detections import Detections, Proposals
from cascade_hqp.structures.tiling import Tile
from cascade_hqp.structures.views import Size, View, Window

ImageBatch = ImageSource | Sequence[ImageSource]

# Lower scores matter little to AP, and each box costs a pass through SAM's decoder.
_REFINEMENT_MIN_SCORE = 0.05


class CascadeHqpImageProcessorKwargs(ImagesKwargs, total=False):  # type: ignore[call-arg]
    keep_aspect_ratio: bool
    size_divisor: int
    zoom: float | int
    sam: str | dict[str, Any]
    use_sam: bool
    use_sam_for_coco_annotations: bool
    sam_refinement: bool
    nms_threshold: float
    nesting_penalty: float
    overlapping_classes: list[list[int]] | None


class DetectionBatch(BatchFeature):
    """A `BatchFeature` whose `to` casts only pixels: bfloat16 would move boxes by several pixels."""

    data: dict[str, Any]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        pixels = self["pixel_values"].to(*args, **kwargs)
        self.data = _move_to_device(self.data, pixels.device) | {"pixel_values": pixels}
        return self


class CascadeHqpImageProcessor(InstalledCodeMixin, TorchvisionBackend):
    """Prepares images for Cascade HQP-DETR and reads its outputs.

    Args:
        size: `height` and `width` to stretch to, or, to keep the aspect ratio, `shortest_edge` and
            `longest_edge`, or `max_height` and `max_width`.
        pad_size: The `height` and `width` to pad a batch to, unless `do_pad` is false. By default its largest.
        keep_aspect_ratio: Take `height` and `width` as an area, which each image fills at its own aspect ratio.
        size_divisor: Round the height and the width to a multiple of this, the backbone's patch size.
        zoom: Above 1, also show each image this many times as large, in tiles that have `size` each.
        sam: A proposal preset's name, or the fields of `ProposalSettings`. The fields are what is saved.
        use_sam: Whether to attach SAM's proposals. Turn it off for learned anchors or a proposal head.
        use_sam_for_coco_annotations: Whether SAM also runs on images with COCO annotations. Transformers' recipes
            augment before they call the processor, so no cache applies. Turn it off for a proposal head.
        sam_refinement: Whether `refine` snaps final boxes to SAM's masks.
        nms_threshold: The IoU above which the weaker of two boxes of a class is dropped. 1 keeps both.
        nesting_penalty: The fraction of its score that a box loses inside, or around, a better one of its class.
        overlapping_classes: The pairs of labels that may share an object, which otherwise gets one class.
            None lets all classes share objects.
    """

    valid_kwargs = CascadeHqpImageProcessorKwargs
    model_input_names: ClassVar[list[str]] = ["pixel_values", "pixel_mask", "proposal_boxes", "proposal_mask"]

    size: Any = {"height": 392, "width": 392}  # noqa: RUF012
    resample = PILImageResampling.BILINEAR
    image_mean = IMAGENET_DEFAULT_MEAN
    image_std = IMAGENET_DEFAULT_STD
    do_pad: bool | None = None
    pad_size: Any = None
    keep_aspect_ratio = False
    size_divisor = 1
    zoom = 1.0
    sam: Any = "fast"
    use_sam = True
    use_sam_for_coco_annotations = True
    sam_refinement = False
    nms_threshold = 0.5
    nesting_penalty = 0.4
    overlapping_classes: list[list[int]] | None = None

    _sam_device: Device | None = None

    def to(self, device: Device | None) -> Self:
        """Run SAM on `device`. By default it runs on this process's GPU if there is one."""
        self._sam_device = device
        return self

    def with_settings(self, **changes: Any) -> Self:
        """Return a copy in which the constructor arguments in `changes` are replaced. SAM's device is kept."""
        unknown = changes.keys() - self.valid_kwargs.__annotations__.keys()
        if unknown:
            raise InputError(f"CascadeHqpImageProcessor has no setting {', '.join(sorted(unknown))}.")
        processor = copy.copy(self)
        for name, value in changes.items():
            setattr(processor, name, value)
        return processor

    @property
    def proposal_settings(self) -> ProposalSettings:
        if isinstance(self.sam, str):
            return get_preset_settings(self.sam)
        return ProposalSettings.from_dict(self.sam)

    @property
    def proposer(self) -> SamProposer:
        return SamProposer(self.proposal_settings, device=self._sam_device)

    def load_input(self, source: ImageSource) -> LoadedImage:
        """Open an image, downscaled on loading unless the processor tiles it."""
        return load_for_input_size(source, None, self.zoom)

    def get_tiles(self, size: Size) -> list[Tile]:
        """Return the tiles of an image of `(width, height)`. The last one is the whole image."""
        return split_into_tiles(size, self.create_view((0, 0, *size)).size, self.zoom)

    def create_view(
        self, window: Window, *, horizontal_flip: bool = False, size: Mapping[str, int] | None = None
    ) -> View:
        """Return `window` with the model's input size for it."""
        left, top, right, bottom = window
        height, width = compute_resized_shape(
            right - left,
            bottom - top,
            dict(size or self.size),
            keep_aspect_ratio=self.keep_aspect_ratio,
            size_multiple=self.size_divisor,
        )
        return View(window, (width, height), horizontal_flip)

    def get_views(self, image: LoadedImage) -> list[View]:
        return [self.create_view(tile.window) for tile in self.get_tiles((image.width, image.height))]

    def generate_proposals(self, images: ImageBatch) -> list[Proposals]:
        """Return SAM's proposals under this checkpoint's settings."""
        return self.proposer(images)

    def preprocess(
        self,
        images: ImageBatch,
        annotations: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        proposals: Proposals | Sequence[Proposals | Tensor | None] | None = None,
        *,
        size: Mapping[str, int] | None = None,
        return_tensors: str | None = "pt",
    ) -> DetectionBatch:
        """Return a padded batch for the model, with a row for each image or, if `zoom` is above 1, for each tile.

        Args:
            images: Paths, PIL images, arrays or tensors, or one of them.
            annotations: For each image a dataset row's `objects`, or COCO annotations as DETR's processor takes.
                With the latter, images are not tiled and `labels` is DETR's list of dicts.
            proposals: For each image `Proposals` or pixel `xyxy` boxes, to use instead of running SAM.
            size: Another size for this call, which shows each image whole.
            return_tensors: Only `pt`.
        """
        if return_tensors not in ("pt", None):
            raise InputError(f"Only PyTorch tensors are supported, not return_tensors={return_tensors!r}.")
        sources = to_image_list(images)
        if not sources:
            raise InputError("Pass at least one image.")
        image_annotations = _to_per_image_list(annotations, len(sources), "annotations")
        is_detr_format = all(is_coco_annotation(annotation) for annotation in image_annotations)
        if is_detr_format and proposals is None and not self.use_sam_for_coco_annotations:
            proposals = [None] * len(sources)
        is_tiled = self.zoom > 1 and not size and not is_detr_format
        examples = []
        for sample in self.load_samples(sources, image_annotations, proposals):
            examples += self._encode_tiles(sample) if is_tiled else [self._encode_whole_image(sample, size)]
        batch = pad_examples(examples)
        if is_detr_format:
            batch["labels"] = [
                to_detr_labels(*pair) for pair in zip(examples, image_annotations, strict=True)
            ]
        if self.pad_size and self.do_pad is not False:
            for name in ("pixel_values", "pixel_mask"):
                batch[name] = pad_to_size(batch[name], self.pad_size["height"], self.pad_size["width"])
        return DetectionBatch(batch)

    def _encode_whole_image(self, sample: ImageSample, size: Mapping[str, int] | None) -> dict[str, Any]:
        return self.encode_sample(sample.crop_to_view(self.create_view((0, 0, *sample.size), size=size)))

    def _encode_tiles(self, sample: ImageSample) -> list[dict[str, Any]]:
        examples = []
        for tile_index, view in enumerate(self.get_views(sample.loaded_image)):
            example = self.encode_sample(sample.crop_to_view(view))
            # The model copies it to its output, for `post_process_object_detection`.
            example["tile_layout"] = torch.tensor([*sample.size, tile_index])
            examples.append(example)
        return examples

    def load_samples(
        self, images: ImageBatch, annotations: Any = None, proposals: Any = None
    ) -> list[ImageSample]:
        """Open the images, and give each its annotations and its proposals, by default SAM's."""
        loaded_images = [self.load_input(source) for source in to_image_list(images)]
        if proposals is None and self.use_sam:
            proposals = self.generate_proposals(loaded_images)
        annotations = _to_per_image_list(annotations, len(loaded_images), "annotations")
        proposals = _to_per_image_list(proposals, len(loaded_images), "proposals")
        return [
            ImageSample.from_annotations(*row)
            for row in zip(loaded_images, annotations, proposals, strict=True)
        ]

    def encode_sample(self, sample: ImageSample) -> dict[str, Any]:
        """Return the inputs, without a batch dimension, for a sample that was cropped to one of its views."""
        return sample.to_model_inputs(self.image_mean, self.image_std)

    def post_process_object_detection(
        self,
        outputs: Any,
        threshold: float | None = None,
        target_sizes: Tensor | Sequence[tuple[int, int]] | None = None,
        top_k: int = TOP_K,
    ) -> list[dict[str, Tensor]]:
        """Return each image's `scores`, `labels` and `xyxy` `boxes`, best first.

        Args:
            outputs: What the model returned, or any object with its `logits` and `pred_boxes`.
            threshold: The minimum score. By default the model's `config.score_threshold`, which `outputs` carry.
            target_sizes: Each image's `(height, width)`. Without it, boxes are fractions of the image.
            top_k: The most boxes for an image. A tiled one gets more.
        """
        if not isinstance(outputs, Mapping):
            outputs = vars(outputs)
        if threshold is None:
            threshold = get_score_threshold(outputs)
        tiles_by_image = self._get_tiles_by_image(outputs, target_sizes)
        all_tiles = list(chain.from_iterable(tiles_by_image))
        sizes = [(1, 1)] * len(tiles_by_image) if target_sizes is None else target_sizes
        row_count = len(outputs["logits"])
        if len(sizes) != len(tiles_by_image) or len(all_tiles) != row_count:
            raise InputError(
                f"Got {len(sizes)} target sizes for {row_count} rows. Pass each image's own size."
            )
        candidates = iter(self.select_candidates(outputs, all_tiles, top_k))
        results = []
        for tiles, (target_height, target_width) in zip(tiles_by_image, sizes, strict=True):
            merged = self.merge_candidates([next(candidates) for _ in tiles], top_k, threshold)
            width, height = tiles[0].image_size
            boxes = scale_boxes(merged.boxes_xyxy, int(target_width) / width, int(target_height) / height)
            results.append({"scores": merged.scores, "labels": merged.labels, "boxes": boxes})
        return results

    def _get_tiles_by_image(
        self, outputs: Mapping[str, Tensor], target_sizes: Tensor | Sequence[tuple[int, int]] | None
    ) -> list[list[Tile]]:
        """Return the tiles that the rows of `outputs` show, grouped by image."""
        layout = outputs.get("tile_layout")
        if layout is not None:
            return [self.get_tiles((width, height)) for width, height, index in layout.tolist() if index == 0]
        row_count = len(outputs["logits"])
        heights_and_widths = [(1, 1)] * row_count if target_sizes is None else target_sizes
        sizes = [(int(width), int(height)) for height, width in heights_and_widths]
        if len(sizes) == row_count:  # Each row is a whole image.
            return [[Tile((0, 0, *size), size)] for size in sizes]
        return [self.get_tiles(size) for size in sizes]

    def select_candidates(
        self, outputs: Mapping[str, Tensor], tiles: Sequence[Tile], top_k: int = TOP_K
    ) -> list[Detections]:
        """Return the best pairs of query and class in each row of `outputs`, in the pixels of its image."""
        logits, boxes = outputs["logits"], outputs["pred_boxes"]
        valid = outputs.get("query_mask", torch.ones_like(logits[..., 0])) == 1
        return [
            select_top_candidates(
                logits[row, valid[row]], boxes[row, valid[row]], tile, CANDIDATES_PER_RESULT * top_k
            )
            for row, tile in enumerate(tiles)
        ]

    def merge_candidates(
        self, candidates: Sequence[Detections], top_k: int = TOP_K, threshold: float = 0.0
    ) -> Detections:
        """Return an image's detections, best first, from the `candidates` of all its tiles."""
        return merge_candidates(
            candidates,
            top_k,
            threshold,
            nms_threshold=self.nms_threshold,
            nesting_penalty=self.nesting_penalty,
            overlapping_classes=self.overlapping_classes,
        )

    def filter_by_score(self, detections: Detections, threshold: float) -> Detections:
        """Return the detections that reach `threshold`. Unless that is 0, each object keeps only its best class."""
        return filter_by_score(detections, threshold, self.overlapping_classes)

    def refine(self, images: ImageBatch, results: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
        """Return pixel `results` with their boxes snapped to SAM's masks, if `sam_refinement` is on."""
        refined_results = []
        for image, result in zip(to_image_list(images), results, strict=True):
            detections = Detections(result["boxes"], result["scores"], result["labels"])
            refined_results.append(result | {"boxes": self.refine_detections(image, detections).boxes_xyxy})
        return refined_results

    def refine_detections(self, image: ImageSource, detections: Detections) -> Detections:
        """`refine` one image's detections."""
        if not self.sam_refinement:
            return detections
        boxes = detections.boxes_xyxy.clone()
        is_confident = detections.scores >= _REFINEMENT_MIN_SCORE
        boxes[is_confident] = self.proposer.refine_boxes(image, boxes[is_confident])
        return detections.with_boxes(boxes)

    def to_dict(self) -> dict[str, Any]:
        settings = super().to_dict()
        settings.pop("_sam_device", None)
        # Saving the fields keeps a checkpoint's proposals the same when a preset is retuned.
        settings["sam"] = asdict(self.proposal_settings)
        # Without the second entry, `pipeline` looks for a video processor and asks to run custom code.
        return settings | {
            "auto_map": build_auto_map(AutoImageProcessor="CascadeHqpImageProcessor"),
            "video_processor_type": "none",
        }

    def to_json_file(self, json_file_path: str | os.PathLike[str]) -> None:
        super().to_json_file(json_file_path)
        write_import_module(Path(json_file_path).parent)


def _to_per_image_list(values: Any, image_count: int, name: str) -> Sequence[Any]:
    if values is None:
        return [None] * image_count
    if isinstance(values, Mapping | Proposals) or getattr(values, "ndim", 0) == 2:
        values = [values]
    if len(values) != image_count:
        raise InputError(f"Got {name} for {len(values)} images, but {image_count} images. Pass one for each.")
    return values


def _move_to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: _move_to_device(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [_move_to_device(item, device) for item in value]
    return value.to(device)
