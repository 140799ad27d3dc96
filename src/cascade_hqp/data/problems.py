"""The entries of the `label_problems` column, and batch validation of image files."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from datasets import Dataset
from tqdm.auto import tqdm

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.schema import iterate_undecoded_rows
from cascade_hqp.io.images import ImageHeader, ImageSource, check_image, read_header

NO_AREA = "boxes with no area, dropped"
OUTSIDE_IMAGE = "boxes outside the image, dropped"
SWAPPED_CORNERS = "boxes with swapped corners, repaired"
CLIPPED_TO_IMAGE = "boxes over the image's edge, clipped"
WRONG_SIZE = "images whose stated size is wrong, real size used"
IGNORED_EXIF_ROTATION = "images labelled without their EXIF rotation, boxes turned upright"
NOT_A_BOX = "points, lines and tags, which have no box, left out"
NO_CLASS = "regions without a class, left out"
BACKGROUND_REGION = "regions labelled as background, left out"
MULTIPLE_ANNOTATIONS = "images annotated more than once, the ground truth or else the latest used"


def label_problems(dataset: Dataset) -> dict[str, int]:
    """Count the entries of the `label_problems` column: what the reader repaired or dropped."""
    if "label_problems" not in dataset.column_names:
        return {}
    cells = dataset.with_format(None)["label_problems"][:]
    return dict(Counter(problem for cell in cells for problem in cell or ()))


def check_images(dataset: Dataset) -> None:
    """Decode every image, so that a damaged file stops a run at its start.

    Raises:
        InputError: Naming the files that are missing, truncated or unreadable.
    """
    _read_all_images(check_image, iterate_image_cells(dataset), len(dataset), "Checking images")


def read_headers(images: Iterable[ImageSource], count: int) -> list[ImageHeader]:
    """Return the header of each of the `count` images, or raise an `InputError` that lists the unreadable ones."""
    return _read_all_images(read_header, images, count, "Reading image sizes")


def iterate_image_cells(dataset: Dataset) -> Iterator[dict[str, Any]]:
    """Yield the undecoded image cells, with `file_name` as the fallback `path` for error messages."""
    for row in iterate_undecoded_rows(dataset.select_columns(["image", "file_name"])):
        cell = row["image"] or {}
        yield {"bytes": cell.get("bytes"), "path": cell.get("path") or row["file_name"]}


def _read_all_images[T](
    read: Callable[[ImageSource], T], images: Iterable[ImageSource], count: int, task: str
) -> list[T]:
    results, failures = [], []
    for image in tqdm(images, task, count, leave=False, disable=None, delay=2):
        try:
            results.append(read(image))
        except InputError as error:
            failures.append(str(error))
    if failures:
        listing = format_truncated_list(failures, limit=20, separator="\n")
        raise InputError(f"{len(failures)} of {count} images cannot be read:\n{listing}")
    return results


def format_truncated_list(items: Sequence[object], *, limit: int = 3, separator: str = ", ") -> str:
    """List the first few `items` for a message."""
    more = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join([*map(str, items[:limit]), *more])
