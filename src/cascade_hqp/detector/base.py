"""The interface that every kind of detector has. PyTorch is imported only where a tensor is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from cascade_hqp.core.defaults import DEFAULT_BATCH_SIZE, DEFAULT_THRESHOLD
from cascade_hqp.core.errors import InputError
from cascade_hqp.core.phrases import ClassSpec
from cascade_hqp.detector.prediction import Prediction, load_working_image
from cascade_hqp.detector.stream import PredictionSource, SourceItem, read_source
from cascade_hqp.io.images import ImageSource, LoadedImage, load_reduced_image, to_image_list
from cascade_hqp.io.sources import is_video
from cascade_hqp.metrics.scores import MAX_DETECTIONS
from cascade_hqp.structures.detections import Detections, Proposals
from cascade_hqp.structures.masks import Masks

if TYPE_CHECKING:
    import torch

    from cascade_hqp.core.devices import Device
    from cascade_hqp.proposals.settings import ProposalSettings


class DetectorFactory(NamedTuple):
    """How `Detector` constructs its subclasses, which import this module. The package's `__init__` sets it."""

    get_detector_class: Callable[[Any], Any]
    load_detector: Callable[..., Detector]


class Detector:
    """Finds objects in images. Each image gets the result that it would get alone.

    `Detector.from_pretrained(name)` loads any kind of model, and `Detector(model, image_processor)` takes a
    Transformers detector that is already loaded. Like `pathlib.Path`, both return the subclass that fits.
    A subclass sets `class_names` and implements `detect`.

    Attributes:
        class_names: The names that `Detections.labels` index.
        phrases: An open-vocabulary model's text prompt for each class.
        name: The directory or Hub name that it came from, if any.
        score_threshold: The default minimum score of `predict` and `confident`.
        saved_threshold: That score if the checkpoint stores one, and otherwise None.
        requires_torch: If false, `predict` imports PyTorch only for masks.
    """

    class_names: list[str]
    phrases: list[str] | None = None
    name: str | None = None
    requires_torch: bool = True
    score_threshold: float = DEFAULT_THRESHOLD
    saved_threshold: float | None = None
    _factory: ClassVar[DetectorFactory]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if cls is not Detector:
            return super().__new__(cls)
        model = args[0] if args else kwargs.get("model")
        return object.__new__(cls._factory.get_detector_class(model))

    @classmethod
    def from_pretrained(
        cls,
        name: str | PathLike[str] | None = None,
        device: Device | None = None,
        *,
        classes: ClassSpec | None = None,
        use_sam: bool | None = None,
        dtype: torch.dtype | None = None,
        max_detections: int = MAX_DETECTIONS,
    ) -> Detector:
        """Load a checkpoint directory, an exported file or its directory, a Hub model or `"starter"`.

        Args:
            name: By default the starter model, or OWL-ViT if `classes` are given.
            classes: What an open-vocabulary model looks for, such as `["raccoon", "tv=television"]`.
            use_sam: Whether our model takes SAM's proposals beside its own. By default its checkpoint decides.
            dtype: The precision of matrix products. By default the device's fastest, for the models that keep
                their box arithmetic in float32.
            max_detections: Raises the limit of a model that keeps only its best boxes.
        """
        return cls._factory.load_detector(
            name, device, classes=classes, use_sam=use_sam, dtype=dtype, max_detections=max_detections
        )

    @cached_property
    def device(self) -> torch.device:
        """Where PyTorch runs the model, and SAM for masks. A subclass may assign it."""
        import torch

        return torch.device("cpu")

    @property
    def category_ids(self) -> list[int]:
        """The id of each class in the model's training data, or else its label."""
        return list(range(len(self.class_names)))

    @property
    def detection_limit(self) -> int | None:
        """The most detections that a call returns for an untiled image, or None if there is no such limit."""
        return None

    @property
    def default_batch_size(self) -> int:
        """How many images `predict` passes to `detect` at once."""
        return DEFAULT_BATCH_SIZE

    @property
    def proposal_settings(self) -> ProposalSettings | None:
        """How SAM proposes the boxes that the detector starts from, or None if it runs without SAM."""
        return None

    def load_input(self, source: ImageSource) -> LoadedImage:
        """Open an image at the resolution that the detector needs."""
        return load_reduced_image(source)

    def generate_proposals(self, images: Sequence[LoadedImage]) -> list[Proposals] | None:
        """Return the SAM proposals that a call would start from, or None if it runs without SAM."""
        return None

    def detect(
        self, images: Sequence[LoadedImage], proposals: Sequence[Proposals] | None
    ) -> list[Detections]:
        """Implement `__call__` for a non-empty batch of images from `load_input`."""
        raise NotImplementedError

    def detect_with_min_score(self, images: Sequence[LoadedImage], min_score: float) -> list[Detections]:
        """Implement `predict`. An override may skip detections below `min_score`, and may return NumPy columns."""
        return self(images)

    def __call__(
        self, images: ImageSource | Sequence[ImageSource], proposals: Sequence[Proposals] | None = None
    ) -> list[Detections]:
        """Return every detection of each image, best first, however low its score.

        Args:
            images: One batch of images, or one image.
            proposals: For each image, boxes for our model to start from instead of running SAM.
        """
        import torch

        sources = to_image_list(images)
        for path in (Path(source) for source in sources if isinstance(source, str | PathLike)):
            if is_video(path) or path.is_dir():
                raise InputError(
                    f"{path} is not one image. For directories and videos, call `detector.predict`."
                )
        loaded_images = [self.load_input(source) for source in sources]
        if proposals is not None and len(proposals) != len(loaded_images):
            raise InputError(
                f"Got proposals for {len(proposals)} images, but {len(loaded_images)} images. Pass a set for each."
            )
        with torch.no_grad():
            return self.detect(loaded_images, proposals) if loaded_images else []

    def detect_classes(
        self, images: Sequence[ImageSource], labels: Sequence[Sequence[int]]
    ) -> list[Detections]:
        """Return what a call would, but only of the classes that `labels` lists for each image."""
        import torch

        return [
            detections[torch.isin(detections.labels, torch.tensor(requested_labels, dtype=torch.long))]
            for detections, requested_labels in zip(self(images), labels, strict=True)
        ]

    def resolve_threshold(self, threshold: float | None) -> float:
        return self.score_threshold if threshold is None else threshold

    def confident(self, detections: Detections, threshold: float | None = None) -> Detections:
        """Return the detections that score at least `threshold`, by default the detector's own."""
        return detections[detections.scores >= self.resolve_threshold(threshold)]

    def segment_detections(self, image: ImageSource, detections: Detections) -> Masks:
        """Return SAM's mask of each detection. Apply a threshold first, since each takes time."""
        from cascade_hqp.detector.masks import segment_boxes

        return segment_boxes(image, detections.to_tensors().boxes_xyxy, self.proposal_settings, self.device)

    def predict(
        self,
        source: PredictionSource,
        threshold: float | None = None,
        masks: bool = False,
        *,
        batch_size: int | None = None,
        stride: int = 1,
        on_error: Callable[[InputError], object] | None = None,
    ) -> Iterator[Prediction]:
        """Yield the detections of each image and video frame that reach `threshold`, in order, in bounded memory.

        Args:
            source: An image, an array, a video or a directory, or any iterable of those.
            threshold: The lowest score to keep. By default, the detector's own.
            masks: Whether SAM also segments each object.
            batch_size: The most images in a batch. By default `default_batch_size`, or a small batch for an
                iterator, which may be a camera.
            stride: Use every `stride`-th frame of a video.
            on_error: Called for each unreadable file, which is then skipped. By default the error is raised.
        """
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"The threshold must be from 0 to 1, got {threshold}.")
        threshold = self.resolve_threshold(threshold)
        if batch_size is None:
            batch_size = DEFAULT_BATCH_SIZE if isinstance(source, Iterator) else self.default_batch_size
        for batch in read_source(
            source, self.load_input, batch_size=batch_size, stride=stride, on_error=on_error
        ):
            with self._guard_proposal_cache(batch):
                batch_detections = self.detect_with_min_score(
                    [item.loaded_image for item in batch], threshold
                )
            for item, detections in zip(batch, batch_detections, strict=True):
                detections = self.confident(detections, threshold)
                object_masks = None
                if masks:
                    image = load_working_image(item.source, item.loaded_image)
                    object_masks = self.segment_detections(image, detections)
                yield Prediction(*item, detections, self.class_names, object_masks)

    def _guard_proposal_cache(self, batch: Sequence[SourceItem]) -> AbstractContextManager[object]:
        """Disable cache writes unless `batch` has only image files, since other images may be a camera's frames."""
        are_image_files = all(item.path is not None and item.frame is None for item in batch)
        if are_image_files or not self.requires_torch:
            return nullcontext()
        from cascade_hqp.proposals.cache import disable_cache_writes

        return disable_cache_writes()


def reject_proposals(proposals: Sequence[Proposals] | None) -> None:
    if proposals is not None:
        raise InputError(f"This detector takes no proposals: expected None, got {len(proposals)} items.")
