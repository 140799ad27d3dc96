"""The project in memory and on disk. A change is written to disk first, and to memory only if that succeeds."""

import errno
import os
import secrets
import threading
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import (
    IMAGES_DIRECTORY,
    LABELS_DIRECTORY,
    PROJECT_VERSION,
    BoxLabel,
    ImageRecord,
    ProjectManifest,
    VideoFrame,
    read_image_records,
    read_manifest,
)
from cascade_hqp.data.project_manifest import MANIFEST_NAME, PROJECT_FORMAT
from cascade_hqp.io.atomic import write_file
from cascade_hqp.io.file_names import escape_file_name
from cascade_hqp.io.images import check_image, read_image_size
from cascade_hqp.io.output_names import UniqueNameAllocator, sanitize_stem
from cascade_hqp.teach import classes
from cascade_hqp.teach.classes import ClassState
from cascade_hqp.teach.edits import Edit, apply_edit
from cascade_hqp.teach.image_files import (
    Content,
    ContentIndex,
    ImageFile,
    compute_digest,
    compute_fingerprint,
    get_signature,
)

_ID_LENGTH = 16


class UnlabeledImage(NamedTuple):
    """A source file, which is copied into the project when it first gets labels."""

    name: str
    path: Path
    split: str = "train"
    frame: VideoFrame | None = None


class Store:
    """One project. The caller holds the directory's lock. Thread-safe.

    Attributes:
        images: Every image by id. One without labels is not on disk.
        read_errors: The error message of each image that failed to open.
        revision: Incremented by every change in this process.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.read_errors: dict[str, str] = {}
        self.revision = 0
        self._image_directory = directory / IMAGES_DIRECTORY
        self._lock = threading.RLock()
        self._is_manifest_written = False
        if (directory / MANIFEST_NAME).exists():
            self.manifest = read_manifest(directory)
        else:
            self._write_manifest(
                ProjectManifest(format=PROJECT_FORMAT, version=PROJECT_VERSION, id=secrets.token_hex(8))
            )
        self.images = dict(read_image_records(directory))
        self._index = ContentIndex()
        self._file_names = UniqueNameAllocator()
        self._reserved_names: dict[str, str] = {}
        for image_id, image in self.images.items():
            self._file_names.allocate_name(str(image.file))
            self._index_copy(image_id, str(image.file))

    def get_path(self, image_id: str) -> Path:
        """Return the image's file: the project's copy, if it has one.

        Raises:
            InputError: If the file no longer exists under any name.
        """
        file = self._index.files.get(image_id)
        if file is None:
            raise InputError(self.read_errors[image_id])
        path = file.locate_path()
        if self.images[image_id].file and file.root == self._image_directory:
            self._record_file_name(image_id, path.relative_to(file.root).as_posix())
        return path

    def get_resolved_image(self, image_id: str) -> ImageRecord:
        """Return the image with merged classes replaced and removed classes dropped."""
        return self.images[image_id].remap_classes(self.manifest.class_id_map)

    @contextmanager
    def read_image(self, image_id: str) -> Iterator[Path]:
        """Yield the image's file. An `InputError` in the block is recorded in `read_errors`."""
        if image_id in self.read_errors:
            raise InputError(self.read_errors[image_id])
        try:
            yield self.get_path(image_id)
        except InputError as error:
            self._record_read_error(image_id, str(error))
            raise InputError(self.read_errors[image_id]) from error

    def find_path(self, image_id: str) -> Path | None:
        """Return the image's file, or None if it is missing or has a read error."""
        with suppress(InputError), self.read_image(image_id) as path:
            return path
        return None

    def check_readable(self, image_id: str) -> bool:
        """Decode the image, and return whether that succeeded."""
        try:
            with self.read_image(image_id) as path:
                check_image(path)
        except InputError:
            return False
        return True

    def find_ids(self, content: Content) -> list[str]:
        """Return the ids of the images whose files equal `content`."""
        with self._lock:
            return self._index.find_ids(content, compute_fingerprint(content))

    def add_unlabeled_images(self, sources: Iterable[UnlabeledImage], root: Path) -> None:
        """List the files below `root` whose content the project does not have."""
        with self._lock:
            copied_ids = {image.source_signature: image_id for image_id, image in self.images.items()}
            # Another version of the decoder may give a frame other bytes.
            frames = (image.frame for image in self.images.values())
            stored_frames = {(frame.video_id, frame.index) for frame in frames if frame is not None}
            for name, path, split, frame in sources:
                if frame is not None and (frame.video_id, frame.index) in stored_frames:
                    continue
                file = ImageFile.from_path(path, root)
                copied_id = copied_ids.get(file.signature) if file.signature else None
                if copied_id and self._index.files[copied_id].fingerprint == file.fingerprint:
                    continue  # The file is unchanged since it was copied, so it need not be read in full.
                if file.fingerprint and self._index.find_ids(path, file.fingerprint):
                    continue
                image_id = self._create_id(path if file.fingerprint else os.fsencode(name))
                self._index.add_file(image_id, file)
                self.images[image_id] = ImageRecord(name=escape_file_name(name), split=split, frame=frame)
            self.revision += 1

    def import_image(self, image: ImageRecord, content: Content, matched_ids: Container[str] = ()) -> str:
        """Store a dataset's image, and return its id. A user's labels of the same content are kept.

        Args:
            matched_ids: The ids of the dataset's earlier rows. A dataset's own duplicates stay separate.
        """
        with self._lock:
            equal_ids = [image_id for image_id in self.find_ids(content) if image_id not in matched_ids]
            equal_ids.sort(key=lambda image_id: self.images[image_id].name != image.name)
            image_id = equal_ids[0] if equal_ids else self._create_id(content)
            stored = self.images.get(image_id)
            if stored is None or stored.file is None:
                self._write_image(image_id, self._copy_file(image_id, image, content))
            elif image.confirmed and stored.state == "model" and not (stored.boxes or stored.edited):
                changes = {"file": stored.file, "revision": stored.revision + 1}
                self._write_image(image_id, image.model_copy(update=changes))
            return image_id

    def add_unreadable_image(self, image: ImageRecord, message: str) -> None:
        """List a dataset's image that cannot be decoded, without storing it."""
        with self._lock:
            image_id = compute_digest(os.fsencode(f"unreadable/{image.split}/{image.name}"))[:_ID_LENGTH]
            self._record_read_error(image_id, message)
            self.images[image_id] = ImageRecord(name=image.name, split=image.split)

    def edit_image(self, image_id: str, edit: Edit) -> None:
        """Apply a user's change. Nothing changes if it raises.

        Raises:
            ConflictError: If the edit is based on another revision.
            InputError: If the image is unreadable or a box is invalid.
            OSError: If the edit cannot be saved now.
        """
        with self._lock:
            if edit.id is not None and edit.id == self.images[image_id].last_edit_id:
                return
            self._ensure_copy(image_id)
            size = read_image_size(self.get_path(image_id))
            class_ids = {category.id for category in self.manifest.classes}
            self._write_image(image_id, apply_edit(self.images[image_id], edit, size, class_ids))
            self.read_errors.pop(image_id, None)

    def set_predicted(
        self, image_id: str, labels: Sequence[BoxLabel], threshold: float | None = None
    ) -> None:
        """Make an unconfirmed image model-labelled, by a model with `threshold`. The user's boxes are kept."""
        with self._lock:
            if not self.images[image_id].confirmed:
                self._ensure_copy(image_id)
                changes = {"predicted": tuple(labels), "predicted_threshold": threshold}
                self._write_image(image_id, self.images[image_id].model_copy(update=changes))

    def declare_classes(
        self, names: Sequence[str], preferred_ids: Sequence[int] = (), *, match_former_names: bool = True
    ) -> list[int]:
        with self._lock:
            manifest, class_ids = classes.declare_classes(
                self.manifest, names, preferred_ids, match_former_names=match_former_names
            )
            self.update_manifest(classes=manifest.classes)
            return class_ids

    def add_class(self, name: str) -> int:
        with self._lock:
            manifest, class_id = classes.add_class(self.manifest, name)
            self.update_manifest(classes=manifest.classes)
            return class_id

    def change_class(self, class_id: int, requested: ClassState, previous: ClassState | None = None) -> None:
        with self._lock:
            manifest = classes.change_class(self.manifest, class_id, requested, previous)
            self.update_manifest(classes=manifest.classes)

    def record_score(self, image_count: int, ap50: float) -> None:
        with self._lock:
            history = {size: score for size, score in self.manifest.history.items() if size < image_count}
            self.update_manifest(history=history | {image_count: round(ap50, 4)})

    def update_manifest(self, **changes: Any) -> None:
        with self._lock:
            manifest = self.manifest.model_copy(update=changes)
            if manifest != self.manifest:
                self._write_manifest(manifest)

    def _create_id(self, content: Content) -> str:
        """Derive an unused id from `content`, so that an edit queued before a restart finds its image."""
        image_id = compute_fingerprint(content)[:_ID_LENGTH]
        if image_id not in self.images:
            return image_id
        digest = compute_digest(content)[:_ID_LENGTH]
        candidates = chain([digest], (f"{digest}_{number}" for number in count(2)))
        return next(candidate for candidate in candidates if candidate not in self.images)

    def _record_read_error(self, image_id: str, message: str) -> None:
        with self._lock:
            self.read_errors[image_id] = escape_file_name(message)
            self.revision += 1

    def _record_file_name(self, image_id: str, file_name: str) -> None:
        if self.images[image_id].file != file_name:
            with self._lock, suppress(OSError):  # The next call tries again.
                self._write_image(image_id, self.images[image_id].model_copy(update={"file": file_name}))

    def _ensure_copy(self, image_id: str) -> None:
        if self.images[image_id].file:
            return
        file = self._index.files.get(image_id)
        if file is not None and not file.root.is_dir():  # Such as an unmounted drive: the page retries.
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(file.root))
        path = self.get_path(image_id)
        check_image(path)
        self.images[image_id] = self._copy_file(image_id, self.images[image_id], path)

    def _copy_file(self, image_id: str, image: ImageRecord, content: Content) -> ImageRecord:
        signature = get_signature(content) if isinstance(content, Path) else None
        data = content.read_bytes() if isinstance(content, Path) else content
        if image_id not in self._reserved_names:  # A failed write is retried under the same name.
            self._reserved_names[image_id] = self._choose_file_name(image.name, data)
        file_name = self._reserved_names[image_id]
        if not (self._image_directory / file_name).exists():
            write_file(self._image_directory / file_name, data)
        self._index_copy(image_id, file_name)
        return image.model_copy(update={"file": file_name, "source_signature": signature})

    def _choose_file_name(self, name: str, data: bytes) -> str:
        """Return a relative path that is free or already holds `data`, so that no user's file is replaced."""
        requested = PurePosixPath(name.replace("\\", "/").lstrip("/"))
        stem = "/".join(map(sanitize_stem, (*requested.parent.parts, requested.stem)))
        while True:
            file_name = self._file_names.allocate_name(stem, requested.suffix)
            path = self._image_directory / file_name
            if not os.path.lexists(path):
                return file_name
            if path.is_file() and not path.is_symlink() and path.read_bytes() == data:
                return file_name

    def _index_copy(self, image_id: str, file_name: str) -> None:
        file = ImageFile.from_path(self._image_directory / file_name, self._image_directory)
        self._index.add_file(image_id, file)

    def _write_image(self, image_id: str, image: ImageRecord) -> None:
        if not self._is_manifest_written:  # The manifest on disk may state an older version than this file's.
            self._write_manifest(self.manifest)
        text = image.model_dump_json(exclude_defaults=True)
        write_file(self.directory / LABELS_DIRECTORY / f"{image_id}.json", text + "\n")
        self.images[image_id] = image
        self.revision += 1

    def _write_manifest(self, manifest: ProjectManifest) -> None:
        text = manifest.model_dump_json(indent=2, exclude_defaults=True)
        write_file(self.directory / MANIFEST_NAME, text + "\n")
        self.manifest = manifest
        self._is_manifest_written = True
        self.revision += 1
