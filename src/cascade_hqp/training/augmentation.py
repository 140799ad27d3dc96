"""Random views of an image, with its boxes and proposals transformed to match."""

import math
from dataclasses import dataclass, replace
from random import Random

import torch
from PIL import Image, ImageEnhance, ImageFilter

from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.processing.inputs import ImageSample
from cascade_hqp.structures.views import View, Window

_MAX_OBJECT_SCALE_FACTOR = 6
_OBJECT_TILE_PROBABILITY = 0.8


@dataclass(frozen=True)
class Augmentation:
    """The strength of each random transform. Hue is never changed, because color often decides the class.

    Attributes:
        flip: The probability of a horizontal flip. Set it to 0 if left and right are different classes.
        zoom: The image is scaled up or down by at most this factor.
        object_zoom: The probability of cropping around one object instead, which then spans 15% to 90% of the view.
        colour: Brightness, contrast and saturation change by at most this fraction.
        blur: The probability of a slight Gaussian blur.
    """

    flip: float = 0.5
    zoom: float = 1.4
    object_zoom: float = 0.3
    colour: float = 0.3
    blur: float = 0.1

    def __call__(
        self, sample: ImageSample, image_processor: CascadeHqpImageProcessor, random: Random
    ) -> ImageSample:
        """Return one view at the model's input size. If the image is tiled, it covers about one tile."""
        tile_view = sample_tile(sample, image_processor, random)
        window = self._sample_window(sample, tile_view, random)
        view = image_processor.create_view(window, horizontal_flip=random.random() < self.flip)
        cropped = sample.crop_to_view(view)
        image = self.jitter_color(cropped.loaded_image.image, random)
        return replace(cropped, loaded_image=replace(cropped.loaded_image, image=image))

    def jitter_color(self, image: Image.Image, random: Random) -> Image.Image:
        if self.colour:
            for enhance in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
                image = enhance(image).enhance(1 + random.uniform(-self.colour, self.colour))
        if random.random() < self.blur:
            image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.001, 0.004) * max(image.size)))
        return image

    def _sample_window(self, sample: ImageSample, tile_view: View, random: Random) -> Window:
        """Return a window of about the size of `tile_view`. It may extend past the image's edges."""
        image_size = torch.tensor(sample.size)
        tile_size = torch.tensor(tile_view.window_size)
        shift = torch.tensor([random.random(), random.random()])
        box = _sample_box(sample, self.object_zoom, random)
        if box is not None:
            top_left, bottom_right = box.chunk(2)
            box_size = bottom_right - top_left
            scale = float((box_size / tile_size).max()) / random.uniform(0.15, 0.9)
            window_size = tile_size * min(max(scale, 1 / _MAX_OBJECT_SCALE_FACTOR), self.zoom)
            origin = top_left - shift * (window_size - box_size)
        else:
            window_size = tile_size * math.exp(random.uniform(-1, 1) * math.log(self.zoom))
            # Translate tiles too, or an object would always have the same position in its tile.
            shift_range = tile_size - window_size + 0.4 * tile_size * (tile_size < image_size)
            centered_origin = torch.tensor(tile_view.window[:2]) + (tile_size - window_size) / 2
            origin = centered_origin + (shift - 0.5) * shift_range
        margin = image_size - window_size
        origin = origin.clamp(margin.clamp(max=0), margin.clamp(min=0)).round()
        left, top, right, bottom = (
            torch.cat([origin, origin + window_size.round().clamp(min=1)]).int().tolist()
        )
        return left, top, right, bottom


def sample_tile(sample: ImageSample, image_processor: CascadeHqpImageProcessor, random: Random) -> View:
    """Return the whole image or, if it is tiled, a random tile: usually the finest that contains a random object."""
    tiles = image_processor.get_tiles(sample.size)
    if len(tiles) > 1:
        box = _sample_box(sample, _OBJECT_TILE_PROBABILITY, random)
        assigned_tiles = [tile for tile in tiles if box is not None and tile.is_assigned(box[None])]
        if assigned_tiles:
            tiles = [tile for tile in assigned_tiles if tile.min_box_size == assigned_tiles[0].min_box_size]
    tile = random.choice(tiles) if len(tiles) > 1 else tiles[0]
    return image_processor.create_view(tile.window)


def _sample_box(sample: ImageSample, probability: float, random: Random) -> torch.Tensor | None:
    """Return a random ground-truth box with `probability`, and otherwise, or if there is none, None."""
    ground_truth = sample.ground_truth
    if ground_truth is None or not len(ground_truth) or random.random() >= probability:
        return None
    return ground_truth.boxes_xyxy[random.randrange(len(ground_truth))]
