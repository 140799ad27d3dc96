"""Batches of images from any mix of images, directories and videos."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from cascade_hqp.core.defaults import DEFAULT_BATCH_SIZE
from cascade_hqp.core.errors import InputError
from cascade_hqp.io.images import ImageSource, LoadedImage, load_image
from cascade_hqp.io.prefetch import read_in_batches
from cascade_hqp.io.sources import find_inputs, is_video
from cascade_hqp.io.video import FrameTimestamp, read_frames

_MAX_BATCH_PIXELS = 2**26  # 256 MB of decoded images. Up to three batches are in memory.

type PredictionSource = ImageSource | Iterable[ImageSource]

_PendingItem = tuple[Path | None, FrameTimestamp | None, ImageSource]


class SourceItem(NamedTuple):
    """One image or video frame: its origin, and the `loaded_image` opened from `source`."""

    path: Path | None
    frame: FrameTimestamp | None
    source: ImageSource
    loaded_image: LoadedImage


def read_source(
    source: PredictionSource,
    load_input: Callable[[ImageSource], LoadedImage],
    *,
    batch_size: int,
    stride: int = 1,
    on_error: Callable[[InputError], object] | None = None,
) -> Iterator[list[SourceItem]]:
    """Yield the images and frames of `source` in order, while threads open the next ones.

    Without `on_error`, an unreadable file raises its error after everything before it has been yielded.
    """
    if min(batch_size, stride) < 1:
        raise InputError(f"batch_size and stride must be at least 1, got {batch_size} and {stride}.")
    for results in read_in_batches(
        partial(_load_item, load_input), _expand_source(source, stride), batch_size, _get_batch_size_limit
    ):
        batch = []
        for result in results:
            if isinstance(result, SourceItem):
                batch.append(result)
            elif on_error:
                on_error(result)
            else:
                if batch:
                    yield batch
                raise result
        if batch:
            yield batch


def _get_batch_size_limit(item: SourceItem | InputError) -> int:
    """Return how many images of the size of `item` fit in a batch."""
    if isinstance(item, InputError):
        return DEFAULT_BATCH_SIZE
    width, height = item.loaded_image.image.size
    return max(_MAX_BATCH_PIXELS // (width * height), DEFAULT_BATCH_SIZE)


def _expand_source(source: Any, stride: int, *, is_lazy: bool = False) -> Iterator[_PendingItem | InputError]:
    """Yield each image of `source`, copied if the caller can overwrite it before a thread has opened it.

    Args:
        is_lazy: Whether `source` comes from an iterator, which may write each frame to the same file.
    """
    if isinstance(source, str | PathLike):
        try:
            files = find_inputs([source])
        except InputError as error:
            yield error
            return
        for path in files:
            if is_video(path):
                yield from _read_video_items(path, stride)
            else:
                yield path, None, _read_file(path) if is_lazy else path
    elif _is_collection(source):
        for element in source:
            yield from _expand_source(element, stride, is_lazy=is_lazy or not isinstance(source, Sequence))
    elif isinstance(source, bytes | Mapping | Image.Image | np.ndarray | LoadedImage) or _is_tensor(source):
        try:
            yield None, None, _copy_image(source)
        except InputError as error:
            yield error
    else:
        raise InputError(f"{source!r:.60} is not an image, a path or an iterable of them.")


def _is_tensor(source: object) -> bool:
    """No tensor exists unless PyTorch is already imported."""
    return isinstance(source, getattr(sys.modules.get("torch"), "Tensor", ()))


def _copy_image(source: Any) -> ImageSource:
    """Return an image that shares no mutable buffer with `source`."""
    if isinstance(source, np.ndarray):
        return source.copy()
    if _is_tensor(source):
        return source.detach().to("cpu", copy=True)
    if isinstance(source, Image.Image):
        image = load_image(source)  # `Image.copy` drops the format's metadata, such as a TIFF's orientation.
        return image.copy() if image is source else image
    if isinstance(source, LoadedImage):
        return replace(source, image=source.image.copy())
    return dict(source) if isinstance(source, Mapping) else source


def _read_file(path: Path) -> ImageSource:
    with suppress(OSError):  # Opening the path reports the error.
        content = path.read_bytes()
        if content:
            return {"bytes": content, "path": str(path)}
    return path


def _is_collection(source: Any) -> bool:
    if isinstance(source, np.ndarray) or _is_tensor(source):
        return source.ndim == 4
    return isinstance(source, Iterable) and not isinstance(source, bytes | Mapping)


def _read_video_items(path: Path, stride: int) -> Iterator[_PendingItem | InputError]:
    try:
        yield from ((path, timestamp, image) for timestamp, image in read_frames(path, stride))
    except InputError as error:
        yield error


def _load_item(
    load_input: Callable[[ImageSource], LoadedImage], item: _PendingItem | InputError
) -> SourceItem | InputError:
    if isinstance(item, InputError):
        return item
    try:
        path, frame, source = item
        return SourceItem(path, frame, source, load_input(source))
    except InputError as error:
        return error
