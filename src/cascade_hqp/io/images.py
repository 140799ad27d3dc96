"""Finding and decoding images. Every other module opens images through this one."""

import hashlib
import io
import os
import struct
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from pillow_heif import register_heif_opener

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.bit_depth import convert_image_to_uint8, convert_pixels_to_uint8
from cascade_hqp.io.color import convert_to_srgb
from cascade_hqp.io.jpeg import read_jpeg_chunk
from cascade_hqp.io.tiff import TIFF_SIGNATURES, open_tiff

if TYPE_CHECKING:
    from torch import Tensor

# The plugin applies the orientation while decoding. With thumbnails enabled, `draft` would decode one of them.
register_heif_opener(thumbnails=False)

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo"}
    | {".apng", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
MAX_PIXELS = 250_000_000
WORKING_SIZE = 2048

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PIXEL_METADATA_KEYS = ("transparency", "icc_profile", "nclx_profile")
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_DECODING_ERRORS = (OSError, EOFError, RuntimeError, SyntaxError, ValueError, struct.error)
_pillow_limit_lock = threading.Lock()


@dataclass(frozen=True)
class LoadedImage:
    """An upright RGB `image`, perhaps reduced, with the `width` and `height` that boxes refer to."""

    image: Image.Image
    width: int
    height: int


class ImageHeader(NamedTuple):
    """An image's upright size, the EXIF orientation (1 to 8) of its pixels, and its format's suffix."""

    width: int
    height: int
    orientation: int
    suffix: str


# The mapping is an undecoded `datasets.Image` cell: `{"bytes": ..., "path": ...}`.
type ImageSource = (
    str | os.PathLike[str] | bytes | Mapping[str, Any] | Image.Image | np.ndarray | Tensor | LoadedImage
)


def load_image(source: ImageSource, *, keep_alpha: bool = False) -> Image.Image:
    """Return `source` upright, at full size, as 8-bit sRGB (on white if transparent) or RGBA.

    Arrays and tensors are RGB or gray, channels first or last, as integers or as floats in `[0, 1]`.
    Deeper images are scaled by `convert_pixels_to_uint8`. Of a file with several frames, this is the first.

    Raises:
        InputError: If the file is missing, damaged or larger than `MAX_PIXELS`.
    """
    with open_image(source) as image:
        return _convert_to_rgb(convert_to_srgb(_apply_orientation(image)), keep_alpha=keep_alpha)


def load_reduced_image(source: ImageSource, min_size: int = WORKING_SIZE) -> LoadedImage:
    """Open `source` for a model: like `load_image`, but reduced towards `WORKING_SIZE` if far larger.

    A JPEG file is also decoded at 1/2, 1/4 or 1/8 scale, if that divides both its sides exactly and leaves the
    longer side at least `min_size` pixels.
    """
    if isinstance(source, LoadedImage):
        return source
    with open_image(source) as image:
        width, height = _get_header(image)[:2]
        factor = max(max(image.size) // WORKING_SIZE, _select_exact_jpeg_scale(image.size, min_size))
        is_opened_here = image is not source  # An `Image` from the caller is neither modified nor retained.
        if factor > 1 and is_opened_here:
            image.draft(None, (max(image.width // factor, 1), max(image.height // factor, 1)))
        if is_opened_here and image.format == "JPEG" and _get_orientation(image) == 1:
            image.load()  # A copy would take over half as long as decoding.
        else:
            image = _apply_orientation(image)
        upright = _convert_to_rgb(convert_to_srgb(image), keep_alpha=False)
    factor = max(upright.size) // WORKING_SIZE
    return LoadedImage(upright.reduce(factor) if factor > 1 else upright, width, height)


def _select_exact_jpeg_scale(size: tuple[int, int], min_size: int) -> int:
    for scale in (8, 4, 2):
        if size[0] % scale == 0 and size[1] % scale == 0 and max(size) // scale >= min_size:
            return scale
    return 1


def to_image_list(images: Any) -> list[ImageSource]:
    """Return a list of images, a four-dimensional array of them, or a single image, as a list."""
    return list(images) if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4 else [images]


def load_reduced_images(images: Any) -> list[LoadedImage]:
    return [load_reduced_image(source) for source in to_image_list(images)]


def read_image_size(source: ImageSource) -> tuple[int, int]:
    """Return the upright `(width, height)` from the header alone."""
    if isinstance(source, LoadedImage):
        return source.width, source.height
    return read_header(source)[:2]


def read_header(source: ImageSource) -> ImageHeader:
    """Return the size and orientation without decoding any pixels."""
    with open_image(source) as image:
        return _get_header(image)


def check_image(source: ImageSource) -> None:
    """Raise `InputError` unless all of `source` can be decoded. JPEGs are decoded at reduced size."""
    with open_image(source) as image:
        if image is not source:
            image.draft("L", (1, 1))
        image.load()


def compute_pixel_digest(source: ImageSource) -> str:
    """Identify an image by its pixels, whatever its name and metadata. It raises like `check_image`.

    The color profile is metadata too, and is not applied: checkpoints store these digests.
    """
    with open_image(source) as image:
        if image is not source:
            image.draft(None, (1, 1))  # A JPEG's block averages identify it, and decode several times faster.
        pixels = _convert_to_rgb(_apply_orientation(image), keep_alpha=False)
    return hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).hexdigest()[:16]


def read_software_tag(source: ImageSource) -> str | None:
    """Return the program that wrote the image, if its EXIF names one."""
    with open_image(source) as image:
        return _get_exif_tag(image, ExifTags.Base.Software)


def find_images(directory: Path) -> list[Path]:
    """List the images among `find_files(directory)`."""
    return [path for path in find_files(directory) if path.suffix.lower() in IMAGE_SUFFIXES]


def find_files(directory: Path) -> list[Path]:
    """List the files below `directory` in a stable order, following links and leaving out hidden names."""
    return list(_walk_directory(directory, frozenset())) if directory.is_dir() else []


def _walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real_path = directory.resolve()
    if real_path in ancestors or not os.access(directory, os.R_OK):  # A symlink cycle, or `lost+found`.
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES:
            continue
        if entry.is_dir():
            yield from _walk_directory(directory / entry.name, ancestors | {real_path})
        else:
            yield directory / entry.name


@contextmanager
def open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Yield `source` undecoded, and name it in any error that decoding raises."""
    if isinstance(source, LoadedImage):
        source = source.image
    if hasattr(source, "ndim"):
        source = _convert_array(source)
    name: object = getattr(source, "filename", None) or "image"
    if isinstance(source, Mapping):
        name = source.get("path") or name
        source = source.get("bytes") or source.get("path") or b""
    elif isinstance(source, str | os.PathLike):
        name = source
    try:
        if isinstance(source, Image.Image):
            if not _is_undecoded_tiff(source):
                yield source
                return
            source.fp.seek(0)  # type: ignore[attr-defined]
            source = source.fp.read()  # type: ignore[attr-defined]
        with (
            io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as stream,
            _open_stream(stream, str(name)) as image,
        ):
            check_pixel_count(image, name)
            if image.format == "EPS":  # Decoding would run the file as a program, in Ghostscript.
                raise ValueError("it is PostScript")
            yield image
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(
            f"{name}: cannot read this image (damaged, or not in a known format). Replace or remove it."
        ) from error
    except (*_DECODING_ERRORS, Image.DecompressionBombError) as error:
        raise InputError(f"{name}: cannot read this image ({error}). Replace or remove it.") from error


def check_pixel_count(image: Image.Image, name: object) -> None:
    """Raise `InputError` if `image` has more than `MAX_PIXELS`."""
    if image.width * image.height > MAX_PIXELS:
        raise InputError(
            f"{name}: {image.width} x {image.height} is over the limit of "
            f"{MAX_PIXELS // 10**6} megapixels. Reduce the image or cut it into tiles."
        )


def _is_undecoded_tiff(image: Image.Image) -> bool:
    """Whether the caller has only opened this TIFF with Pillow, so that it can be read like its file."""
    has_pending_data = getattr(image, "tile", None) and getattr(image, "fp", None)
    return image.format == "TIFF" and bool(has_pending_data) and image.tell() == 0


def _open_stream(stream: IO[bytes], filename: str) -> AbstractContextManager[Image.Image]:
    signature = stream.read(4)
    stream.seek(0)
    if signature in TIFF_SIGNATURES:
        return open_tiff(stream, filename)
    image = _open_without_limit(stream)
    if image.format == "JPEG":
        image.load_read = partial(read_jpeg_chunk, stream)  # type: ignore[attr-defined]
    return image


def _open_without_limit(file: Any) -> Image.Image:
    # Pillow's limit is a global, and is below the size of 200-megapixel phone images.
    with _pillow_limit_lock:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            return Image.open(file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _convert_array(source: Any) -> Image.Image:
    if hasattr(source, "is_floating_point"):  # A tensor. `isinstance` would require importing PyTorch.
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    if source.ndim == 3 and source.shape[0] in (1, 3, 4) and source.shape[2] not in (1, 3, 4):
        source = source.transpose(1, 2, 0)
    if source.ndim not in (2, 3) or (source.ndim == 3 and source.shape[2] > 4) or not source.size:
        raise InputError(f"Expected an image of shape (H, W), (H, W, C) or (C, H, W), got {source.shape}.")
    if source.shape[2:] == (1,):
        source = source[..., 0]
    if source.dtype == np.uint16 or (source.ndim == 2 and source.dtype != np.uint8):
        source = convert_pixels_to_uint8(source)
    elif source.dtype != np.uint8:
        source = source * (255.0 if source.dtype.kind in "fb" and source.max() <= 1 else 1)
        if not 0 <= source.min() <= source.max() <= 255:
            raise InputError("Pixel values must lie in [0, 1] or [0, 255]. Pass the image unnormalised.")
        source = source.round().astype(np.uint8)
    return Image.fromarray(source)


def _get_header(image: Image.Image) -> ImageHeader:
    orientation = _get_orientation(image)
    width, height = image.size[::-1] if orientation >= 5 else image.size
    suffix = ".jpg" if image.format in ("JPEG", "MPO") else f".{(image.format or 'png').lower()}"
    return ImageHeader(width, height, orientation, suffix)


def _get_orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # These are decoded upright.
        return 1
    orientation = _get_exif_tag(image, ExifTags.Base.Orientation)
    return int(orientation) if orientation in _EXIF_TRANSPOSES else 1


def _get_exif_tag(image: Image.Image, tag: int) -> Any:
    try:  # The PNG class's own `getexif` decodes the whole file.
        return Image.Image.getexif(image).get(tag)
    except (SyntaxError, ValueError, struct.error):  # Like viewers, ignore corrupt EXIF.
        return None


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Return an upright 8-bit copy. Unlike `exif_transpose`, its size always agrees with `_get_header`."""
    orientation = _get_orientation(image)
    image = convert_image_to_uint8(image)
    upright = (
        image.transpose(_EXIF_TRANSPOSES[orientation]) if orientation in _EXIF_TRANSPOSES else image.copy()
    )
    # Drop EXIF, so that the orientation cannot be applied twice.
    upright.info = {key: upright.info[key] for key in _PIXEL_METADATA_KEYS if key in upright.info}
    return upright


def _convert_to_rgb(image: Image.Image, *, keep_alpha: bool) -> Image.Image:
    if keep_alpha:
        return image.convert("RGBA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
