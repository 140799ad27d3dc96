"""Lists the images, the videos or the dataset that the command is given. The source is never written to."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.project_manifest import MANIFEST_NAME, is_project
from cascade_hqp.io.images import IMAGE_SUFFIXES, find_files
from cascade_hqp.io.sources import VIDEO_SUFFIXES, is_video, is_visualization, to_absolute_path
from cascade_hqp.teach.dataset_import import DatasetImport
from cascade_hqp.teach.label_sources import read_label_sources
from cascade_hqp.teach.store import Store, UnlabeledImage
from cascade_hqp.teach.videos import Video

if TYPE_CHECKING:
    from datasets import DatasetDict

LABEL_SUFFIXES = frozenset(".arrow .csv .data .json .jsonl .parquet .tsv .txt .xml .yaml .yml".split())  # noqa: SIM905

logger = logging.getLogger(__name__)


@dataclass
class Source:
    """The command's input.

    Attributes:
        root: The directory in which a renamed file is searched for.
        dataset_import: The labelled images, which are copied in the background.
    """

    root: Path
    unlabeled_images: list[UnlabeledImage] = field(default_factory=list)
    dataset_import: DatasetImport | None = None
    videos: list[Video] = field(default_factory=list)

    @classmethod
    def read(cls, source: str, project_directory: Path, **dataset_options: Any) -> Source:
        """List `source`. Images without labels are not decoded."""
        path = to_absolute_path(Path(source).expanduser())
        root = path.parent if path.is_file() else path
        if path.resolve() == project_directory.resolve() and is_project(path):
            return cls(root)
        if path.is_file() and path.suffix.lower() not in LABEL_SUFFIXES and is_video(path):
            return cls(root, videos=[Video(path, path.name)])
        if path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
            return cls(root, [UnlabeledImage(path.name, path)])
        files = _find_files_outside_projects(path)
        image_paths = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
        videos = [] if image_paths else _open_videos(files, root)
        dataset = None
        if not (image_paths or videos) or any(file.suffix.lower() in LABEL_SUFFIXES for file in files):
            dataset = _load_dataset(source, dataset_options)
        if dataset is None:
            if videos:
                return cls(root, videos=videos)
            if not image_paths:
                raise InputError(f"{source} has no images. Pass a directory of images, a video or a dataset.")
            images = _name_images(image_paths, root)
            if not images:
                raise InputError(
                    f"{source} holds only copies that `detect` drew on. Pass the original images."
                )
            return cls(root, images)
        dataset_import = DatasetImport(dataset, read_label_sources(path))
        images = _name_images(_find_unlisted_images(image_paths, dataset), root)
        images += dataset_import.list_unlabeled_images()
        if images:
            logger.info("The page offers the %d images without labels too.", len(images))
        return cls(root, images, dataset_import)

    @property
    def remaining_count(self) -> int:
        """The number of labelled images that are not yet copied."""
        return self.dataset_import.remaining_count if self.dataset_import else 0

    def add_to_project(self, store: Store) -> None:
        """Add the unlabelled images and the dataset's classes to `store`."""
        store.add_unlabeled_images(self.unlabeled_images, self.root)
        if self.dataset_import is not None:
            self.dataset_import.declare_classes(store)

    def add_video_frames(self, store: Store, cache_directory: Path) -> None:
        """Extract each video's most different frames to `cache_directory`, and add them to `store`."""
        for video in self.videos:
            store.add_unlabeled_images(video.extract_frames(cache_directory), cache_directory)


def _open_videos(files: list[Path], root: Path) -> list[Video]:
    paths = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES and not is_visualization(file)]
    return [Video(path, path.relative_to(root).as_posix()) for path in paths]


def _load_dataset(source: str, options: dict[str, Any]) -> DatasetDict | None:
    from cascade_hqp.data.discovery import NoLabelsError
    from cascade_hqp.data.loading import load_detection_dataset  # Slow to import.

    try:
        return load_detection_dataset(source, **options)
    except NoLabelsError:
        return None


def _find_files_outside_projects(directory: Path) -> list[Path]:
    files = find_files(directory)
    projects = [file.parent for file in files if file.name == MANIFEST_NAME and is_project(file.parent)]
    project_prefixes = tuple(f"{project}{os.sep}" for project in projects)
    return [file for file in files if not str(file).startswith(project_prefixes)]


def _name_images(paths: list[Path], root: Path) -> list[UnlabeledImage]:
    """Name each image by its path below `root`, and exclude the copies that `detect` drew on.

    Those fill whole directories, so one file is sampled from each directory before all of it is checked.
    """
    samples = {path.parent: path for path in paths}
    drawn_directories = {directory for directory, path in samples.items() if is_visualization(path)}
    return [
        UnlabeledImage("/".join(path.parts[len(root.parts) :]), path)
        for path in paths
        if not (path.parent in drawn_directories and is_visualization(path))
    ]


def _find_unlisted_images(paths: list[Path], dataset: DatasetDict) -> list[Path]:
    """Return the `paths` that `dataset` does not list but that share a directory with its images."""
    chunks = (chunk for rows in dataset.values() for chunk in rows.data.column("image").chunks)
    listed_paths = {Path(path) for chunk in chunks for path in chunk.field("path").to_pylist() if path}
    directories = {path.parent for path in listed_paths}
    return [path for path in paths if path.parent in directories and path not in listed_paths]
