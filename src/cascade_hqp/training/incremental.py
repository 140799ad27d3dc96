"""The training pipeline for labels that keep changing, as in `teach`. Unchanged images are not decoded again."""

import copy
import threading
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.core.devices import Device, resolve_device
from cascade_hqp.core.errors import InputError
from cascade_hqp.io.images import read_image_size
from cascade_hqp.io.outputs import AnyPath
from cascade_hqp.io.provenance import ImageIdentity, identify_images
from cascade_hqp.processing.inputs import ImageSample
from cascade_hqp.structures.detections import Detections, GroundTruth
from cascade_hqp.training.checkpoint import save_checkpoint
from cascade_hqp.training.features import FeatureCache
from cascade_hqp.training.folds import ImageInfo, explain_missing_scores
from cascade_hqp.training.inheritance import InheritedState, append_retained_classes
from cascade_hqp.training.initialization import (
    Model,
    adapt_to_classes,
    add_overlapping_classes,
    load_checkpoint,
    scale_processor,
)
from cascade_hqp.training.kernel_head.cached_source import FileViewSource, ViewCache, create_cache_key
from cascade_hqp.training.label_statistics import estimate_scale_factor
from cascade_hqp.training.pipeline import TrainingState, run_stages
from cascade_hqp.training.settings import TrainingSettings
from cascade_hqp.training.stages.kernel_head import fit_kernel_head, install_kernel_head
from cascade_hqp.training.stages.preparation import decide_flip
from cascade_hqp.training.stages.summary import complete_summary

# The scale changes only by more than this ratio, since every image must then be encoded again.
_MIN_SCALE_CHANGE = 1.35
_MAX_CACHED_IDENTITIES = 20_000


@dataclass(frozen=True)
class LabeledImage:
    """An image file and its objects.

    Attributes:
        is_complete: False if the image may have more objects than these.
        group: Images with an equal value, such as adjacent video frames, share a fold.
    """

    image: AnyPath
    ground_truth: GroundTruth
    is_complete: bool = True
    group: Hashable | None = None


class IncrementalTrainer:
    """Fits detectors to labelled image files. Its methods may be called from several threads.

    Args:
        init: The checkpoint to start from.
    """

    def __init__(self, init: AnyPath = "base", device: Device | None = None) -> None:
        model, processor = load_checkpoint(init)
        if not isinstance(model, Model) or model.config.anchors != "proposals":
            raise InputError(
                f"'{init}' is a nano model or has learned anchors, and the kernel head needs proposals. "
                "Choose another model."
            )
        device = resolve_device(device)
        # New classes need SAM, even if those of `init` don't.
        processor = processor.with_settings(use_sam=True)
        self._initial_cache = ViewCache(
            model.to(device), processor.to(device), FeatureCache(model.model.backbone)
        )
        self._cache = self._initial_cache
        self._scale_factor = 1.0
        self._fitted_image_count = 0
        self._class_names: list[str] = []
        self._inherited = InheritedState.from_model(model, model.config.num_labels)
        self._identities: LRUCache[Any, ImageIdentity] = LRUCache(_MAX_CACHED_IDENTITIES)
        self._lock = threading.Lock()
        self.proposer = processor.proposer

    def precompute_features(self, image: AnyPath) -> None:
        """Compute and cache SAM's proposals and the backbone's features of an image."""
        deque(self._cache.generate_inference_crops(image), maxlen=0)

    def embed_image(self, image: AnyPath) -> Tensor:
        """Return a unit vector that is near those of similar images."""
        processor = self._initial_cache.processor
        loaded_image = processor.load_input(image)
        sample = ImageSample(loaded_image).crop_to_view(processor.get_views(loaded_image)[-1])
        features = self._initial_cache.features.encode_sample(sample, processor)["backbone_features"]
        return F.normalize(features.float().mean((1, 2)), dim=0)

    def fit_detector(self, examples: Sequence[LabeledImage], class_names: Sequence[str]) -> "FittedDetector":
        """Fit a kernel head to `examples`, of which at least one must have an object."""
        if not any(len(example.ground_truth) for example in examples):
            raise InputError("There is nothing to learn from yet. Draw a box.")
        cache = self._update_cache(examples, class_names)
        ground_truths = [example.ground_truth for example in examples]
        processor = add_overlapping_classes(cache.processor, ground_truths)
        state = TrainingState(TrainingSettings(quick=True), cache.model, processor)
        retained_classes = list(cache.model.config.id2label.values())[len(class_names) :]
        state.inherited = replace(self._inherited, retained_classes=retained_classes)
        files = [example.image for example in examples]
        images = [self._describe_image(example) for example in examples]
        state.views = FileViewSource(cache, files, ground_truths, images)
        return FittedDetector(run_stages((decide_flip, fit_kernel_head), state), cache, files)

    def _describe_image(self, example: LabeledImage) -> ImageInfo:
        key = create_cache_key(example.image, example.ground_truth)
        with self._lock:
            if key not in self._identities:
                (self._identities[key],) = identify_images([example.image], [example.ground_truth])
            identity = self._identities[key]
        has_objects = bool(example.ground_truth.is_evaluated.any())
        return ImageInfo(identity, has_objects, is_complete=example.is_complete, group=example.group)

    def _update_cache(self, examples: Sequence[LabeledImage], class_names: Sequence[str]) -> ViewCache:
        """Return the current cache, or a new one if the classes or the scale changed or the examples doubled."""
        initial = self._initial_cache
        retains_classes = len(append_retained_classes(class_names, initial.model)) > len(class_names)
        scale_factor = 1.0
        if initial.model.config.join_head_proposals and not retains_classes:
            image_sizes = [read_image_size(example.image) for example in examples]
            scale_factor = estimate_scale_factor(
                initial.processor, [x.ground_truth for x in examples], image_sizes
            )
        scale_change = max(scale_factor / self._scale_factor, self._scale_factor / scale_factor)
        is_rescaled = scale_change > (1 if retains_classes else _MIN_SCALE_CHANGE)
        if is_rescaled:
            self._scale_factor = scale_factor
        # A refitted proposal head makes every decoded view stale, so it is refitted only when the examples double.
        has_doubled = len(examples) >= 2 * self._fitted_image_count
        if has_doubled or is_rescaled or self._class_names != list(class_names):
            model, processor = adapt_to_classes(
                initial.model, initial.processor, class_names, keep_classes=True
            )
            if self._scale_factor != 1:
                processor = scale_processor(processor, self._scale_factor)
            self._cache = ViewCache(model, processor, initial.features)
            self._fitted_image_count = len(examples)
            self._class_names = list(class_names)
        return self._cache


class FittedDetector:
    """A fitted kernel head that detects from cached views."""

    def __init__(self, state: TrainingState, cache: ViewCache, files: Sequence[AnyPath]) -> None:
        self._state = state
        self._fit = state.kernel_fit
        self._cache = cache
        self._files = files

    @property
    def score_threshold(self) -> float:
        return self._fit.score_threshold

    @property
    def scores(self) -> dict[str, Any] | None:
        """What `score_detections` gives the cross-validated detections, or None for the reason in `score_note`."""
        return self._fit.reported_scores

    @cached_property
    def score_note(self) -> str | None:
        if self.scores:
            return None
        return explain_missing_scores(self._state.views.images, self._state.inherited.record)

    @property
    def is_calibrated(self) -> bool:
        """Whether `score_threshold` comes from held-out images, or from a checkpoint that knows every class."""
        return self._fit.scores is not None or bool(self._fit.regression.prior.is_calibrated.all())

    @cached_property
    def held_out_detections(self) -> list[Detections | None]:
        """Each example's detections by a fit that excluded it, or None if it was not held out."""
        fit, assignments = self._fit, self._state.views.assignments
        if fit.processor.zoom == 1:
            indices = [assignment.image_index for assignment, _ in fit.held_out]
            detections = dict(zip(indices, fit.detections, strict=True))
            return [detections.get(assignment.image_index) for assignment in assignments]
        return [
            fit.detect(
                self._cache.decode_inference_views(file, is_held_out=True), excluded_fold=assignment.fold
            )
            if assignment.is_held_out
            else None
            for assignment, file in zip(assignments, self._files, strict=True)
        ]

    def detect(self, image: AnyPath) -> Detections:
        """Return every detection of an image, however low its score."""
        return self._fit.detect(self._cache.decode_inference_views(image, is_held_out=False))

    def save(self, directory: AnyPath) -> None:
        """Write an ordinary checkpoint."""
        state = run_stages((install_kernel_head, complete_summary), copy.copy(self._state))
        save_checkpoint(Path(directory), state.model, state.processor, state.summary, state.create_record())
