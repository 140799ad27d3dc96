"""`label_sources.json`, which states for each image of a download whether a person confirmed it.

The formats mark a model's boxes with scores, which say nothing of an image that has no such box.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import IMAGES_DIRECTORY, FrozenModel, ImageRecord
from cascade_hqp.io.images import find_images
from cascade_hqp.teach.image_files import compute_digest

FILE_NAME = "label_sources.json"


class LabelSource(FrozenModel):
    """Whether a person confirmed an image and, if not, the threshold of the model that labelled it."""

    confirmed: bool
    score_threshold: float | None = None


_DOCUMENT = TypeAdapter(dict[str, LabelSource])


def write_label_sources(
    export_directory: Path, project_directory: Path, images: Iterable[ImageRecord]
) -> None:
    """Write an entry for each image file in `export_directory`, which is an export of `images`."""
    images_by_digest = defaultdict(list)
    for image in images:
        images_by_digest[compute_digest(project_directory / IMAGES_DIRECTORY / str(image.file))].append(image)
    sources = {}
    for path in find_images(export_directory):
        # The writers rename files, so the name only decides between duplicates.
        duplicates = images_by_digest[compute_digest(path)]
        image = min(duplicates, key=lambda image: Path(str(image.file)).stem != path.stem)
        threshold = None if image.confirmed else image.predicted_threshold
        sources[path.relative_to(export_directory).as_posix()] = LabelSource(
            confirmed=image.confirmed, score_threshold=threshold
        )
    (export_directory / FILE_NAME).write_bytes(_DOCUMENT.dump_json(sources, indent=1, exclude_none=True))


def read_label_sources(source: Path) -> dict[Path, LabelSource]:
    """Return the entries, by resolved image path, of the download that `source` is or is a part of."""
    candidates = (directory / FILE_NAME for directory in (source, *source.parents[:2]))
    file = next(filter(Path.is_file, candidates), None)
    if file is None:
        return {}
    try:
        sources = _DOCUMENT.validate_json(file.read_bytes())
    except ValidationError as error:
        raise InputError(f"{file}: {error.errors()[0]['msg']}. Restore it, or delete it.") from error
    return {(file.parent / name).resolve(): entry for name, entry in sources.items()}
