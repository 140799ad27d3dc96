"""The file listing of a dataset directory, and the restriction of image paths to it.

`convert` embeds and `publish` uploads every image that is read. Paths and symlinks in labels are therefore
confined to the dataset and to the user's `image_directories`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path, PurePath

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import ImageAnnotation
from cascade_hqp.data.lookup import FileIndex, have_same_content
from cascade_hqp.data.path_hints import IMAGE_DIRECTORY_PATTERN, normalize_path
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.project_manifest import MANIFEST_NAME, is_project
from cascade_hqp.data.splits import infer_split_from_directory
from cascade_hqp.io.images import IMAGE_SUFFIXES, find_files, find_images

IMAGE_DIRECTORY_HINT = "name their directory with --images DIR, or `images=` in Python"

ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")

_LABEL_DIRECTORY = re.compile(
    r"(?<![a-z])(ann|annot|annotation|label|labelme|labeltxt|xml|json|txt|csv|gt|coco|voc|yolo|cvat|config|cfg|meta)s?(?![a-z])"
)


class DatasetDirectory:
    """A cached listing of `root`, shared by the readers. `image_directories` come from `--images`."""

    def __init__(self, root: Path, image_directories: Sequence[Path] = ()) -> None:
        self.root = root
        self.image_directories = image_directories
        self._splits: dict[Path, str | None] = {}

    def list_files(self, *suffixes: str) -> list[Path]:
        return [file for suffix in suffixes for file in self._files_by_suffix.get(suffix, ())]

    @cached_property
    def local_images(self) -> list[Path]:
        """The images under `root` or, if it has none, in its sibling directories."""
        sibling_images = [image for sibling in self._sibling_directories for image in find_images(sibling)]
        return sibling_images or sorted(self.list_files(*IMAGE_SUFFIXES), key=str)

    @cached_property
    def image_index(self) -> FileIndex:
        """An index of every image that a label may refer to."""
        external_images = [image for directory in self.image_directories for image in find_images(directory)]
        # A symlink under `root` and its target in `image_directories` are one image.
        linked = {image.resolve() for image in self.local_images} if external_images else set()
        external_images = [
            image for image in dict.fromkeys(external_images) if not linked or image.resolve() not in linked
        ]
        bases = [
            self.root,
            *self.image_directories,
            *(sibling.parent for sibling in self._sibling_directories),
        ]
        return FileIndex([*self.local_images, *external_images], bases)

    @property
    def archive_hint(self) -> str:
        """A sentence about unextracted archives for an error message, or an empty string."""
        archives = [file.relative_to(self.root) for file in self.list_files(*ARCHIVE_SUFFIXES)]
        return f" Archives are not read: unpack {format_truncated_list(archives)} first." if archives else ""

    def find_images(
        self, references: Sequence[str], label_path: Path, split: str | None = None
    ) -> list[Path | None]:
        """Like `FileIndex.find_files`, but also resolves paths outside `root`, which `require_inside` rejects."""
        match = self.image_index.find_files(references, label_path, self.infer_split(label_path) or split)
        return [
            self._resolve_external_path(*pair, label_path) for pair in zip(references, match, strict=True)
        ]

    def require_images(
        self, references: Sequence[str], label_path: Path, split: str | None = None
    ) -> list[Path]:
        """Return the image of each reference in the file `label_path`.

        Raises:
            InputError: If one is missing.
        """
        match = self.find_images(references, label_path, split)
        missing = [name for name, image in zip(references, match, strict=True) if image is None]
        if missing:
            others = self.image_index.find_by_stem(missing[0])
            hint = (
                f" ({others[0]} has another directory or extension, so is not taken for it)" if others else ""
            )
            raise InputError(
                f"{label_path}: {len(missing)} of its {len(references)} images were not found: "
                f"{format_truncated_list(missing)}"
                f"{hint}. Put them in {self.root}, {IMAGE_DIRECTORY_HINT}, or remove their entries.{self.archive_hint}"
            )
        return [image for image in match if image]

    def resolve_sample_images(
        self, samples: Sequence[ImageAnnotation], label_path: Path, split: str | None
    ) -> None:
        """Replace each sample's `image`, a reference in the file `label_path`, with the path from `require_images`."""
        paths = self.require_images([sample.image for sample in samples], label_path, split)
        for sample, path in zip(samples, paths, strict=True):
            sample.image = path

    def find_image_for_label(self, label_file: Path, declared: str) -> Path | None:
        """Return the image with the stem of `label_file`, which refers to it as `declared`."""
        # Renaming or converting an image together with its label file leaves `declared` stale.
        path = PurePath(normalize_path(declared))
        is_current = label_file.stem.casefold() in (path.stem.casefold(), path.name.casefold())
        reference = declared if is_current else label_file.stem + path.suffix
        match = self.image_index.find_file(
            reference, label_file, self.infer_split(label_file), any_suffix=True
        )
        return self._resolve_external_path(reference, match, label_file)

    def is_allowed_path(self, path: Path) -> bool:
        """Whether the real path of `path` is under `root` or `image_directories`."""
        return (os.path.realpath(path) + os.sep).startswith(self._allowed_prefixes)

    def require_inside(self, files: Iterable[Path], source: object) -> None:
        """Raise `InputError` if any of `files`, which `source` refers to, resolves outside the dataset."""
        resolve_directory = lru_cache(maxsize=None)(os.path.realpath)
        outside = []
        for file in files:
            if file.is_symlink():
                real_path = os.path.realpath(file)
            else:
                real_path = f"{resolve_directory(file.parent)}{os.sep}{file.name}"
            if not real_path.startswith(self._allowed_prefixes):
                outside.append(Path(real_path))
        if outside:
            directories = sorted({file.parent for file in outside})
            raise InputError(
                f"{source} leads to {len(outside)} files outside the dataset, by path or by link: "
                f"{format_truncated_list(outside)}. If they belong to it, {IMAGE_DIRECTORY_HINT} (they are in "
                f"{format_truncated_list(directories)}). Otherwise remove them from it."
            )

    def infer_split(self, file: Path) -> str | None:
        """Return the split named by the directories between `root` and `file`."""
        parent = file.parent
        if parent not in self._splits:
            base = next(
                (path.parent for path in self.image_directories if file.is_relative_to(path)), self.root
            )
            base = self.root if file.is_relative_to(self.root) else base
            self._splits[parent] = (
                infer_split_from_directory(PurePath(os.path.relpath(parent, base))) or self._root_split
            )
        return self._splits[parent]

    def _resolve_external_path(self, reference: str, match: Path | None, label_path: Path) -> Path | None:
        """Return the target of an absolute or `..` reference, unless `match` is a copy of it."""
        is_absolute = reference.startswith("/") or reference[1:2] == ":"
        if not is_absolute and ".." not in reference:
            return match
        declared = Path(os.path.normpath(label_path.parent / reference.replace("\\", "/")))
        if declared == match or not os.path.isfile(declared):  # noqa: PTH113 - `Path` raises on over-long names.
            return match
        if not match or self.is_allowed_path(declared):
            return declared
        # A copied dataset still contains the absolute paths of the original.
        is_moved = is_absolute and match.parent.name == declared.parent.name
        return match if is_moved or have_same_content(match, declared) else declared

    @cached_property
    def _files_by_suffix(self) -> dict[str, list[Path]]:
        files = find_files(self.root)
        # A `teach` project contains copies of the images, and is a separate dataset.
        projects = tuple(
            f"{f.parent}{os.sep}" for f in files if f.name == MANIFEST_NAME and is_project(f.parent)
        )
        groups = defaultdict(list)
        for file in files:
            if not str(file).startswith(projects):
                groups[file.suffix.lower()].append(file)
        return groups

    @cached_property
    def _sibling_directories(self) -> list[Path]:
        """The sibling directories with images, if `root` is only a part of a dataset, such as `annotations`."""
        if self.image_directories or self.list_files(*IMAGE_SUFFIXES):
            return []
        candidates = [self.root]
        if infer_split_from_directory(PurePath(self.root.name)):
            candidates.append(self.root.parent)
        for candidate in candidates:
            if candidate.parent == Path.home():
                break
            # TensorFlow's tutorials keep `data/train_labels.csv` beside `images`.
            is_table_directory = candidate.name.lower() == "data" and self.list_files(".csv", ".tsv", ".json")
            holds_labels = is_table_directory or _LABEL_DIRECTORY.search(candidate.name.lower())
            has_config = self.list_files(".yaml", ".yml")  # Its paths may be like `../train/images`.
            siblings = [
                path
                for path in (sorted(candidate.parent.iterdir()) if holds_labels or has_config else ())
                if infer_split_from_directory(PurePath(path.name))
                or (holds_labels and IMAGE_DIRECTORY_PATTERN.fullmatch(path.name))
                or (candidate.name, path.name) == ("label_2", "image_2")  # KITTI
            ]
            if any(map(find_images, siblings)):
                return siblings
        return []

    @cached_property
    def _allowed_prefixes(self) -> tuple[str, ...]:
        allowed_directories = [path.resolve() for path in (self.root, *self.image_directories)]
        allowed_directories += [path.parent.resolve() / path.name for path in self._sibling_directories]
        # In the Hub's cache, every file of a snapshot is a symlink into `blobs`.
        allowed_directories += [
            path.with_name("blobs") for path in allowed_directories[0].parents if path.name == "snapshots"
        ]
        return tuple(str(path).rstrip(os.sep) + os.sep for path in allowed_directories)

    @cached_property
    def _root_split(self) -> str | None:
        """The split in the name of `root`, but only if a sibling is a train split: `~/test` may hold anything."""
        split = infer_split_from_directory(PurePath(self.root.name))
        if split is None:
            return None
        sibling_splits = {
            infer_split_from_directory(PurePath(path.name)) for path in self.root.parent.iterdir()
        }
        return split if "train" in sibling_splits else None
