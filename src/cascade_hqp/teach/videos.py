"""Extracts the frames of a video that differ most, as images to label."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import TypeAdapter
from tqdm.auto import tqdm

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import VideoFrame
from cascade_hqp.io.atomic import write_atomically
from cascade_hqp.io.file_names import escape_file_name
from cascade_hqp.io.video import FrameTimestamp, read_frames
from cascade_hqp.teach.image_files import compute_fingerprint
from cascade_hqp.teach.store import UnlabeledImage

MAX_FRAMES = 100

_CANDIDATES_PER_SECOND = 5
_THUMBNAIL_SIZE = (32, 24)
_MIN_DISTANCE = 2.0  # In gray levels. Compression noise stays below it.
_JPEG_QUALITY = 95
_INDEX_NAME = "frames.json"
_FRAME_LIST = TypeAdapter(list[VideoFrame])

logger = logging.getLogger(__name__)


class Video:
    """A video file.

    Attributes:
        name: Its path below the source directory.
        id: Derived from its content, so it survives a rename.

    Raises:
        InputError: If the first frame cannot be decoded.
    """

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = escape_file_name(name)
        timestamp, _ = next(read_frames(path))
        self.id = compute_fingerprint(path)[:16]
        self._stride = max(round(timestamp.rate / _CANDIDATES_PER_SECOND), 1)

    def extract_frames(self, cache_directory: Path) -> list[UnlabeledImage]:
        """Return the selected frames as JPEG files below `cache_directory`, where a later run finds them."""
        directory = cache_directory / self.id
        if not directory.exists():
            with write_atomically(directory) as partial:
                self._write_frames(partial)
        images = []
        for cached_frame in _FRAME_LIST.validate_json((directory / _INDEX_NAME).read_bytes()):
            frame = cached_frame.model_copy(update={"video": self.name})
            name = f"{self.name}-{frame.index:06}.jpg"
            images.append(UnlabeledImage(name, directory / f"{frame.index}.jpg", frame=frame))
        return images

    def _write_frames(self, directory: Path) -> None:
        thumbnails = []
        try:
            for _, image in self._read_candidates("Comparing"):
                thumbnails.append(np.asarray(image.resize(_THUMBNAIL_SIZE, Image.Resampling.BOX)).ravel())
        except InputError as error:
            logger.warning("%s The page offers the frames that could be decoded.", error)
        selected_indices = set(select_diverse_frames(np.stack(thumbnails), MAX_FRAMES))
        directory.mkdir()
        frames = []
        for candidate_index, (timestamp, image) in enumerate(self._read_candidates("Extracting")):
            if candidate_index in selected_indices:
                image.save(directory / f"{timestamp.index}.jpg", quality=_JPEG_QUALITY)
                seconds = round(timestamp.seconds, 3)
                frames.append(
                    VideoFrame(video=self.name, video_id=self.id, index=timestamp.index, seconds=seconds)
                )
            if len(frames) == len(selected_indices):
                break
        (directory / _INDEX_NAME).write_bytes(_FRAME_LIST.dump_json(frames))

    def _read_candidates(self, action: str) -> Iterator[tuple[FrameTimestamp, Image.Image]]:
        frames = read_frames(self.path, self._stride)
        yield from tqdm(
            frames, f"{action} the frames of {self.name}", unit="frame", leave=False, disable=None
        )


def select_diverse_frames(thumbnails: np.ndarray, max_count: int) -> list[int]:
    """Return up to `max_count` indices of the `(frames, values)` `thumbnails`, by farthest-point sampling.

    The distance is a quartic mean, in which a small moving object outweighs noise over the whole frame.
    """
    selected_indices = [0]
    distances = np.full(len(thumbnails), np.inf)
    while len(selected_indices) < max_count:
        differences = np.subtract(thumbnails, thumbnails[selected_indices[-1]], dtype=np.float32)
        differences *= differences
        differences *= differences
        distances = np.minimum(distances, differences.mean(axis=1) ** 0.25)
        if distances.max() < _MIN_DISTANCE:
            break
        selected_indices.append(int(distances.argmax()))
    return selected_indices
