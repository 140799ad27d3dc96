"""Copying a dataset's images in formats and orientations that other tools decode consistently."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from datasets import Dataset
from tqdm.auto import tqdm

from cascade_hqp.data.schema import iterate_undecoded_rows
from cascade_hqp.io.images import IMAGE_SUFFIXES, load_image, read_header
from cascade_hqp.io.output_names import UniqueNameAllocator, sanitize_stem

# What both Pillow and OpenCV decode without a plugin.
_PORTABLE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
_LOSSY_SUFFIXES = frozenset({".avif", ".heic", ".heif", ".jpg"})
_JPEG_QUALITY = 95


def copy_images(
    dataset: Dataset, output_directory: Path, stems: UniqueNameAllocator
) -> Iterator[tuple[dict[str, Any], Path]]:
    """Write each row's image under a stem that is unique in `stems`, and yield the row and the new path."""
    output_directory.mkdir(parents=True, exist_ok=True)
    rows = tqdm(iterate_undecoded_rows(dataset), "Writing", len(dataset), leave=False, disable=None, delay=2)
    for row in rows:
        name = PurePosixPath(row["file_name"].replace("\\", "/"))
        stem = name.stem if name.suffix.lower() in IMAGE_SUFFIXES else name.name
        base_path = output_directory / stems.allocate_name(sanitize_stem(stem))
        yield row, _write_image(row["image"], base_path, name.suffix)


def _write_image(cell: Mapping[str, Any], base_path: Path, declared_suffix: str) -> Path:
    """Copy the file's bytes, or re-encode it if it has an EXIF orientation or an uncommon format.

    Tools disagree on EXIF orientation: OpenCV applies it, while Pillow and torchvision do not.
    """
    header = read_header(cell)
    if header.orientation != 1 or header.suffix not in _PORTABLE_SUFFIXES:
        if header.suffix in _LOSSY_SUFFIXES:
            path = Path(f"{base_path}.jpg")
            load_image(cell).save(path, quality=_JPEG_QUALITY, subsampling=0)
        else:
            path = Path(f"{base_path}.png")
            load_image(cell).save(path)
        return path
    suffix = declared_suffix if declared_suffix.lower() in _PORTABLE_SUFFIXES else header.suffix
    path = Path(f"{base_path}{suffix}")
    if cell["bytes"]:
        path.write_bytes(cell["bytes"])
    else:
        shutil.copyfile(cell["path"], path)
    return path
