"""Square training examples composed of random crops of several images, with pasted cut-outs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from cascade_hqp.processing.padding import NO_OBJECT
from cascade_hqp.structures.boxes import xyxy_to_cxcywh
from cascade_hqp.structures.views import Window

# An object of which a smaller fraction is visible becomes an ignore region.
_MIN_VISIBLE_FRACTION = 0.35
_MIN_BOX_SIZE = 2.0
_MAX_PASTE_OCCLUSION = 0.2
_LUMA = np.array([0.299, 0.587, 0.114])

# The columns of an array of objects.
BOX = slice(0, 4)
LABEL, WEIGHT, IS_IGNORED = 4, 5, 6


@dataclass(frozen=True)
class SourceImage:
    """An image with its objects.

    Attributes:
        objects: `(N, 7)`: `xyxy` in pixels of `image`, the label, the weight of its target score, and 1 for
            an ignore region.
        scale: The model's input pixels for each pixel of `image`.
    """

    image: Image.Image
    objects: np.ndarray
    scale: float = 1.0


@dataclass(frozen=True)
class Cutout:
    """One object as an RGBA image, at the model's input scale."""

    image: Image.Image
    label: int


@dataclass(frozen=True)
class MosaicSettings:
    """How examples vary.

    Attributes:
        crop_size: The width and height of an example.
        mosaic_probability: How often an example is made of four images rather than one.
        plain_fraction: The last part of the examples, which has no mosaics and no cut-outs.
        scale_range: The least and the greatest factor on an image's input scale.
        aspect_jitter: The greatest factor on an image's aspect ratio.
        color_jitter: The greatest relative change of brightness, contrast and saturation.
        object_crop_probability: How often a crop is moved to contain a random object.
        max_paste_count: The most cut-outs in an example.
    """

    crop_size: int = 384
    mosaic_probability: float = 0.7
    plain_fraction: float = 0.15
    scale_range: tuple[float, float] = (0.6, 1.5)
    aspect_jitter: float = 1.2
    color_jitter: float = 0.35
    horizontal_flip: bool = True
    object_crop_probability: float = 0.6
    max_paste_count: int = 4


class MosaicDataset(Dataset):
    """`length` examples, each decided by its index and `seed` alone, so that a resumed run sees the same ones.

    Args:
        probabilities: How often each of `images` is drawn. By default all are equally likely.
    """

    def __init__(
        self,
        images: Sequence[SourceImage],
        length: int,
        settings: MosaicSettings,
        *,
        probabilities: np.ndarray | None = None,
        cutouts: Sequence[Cutout] = (),
        seed: int = 0,
    ) -> None:
        self.images, self.length, self.settings, self.seed = images, length, settings, seed
        weights = np.ones(len(images)) if probabilities is None else probabilities
        self._cumulative_weights = np.cumsum(weights)
        labels = sorted({cutout.label for cutout in cutouts})
        self._cutouts_by_class = [[x for x in cutouts if x.label == label] for label in labels]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Any]:
        random, settings = np.random.default_rng([self.seed, index]), self.settings
        size = settings.crop_size
        is_plain = index >= (1 - settings.plain_fraction) * self.length
        windows = [(0, 0, size, size)]
        if not is_plain and random.random() < settings.mosaic_probability:
            x, y = random.integers(size // 4, size * 3 // 4, 2).tolist()
            windows = [(0, 0, x, y), (x, 0, size, y), (0, y, x, size), (x, y, size, size)]
        # Runtimes pad their input with black or with gray.
        canvas = Image.new("RGB", (size, size), (114, 114, 114) if random.random() < 0.5 else (0, 0, 0))
        objects = np.concatenate([self._draw_crop(canvas, window, random) for window in windows])
        if self._cutouts_by_class and not is_plain:
            for _ in range(random.integers(settings.max_paste_count + 1)):
                objects = self._paste_cutout(canvas, objects, random)
        pixel_values = torch.from_numpy(np.array(canvas)).permute(2, 0, 1)
        return {"pixel_values": pixel_values, "labels": _encode_objects(objects, size)}

    def _draw_crop(self, canvas: Image.Image, window: Window, random: np.random.Generator) -> np.ndarray:
        """Fill `window` of the canvas from a random image, and return its objects in the canvas's pixels."""
        draw = random.random() * self._cumulative_weights[-1]
        source = self.images[int(np.searchsorted(self._cumulative_weights, draw, side="right"))]
        scales = source.scale * self._sample_scales(random)
        scaled_size = np.maximum(np.multiply(source.image.size, scales).astype(int), 1)
        scales = scaled_size / source.image.size
        objects = source.objects.copy()
        objects[:, BOX] *= np.tile(scales, 2)

        window_size = np.subtract(window[2:], window[:2])
        crop_size = np.minimum(scaled_size, window_size)
        origin = self._sample_origin(objects, scaled_size, crop_size, random)
        region = np.concatenate(
            [origin / scales, np.minimum((origin + crop_size) / scales, source.image.size)]
        )
        crop = source.image.resize(
            tuple(crop_size.tolist()), Image.Resampling.BILINEAR, tuple(region.tolist())
        )
        objects = _clip_objects(objects, origin, crop_size)
        if self.settings.horizontal_flip and random.random() < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            objects[:, [0, 2]] = crop_size[0] - objects[:, [2, 0]]

        position = window[:2] + random.integers(window_size - crop_size + 1)
        canvas.paste(self._jitter_color(crop, random), tuple(position.tolist()))
        objects[:, BOX] += np.tile(position, 2)
        return objects

    def _sample_scales(self, random: np.random.Generator) -> np.ndarray:
        """Return a horizontal and a vertical factor."""
        low, high = self.settings.scale_range
        scale = math.exp(random.uniform(math.log(low), math.log(high)))
        stretch = self.settings.aspect_jitter ** random.uniform(-0.5, 0.5)
        return np.array([scale * stretch, scale / stretch])

    def _sample_origin(
        self, objects: np.ndarray, image_size: np.ndarray, crop_size: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """Return a crop's top left corner. Rare classes are chosen to be in the crop as often as common ones."""
        objects = objects[objects[:, IS_IGNORED] == 0]
        if not len(objects) or random.random() >= self.settings.object_crop_probability:
            return random.integers(image_size - crop_size + 1)
        labels = np.unique(objects[:, LABEL])
        objects = objects[objects[:, LABEL] == labels[random.integers(len(labels))]]
        box = objects[random.integers(len(objects)), BOX]
        origin = box[:2] + random.random(2) * (box[2:] - crop_size - box[:2])
        return origin.clip(0, image_size - crop_size).astype(int)

    def _jitter_color(self, image: Image.Image, random: np.random.Generator) -> Image.Image:
        """Change brightness, contrast, saturation and white balance with one affine color matrix."""
        strength = self.settings.color_jitter
        brightness, contrast, saturation = 1 + random.uniform(-strength, strength, 3)
        gains = brightness * (1 + random.uniform(-strength, strength, (3, 1)) / 5)
        mixing = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
        matrix = gains * np.column_stack([mixing, np.full(3, 114 * (1 - contrast))])
        return image.convert("RGB", tuple(matrix.ravel().tolist()))

    def _paste_cutout(
        self, canvas: Image.Image, objects: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """Paste a cut-out of a random class unless it would hide an object, and return all objects."""
        cutouts = self._cutouts_by_class[random.integers(len(self._cutouts_by_class))]
        cutout = cutouts[random.integers(len(cutouts))]
        size = np.multiply(cutout.image.size, self._sample_scales(random)).round().astype(int)
        if size.min() < _MIN_BOX_SIZE or size.max() >= self.settings.crop_size:
            return objects
        position = random.integers(self.settings.crop_size - size + 1)
        hidden_fractions = _compute_areas(_clip_boxes(objects[:, BOX], position, size)) / _compute_areas(
            objects
        )
        if (hidden_fractions > _MAX_PASTE_OCCLUSION).any():
            return objects
        image = cutout.image.resize(tuple(size.tolist()), Image.Resampling.BILINEAR)
        if self.settings.horizontal_flip and random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        canvas.paste(self._jitter_color(image.convert("RGB"), random), tuple(position.tolist()), image)
        return np.vstack([objects, [*position, *(position + size), cutout.label, 1, 0]])


def _clip_objects(objects: np.ndarray, origin: np.ndarray, crop_size: np.ndarray) -> np.ndarray:
    """Return the objects that a crop shows, in its pixels."""
    clipped = objects.copy()
    clipped[:, BOX] = _clip_boxes(objects[:, BOX], origin, crop_size)
    clipped[_compute_areas(clipped) < _MIN_VISIBLE_FRACTION * _compute_areas(objects), IS_IGNORED] = 1
    return clipped[(clipped[:, 2:4] - clipped[:, :2]).min(1) >= _MIN_BOX_SIZE]


def _clip_boxes(boxes_xyxy: np.ndarray, origin: np.ndarray, size: np.ndarray) -> np.ndarray:
    return (boxes_xyxy - np.tile(origin, 2)).clip(0, np.tile(size, 2))


def _compute_areas(boxes_xyxy: np.ndarray) -> np.ndarray:
    return (boxes_xyxy[:, 2] - boxes_xyxy[:, 0]) * (boxes_xyxy[:, 3] - boxes_xyxy[:, 1])


def _encode_objects(objects: np.ndarray, crop_size: int) -> dict[str, torch.Tensor]:
    """Return the model's `labels`. An example without objects gets one row of padding."""
    if not len(objects):
        objects = np.array([[0, 0, 0, 0, NO_OBJECT, 0, 0]])
    columns = torch.from_numpy(objects).float()
    return {
        "class_labels": columns[:, LABEL].long(),
        "boxes": xyxy_to_cxcywh(columns[:, BOX] / crop_size),
        "weight": columns[:, WEIGHT].clone(),
        "iscrowd": columns[:, IS_IGNORED].long(),
    }
