"""One scene from one seed: objects and distractors on a background."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Annotated

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from pydantic import Field

from cascade_hqp.core.errors import InputError
from cascade_hqp.core.validation import validated_dataclass
from cascade_hqp.structures.boxes import to_box_tensor
from cascade_hqp.synthesis.paste import effects
from cascade_hqp.synthesis.paste.backgrounds import BackgroundSampler, Size, draw_background

MIN_OPAQUE_ALPHA = 64  # A pixel with this much alpha belongs to the object.
_ASPECT_RATIOS = ((1, 0.75), (1, 0.75), (1, 0.67), (1, 1), (0.75, 1))
_MIN_VISIBLE_FRACTION = 0.6
_MIN_AREA = 12
_MAX_PLACEMENT_ATTEMPTS = 8


@validated_dataclass
class SceneSettings:
    """How scenes are composed.

    Attributes:
        size: The longest side of a scene, in pixels.
        min_scale: The minimum length of an object's longest side, as a fraction of the scene along that side.
        max_scale: The maximum of that length.
        max_objects: A scene has from one to this many objects; one in twenty has none.
        max_distractors: A scene has up to this many unlabelled shapes.
        max_rotation: In degrees, either way. 180 suits objects seen from above.
        mirror: Whether to flip objects horizontally. Unsuitable for text and for left/right classes.
    """

    size: Annotated[int, Field(ge=64, le=4096)] = 512
    min_scale: Annotated[float, Field(ge=0.01, le=1)] = 0.08
    max_scale: Annotated[float, Field(ge=0.01, le=1)] = 0.9
    max_objects: Annotated[int, Field(ge=1, le=100)] = 5
    max_distractors: Annotated[int, Field(ge=0, le=100)] = 4
    max_rotation: Annotated[float, Field(ge=0, le=180)] = 12.0
    mirror: bool = False

    def __post_init__(self) -> None:
        if self.min_scale > self.max_scale:
            raise InputError(f"min_scale ({self.min_scale}) is above max_scale ({self.max_scale}). Lower it.")


@dataclass(frozen=True)
class PastedScene:
    """An RGB image, the `(N, 4)` boxes around what is visible of each object, and their `(N,)` classes."""

    image: Image.Image
    boxes_xyxy: torch.Tensor
    labels: torch.Tensor


def compose_scene(
    cutouts: Sequence[Sequence[Image.Image]],
    seed: int,
    settings: SceneSettings,
    backgrounds: BackgroundSampler = draw_background,
) -> PastedScene:
    """Paste some of `cutouts`, the trimmed RGBA images of each class, on a background."""
    rng = Random(seed)
    width, height = (round(settings.size * fraction) for fraction in rng.choice(_ASPECT_RATIOS))
    canvas = _Canvas(backgrounds((width, height), rng))

    count = 0 if rng.random() < 0.05 else rng.randint(1, settings.max_objects)
    labels: list[int | None] = [rng.randrange(len(cutouts)) for _ in range(count)]
    labels += [None] * rng.randint(0, settings.max_distractors)
    instances = [(_sample_scale(settings, rng), label) for label in labels]
    # Paste in roughly descending size, so that small objects are not occluded.
    instances.sort(key=lambda instance: -instance[0] * rng.uniform(0.6, 1.4))

    # Distractors are pasted exactly like objects, so that blending artifacts do not identify objects.
    for scale, label in instances:
        cutout = (
            _create_distractor(cutouts, backgrounds, rng) if label is None else rng.choice(cutouts[label])
        )
        if settings.mirror and rng.random() < 0.5:
            cutout = ImageOps.mirror(cutout)
        max_size = min(width / cutout.width, height / cutout.height) * max(cutout.size)
        canvas.paste(effects.warp_cutout(cutout, scale * max_size, settings.max_rotation, rng), label, rng)

    image = effects.jitter_lighting(canvas.image, 0.6, rng)
    if rng.random() < 0.3:
        image = image.filter(ImageFilter.BoxBlur(rng.uniform(0.2, 0.9)))
    return PastedScene(image, *canvas.get_visible_objects())


@dataclass
class _Layer:
    label: int | None
    area: int


class _Canvas:
    """A scene under construction, with the index of the top layer at each pixel."""

    def __init__(self, image: Image.Image) -> None:
        self.image = image
        self.layer_indices = np.zeros((image.height, image.width), np.uint8)
        self.layers = [_Layer(None, 0)]
        self.visible_areas = np.zeros(256, np.int64)

    def paste(self, cutout: Image.Image, label: int | None, rng: Random) -> None:
        """Paste `cutout` where it and all earlier objects stay mostly visible, or skip it if no attempt fits."""
        alpha = effects.randomize_edge(cutout.getchannel("A"), rng)
        mask = np.asarray(alpha) >= MIN_OPAQUE_ALPHA
        area = int(np.count_nonzero(mask))
        if area < _MIN_AREA:
            return
        min_visible_areas = (
            np.array([0 if layer.label is None else layer.area for layer in self.layers])
            * _MIN_VISIBLE_FRACTION
        )
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            left, top = (
                _sample_offset(*lengths, rng) for lengths in zip(alpha.size, self.image.size, strict=True)
            )
            window = self.layer_indices[max(top, 0) : top + alpha.height, max(left, 0) : left + alpha.width]
            inside = mask[max(-top, 0) :, max(-left, 0) :][: window.shape[0], : window.shape[1]]
            covered = np.bincount(window[inside], minlength=len(self.visible_areas))
            remaining_areas = (self.visible_areas - covered)[1 : len(min_visible_areas)]
            if (
                covered.sum() >= _MIN_VISIBLE_FRACTION * area
                and (remaining_areas >= min_visible_areas[1:]).all()
            ):
                break
        else:
            return
        window[inside] = len(self.layers)
        self.visible_areas -= covered
        self.visible_areas[len(self.layers)] = covered.sum()
        self.layers.append(_Layer(label, area))
        if rng.random() < 0.3:
            effects.cast_shadow(self.image, alpha, (left, top), rng)
        foreground = effects.jitter_lighting(cutout.convert("RGB"), 1.0, rng)
        self.image.paste(effects.apply_shading(foreground, rng), (left, top), alpha)

    def get_visible_objects(self) -> tuple[torch.Tensor, torch.Tensor]:
        objects = {index: layer.label for index, layer in enumerate(self.layers) if layer.label is not None}
        boxes = [Image.fromarray(self.layer_indices == index).getbbox() for index in objects]
        return to_box_tensor(boxes), torch.tensor(list(objects.values()), dtype=torch.long)


def _sample_scale(settings: SceneSettings, rng: Random) -> float:
    """Sample uniformly in the square root: uniform undersamples small objects, log-uniform large ones."""
    return rng.uniform(math.sqrt(settings.min_scale), math.sqrt(settings.max_scale)) ** 2


def _sample_offset(length: int, canvas_length: int, rng: Random) -> int:
    overhang = 0.25 * length if rng.random() < 0.3 else 0
    offset = round(rng.uniform(-overhang, canvas_length - length + overhang))
    return min(max(offset, 1 - length), canvas_length - 1)


def _create_distractor(
    cutouts: Sequence[Sequence[Image.Image]], backgrounds: BackgroundSampler, rng: Random
) -> Image.Image:
    """Cut a patch of another background, in the outline of an object or in a random outline."""
    if rng.random() < 0.3:
        # Upside down, so that it is not the object's own silhouette.
        outline = ImageOps.flip(rng.choice(rng.choice(cutouts)).getchannel("A"))
        outline = outline.resize([max(1, round(side * 256 / max(outline.size))) for side in outline.size])
    else:
        outline = _sample_outline((rng.randint(96, 256), rng.randint(96, 256)), rng)
    patch = backgrounds(outline.size, rng)
    patch.putalpha(outline)
    return patch


def _sample_outline(size: Size, rng: Random) -> Image.Image:
    corner_count = rng.choice((3, 4, 4, 6, 12, 40))
    roughness = rng.choice((0, 0.2, 0.5))
    rotation = rng.random()
    lobe_count = rng.randint(2, 5)
    phase = rng.uniform(0, math.tau)
    points = []
    for corner in range(corner_count):
        angle = math.tau * (corner + rotation) / corner_count
        radius = 1 - roughness * (0.4 + 0.4 * math.sin(lobe_count * angle + phase) + 0.2 * rng.random())
        points.append((size[0] * (1 + radius * math.cos(angle)), size[1] * (1 + radius * math.sin(angle))))
    outline = Image.new("L", (2 * size[0], 2 * size[1]))
    ImageDraw.Draw(outline).polygon(points, 255)
    return outline.reduce(2)
