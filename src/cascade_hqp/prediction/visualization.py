"""Copies of images and videos with their detections drawn on them."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath

from PIL import ExifTags, Image

from cascade_hqp.detector import Prediction
from cascade_hqp.detector.prediction import load_working_image
from cascade_hqp.drawing import draw_detections
from cascade_hqp.io.atomic import write_atomically
from cascade_hqp.io.output_names import UniqueNameAllocator
from cascade_hqp.io.sources import VISUALIZATION_SUFFIXES, VISUALIZATION_TAG, is_video
from cascade_hqp.io.video import open_video_writer


def get_visualization_paths(files: Sequence[PurePath]) -> list[Path]:
    """Return a unique relative path for each of the absolute `files`, below their common ancestor."""
    common_depth = len(os.path.commonprefix([file.parent.parts for file in files]))  # noqa: RUF071, by whole parts
    allocator = UniqueNameAllocator()
    names = []
    for file in files:
        # Files on two Windows drives share no directory, so each drive becomes one.
        name = Path(*(re.sub(r"\W+", "", file.anchor), *file.parts[1:])[common_depth:])
        if is_video(Path(file)):
            if name.suffix.lower() != ".mp4":
                name = name.with_name(f"{name.name}.mp4")
        elif name.suffix.lower() not in VISUALIZATION_SUFFIXES:
            name = name.with_name(f"{name.name}.jpg")
        names.append(Path(allocator.allocate_name(name.with_suffix("").as_posix(), name.suffix)))
    return names


@contextmanager
def open_visualization_writer(path: Path, first: Prediction) -> Iterator[Callable[[Prediction], None]]:
    """Yield a function that saves an image to `path`, or each frame of the video that starts with `first`."""
    if first.frame is None:
        yield lambda prediction: _save_image(_draw_prediction(prediction), path)
        return
    with open_video_writer(
        path, first.loaded_image.image.size, first.frame.rate, VISUALIZATION_TAG
    ) as write_frame:
        yield lambda prediction: write_frame(
            _draw_prediction(prediction), prediction.frame.seconds if prediction.frame else 0
        )


def _draw_prediction(prediction: Prediction) -> Image.Image:
    image = load_working_image(prediction.source, prediction.loaded_image)
    return draw_detections(image, prediction.arrays, prediction.class_names, masks=prediction.masks)


def _save_image(image: Image.Image, path: Path) -> None:
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = VISUALIZATION_TAG
    with write_atomically(path) as partial_path:
        image.save(partial_path, quality=90, compress_level=1, exif=exif)
