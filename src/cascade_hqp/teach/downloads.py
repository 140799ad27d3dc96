"""The project's labels and model as zip files."""

import logging
import secrets
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from cachetools import FIFOCache

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import ImageRecord, build_annotation_sets, is_in_dataset
from cascade_hqp.io.atomic import write_atomically
from cascade_hqp.io.images import find_files, read_image_size
from cascade_hqp.teach.label_sources import write_label_sources
from cascade_hqp.teach.store import Store

DownloadKind = Literal["coco", "yolo", "model"]

MAX_PENDING_ARCHIVES = 4

logger = logging.getLogger(__name__)


class Archive(NamedTuple):
    path: Path
    file_name: str


class _ArchiveCache(FIFOCache[str, Archive]):
    """Deletes the file of an evicted archive."""

    def popitem(self) -> tuple[str, Archive]:
        key, archive = super().popitem()
        with suppress(OSError):  # Windows cannot delete a file that is being sent.
            archive.path.unlink()
        return key, archive


class Downloads:
    """Zip files that stay in `directory` until the browser has fetched them.

    Args:
        save_model: Writes an up-to-date checkpoint to a new directory.
    """

    def __init__(self, directory: Path, store: Store, save_model: Callable[[Path], None]) -> None:
        self._directory = directory
        self._store = store
        self._save_model = save_model
        self._archives = _ArchiveCache(MAX_PENDING_ARCHIVES)
        self._lock = threading.Lock()
        self.delete_archives()

    def create_archive(self, kind: DownloadKind, *, include_model_labels: bool = True) -> str:
        """Write a zip file, and return its key for `get_archive`."""
        self._directory.mkdir(parents=True, exist_ok=True)
        key = secrets.token_hex(8)
        archive = Archive(
            self._directory / f"{key}.zip", f"{self._store.directory.resolve().name}-{kind}.zip"
        )
        with tempfile.TemporaryDirectory(dir=self._directory) as temporary_directory:
            content_directory = Path(temporary_directory, kind)
            if kind == "model":
                self._save_model(content_directory)
            else:
                self._export_labels(content_directory, kind, include_model_labels)
            _zip_directory(content_directory, archive.path)
        with self._lock:
            self._archives[key] = archive
        return key

    def get_archive(self, key: str) -> Archive | None:
        with self._lock:
            return self._archives.get(key)

    def delete_archive(self, key: str) -> None:
        with self._lock:
            archive = self._archives.pop(key, None)
        if archive is not None:
            archive.path.unlink(missing_ok=True)

    def delete_archives(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def _export_labels(self, output_directory: Path, kind: str, include_model_labels: bool) -> None:
        from cascade_hqp.data.assembly import build_datasets  # These import `datasets`, which is slow.
        from cascade_hqp.data.writers import save_detection_dataset

        images = self._select_images(include_model_labels)
        project_directory, manifest = self._store.directory.resolve(), self._store.manifest
        splits = build_datasets(build_annotation_sets(project_directory, manifest, images), "xyxy")
        save_detection_dataset(splits, output_directory, to=kind)
        write_label_sources(output_directory, project_directory, images)

    def _select_images(self, include_model_labels: bool) -> list[ImageRecord]:
        store, images = self._store, []
        class_id_map = store.manifest.class_id_map
        for image_id, image in store.images.copy().items():
            if not is_in_dataset(image, class_id_map) or not (image.confirmed or include_model_labels):
                continue
            try:
                with store.read_image(image_id) as path:
                    read_image_size(path)
            except InputError as error:
                logger.warning("The download omits an unreadable image: %s", error)
            else:
                # `read_image` updates the name of a renamed file.
                images.append(image.model_copy(update={"file": store.images[image_id].file}))
        return images


def _zip_directory(directory: Path, archive_path: Path) -> None:
    # Images and weights do not compress.
    with write_atomically(archive_path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for path in find_files(directory):
            archive.write(path, path.relative_to(directory))
