"""Listing of input images and videos, excluding the visualizations that `detect` wrote."""

import logging
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.image_frames import is_frame_sequence
from cascade_hqp.io.images import IMAGE_SUFFIXES, find_files, read_software_tag
from cascade_hqp.io.video import read_video_tags

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = frozenset(
    {".264", ".265", ".3g2", ".3gp", ".asf", ".avi", ".dav", ".divx", ".dv", ".f4v", ".flv", ".h264", ".h265"}
    | {".hevc", ".ivf", ".m2t", ".m2ts", ".m2v", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg"}
    | {".mpg", ".mts", ".mxf", ".nut", ".ogv", ".qt", ".rm", ".rmvb", ".ts", ".vob", ".webm", ".wmv", ".y4m"}
)
# A visualization has this tag in its metadata, so it is recognized after being moved.
VISUALIZATION_TAG = "cascade-hqp detect"
VISUALIZATION_SUFFIXES = (".jpg", ".jpeg", ".png", ".mp4")


def is_video(path: Path) -> bool:
    """Whether `path` has frames: a video by its suffix or contents, an animation or a multi-page TIFF."""
    suffix = path.suffix.lower()
    if suffix in VIDEO_SUFFIXES or is_frame_sequence(path):
        return True
    return suffix not in IMAGE_SUFFIXES and read_video_tags(path) is not None


def is_visualization(path: Path) -> bool:
    """Whether `detect` wrote this image or video."""
    if path.suffix.lower() == ".mp4":
        return (read_video_tags(path) or {}).get("comment") == VISUALIZATION_TAG
    try:
        return path.suffix.lower() in VISUALIZATION_SUFFIXES and read_software_tag(path) == VISUALIZATION_TAG
    except InputError:  # The caller that decodes the file reports the error.
        return False


def find_inputs(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """List the files in `paths`, and the images and videos under its directories, without visualizations."""
    inputs: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path} does not exist. Give an image, a video or a directory of them.")
        files = (
            _find_media_files(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES, "images or videos")
            if path.is_dir()
            else [path]
        )
        for file in files:
            inputs.setdefault(to_absolute_path(file), file)
    return list(inputs.values())


def find_input_images(directory: Path) -> list[Path]:
    """List the images under `directory`, without hidden files and visualizations. Warn of unused files.

    Raises:
        InputError: If there are none.
    """
    return _find_media_files(directory, IMAGE_SUFFIXES, "images")


def to_absolute_path(path: Path) -> Path:
    """Return the absolute, normalized `path`, without resolving symlinks."""
    return Path(os.path.normpath(path.absolute()))


def _find_media_files(directory: Path, suffixes: Collection[str], kinds: str) -> list[Path]:
    inputs: list[Path] = []
    visualizations: list[Path] = []
    others: list[Path] = []
    for path in find_files(directory):
        if path.suffix.lower() not in suffixes:
            others.append(path)
        elif is_visualization(path):
            visualizations.append(path)
        else:
            inputs.append(path)
    omissions = "; ".join(
        f"{len(files):,} {reason} ({files[0].relative_to(directory)}{', ...' if files[1:] else ''})"
        for reason, files in (("drawn by `detect`", visualizations), ("of other types", others))
        if files
    )
    if not inputs:
        only = f", only these files: {omissions}" if omissions else ""
        raise InputError(f"{directory} holds no {kinds}{only}. Give a directory that does.")
    if omissions:
        logger.warning("Files in %s that are not used: %s.", directory, omissions)
    return inputs
