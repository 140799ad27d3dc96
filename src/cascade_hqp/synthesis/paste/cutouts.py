"""Loading of object images as cut-outs, with SAM segmentation for those without transparency."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.file_names import escape_file_name
from cascade_hqp.io.images import load_image
from cascade_hqp.io.sources import find_input_images
from cascade_hqp.synthesis.paste.scenes import MIN_OPAQUE_ALPHA

# `(image, box_xyxy)` to a boolean `(H, W)` mask, as `SamProposer.segment_box` does.
SegmentFunction = Callable[[Image.Image, torch.Tensor], torch.Tensor]

_MARGINS = (0.08, 0.16, 0.25)
_SUFFICIENT_CONTRAST = 0.6
_MIN_COMPONENT_FRACTION = 0.02  # As a fraction of the mask's area.


def find_object_images(directory: Path) -> dict[str, list[Path]]:
    """Group the images in `directory` by class: the subdirectory name, or the stem of a top-level file."""
    classes: dict[str, list[Path]] = {}
    for path in find_input_images(directory):
        first, *subpath = path.relative_to(directory).parts
        classes.setdefault(escape_file_name(first if subpath else path.stem), []).append(path)
    for entry in directory.iterdir():
        name = escape_file_name(entry.name)
        if entry.is_dir() and name not in (*classes, "__MACOSX") and not name.startswith("."):
            raise InputError(
                f"{entry} holds no images. Add a JPEG or PNG of this class, or remove the directory."
            )
    return classes


def read_cutout(source: Path | Image.Image, longest_side: int, segment: SegmentFunction) -> Image.Image:
    """Return the object in `source` as a trimmed RGBA image, no larger than `longest_side`."""
    image = load_image(source, keep_alpha=True)
    if np.asarray(image.getchannel("A")).min() >= MIN_OPAQUE_ALPHA:
        image.thumbnail((2 * longest_side, 2 * longest_side))
        image = apply_mask(image, _segment_central_object(image.convert("RGB"), segment))
    bounding_box = image.getchannel("A").point(lambda alpha: alpha >= MIN_OPAQUE_ALPHA).getbbox()
    if bounding_box is None:
        name = source if isinstance(source, Path) else "A cut-out"
        raise InputError(f"{name} shows no object. Crop it around one, or make only its background clear.")
    image = image.crop(bounding_box)
    image.thumbnail((longest_side, longest_side))
    return image


def apply_mask(image: Image.Image, mask: torch.Tensor) -> Image.Image:
    """Return `image` as RGBA, opaque on the boolean `(H, W)` `mask` without small components and holes."""
    foreground = mask.numpy(force=True)
    min_area = _MIN_COMPONENT_FRACTION * foreground.sum()
    # A small component far from the object would enlarge its bounding box.
    foreground = _remove_small_components(foreground, min_area)
    foreground = ndimage.binary_fill_holes(foreground) & ~_remove_small_components(~foreground, min_area)
    cutout = image.convert("RGBA")
    cutout.putalpha(Image.fromarray(foreground).convert("L"))
    return cutout


def _segment_central_object(image: Image.Image, segment: SegmentFunction) -> torch.Tensor:
    """Return the mask of the object at the center of `image`; it is empty if SAM finds only background.

    SAM segments the background when the box prompt covers the whole image. So the image is padded, and the
    box shrinks until the mask covers more of the center than of the corners.
    """
    pad = max(image.size) // 4 + 1
    size = torch.tensor(image.size * 2)
    padded = Image.fromarray(np.pad(np.asarray(image), ((pad, pad), (pad, pad), (0, 0)), mode="edge"))
    best_mask = torch.zeros(image.height, image.width, dtype=torch.bool)
    best_contrast = 0.0
    for margin in _MARGINS:
        box = pad + size * torch.tensor([margin, margin, 1 - margin, 1 - margin])
        mask = segment(padded, box)[pad:-pad, pad:-pad]
        cell_means = torch.nn.functional.adaptive_avg_pool2d(mask[None].float(), 3)[0]
        contrast = float(cell_means[1, 1] - cell_means[::2, ::2].mean())
        if contrast >= best_contrast:
            best_mask, best_contrast = mask, contrast
        if contrast >= _SUFFICIENT_CONTRAST:
            break
    return best_mask


def _remove_small_components(mask: np.ndarray, min_area: float) -> np.ndarray:
    components, _ = ndimage.label(mask)
    return mask & (np.bincount(components.ravel()) >= min_area)[components]
