"""Backgrounds: crops of the user's images, or procedural clutter generated from a seed."""

import functools
import math
from collections.abc import Callable, Sequence
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from cascade_hqp.io.images import ImageSource, load_reduced_image

Size = tuple[int, int]
Color = tuple[int, int, int]
BackgroundSampler = Callable[[Size, Random], Image.Image]

_IMAGE_CACHE_SIZE = 128


def create_background_sampler(images: Sequence[ImageSource], longest_side: int) -> BackgroundSampler:
    """Return a source of random crops of `images`, for scenes of up to `longest_side` pixels."""

    @functools.lru_cache(_IMAGE_CACHE_SIZE)
    def load_background(index: int) -> Image.Image:
        image = load_reduced_image(images[index]).image
        return image.reduce(max(1, int(max(image.size) / (1.25 * longest_side))))

    def sample_crop(size: Size, rng: Random) -> Image.Image:
        image = load_background(rng.randrange(len(images)))
        scale_factor = min(image.width / size[0], image.height / size[1]) * rng.uniform(0.5, 0.999)
        width, height = size[0] * scale_factor, size[1] * scale_factor
        left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
        return image.resize(size, Image.Resampling.BILINEAR, box=(left, top, left + width, top + height))

    return sample_crop


def draw_background(size: Size, rng: Random) -> Image.Image:
    """Draw clutter with natural image statistics: a small palette, and detail at every scale."""
    palette = [sample_color(rng) for _ in range(rng.randint(2, 6))]
    image = Image.new("RGB", size, palette[0])
    draw = ImageDraw.Draw(image)
    if rng.random() < 0.6:
        horizon = rng.uniform(0.2, 0.8)
        left = size[1] * (horizon + rng.uniform(-0.1, 0.1))
        right = size[1] * (horizon + rng.uniform(-0.1, 0.1))
        draw.polygon([(0, left), (size[0], right), size, (0, size[1])], palette[1])
    for _ in range(rng.randint(1, 4)):
        rng.choice((_draw_leaves, _draw_leaves, _draw_panels, _draw_strokes))(draw, size, palette, rng)
    return Image.blend(image, _generate_fractal_noise(size, rng), rng.uniform(0.15, 0.45))


def sample_color(rng: Random) -> Color:
    """Return a random color, biased towards low saturation as in natural images."""
    gray = rng.uniform(10, 250)
    spread = rng.choice((10, 30, 30, 70))
    return _jitter_color((round(gray),) * 3, spread, rng)


def _jitter_color(color: Color, spread: float, rng: Random) -> Color:
    red, green, blue = (min(255, max(0, round(rng.gauss(value, spread)))) for value in color)
    return red, green, blue


def _sample_shade(palette: Sequence[Color], rng: Random) -> Color:
    gain = rng.uniform(0.55, 1.3)
    red, green, blue = (min(255, round(value * gain)) for value in rng.choice(palette))
    return red, green, blue


def _draw_leaves(draw: ImageDraw.ImageDraw, size: Size, palette: Sequence[Color], rng: Random) -> None:
    """Scatter shapes whose sizes follow a power law: the "dead leaves" model of natural images."""
    centre_x, centre_y = rng.uniform(0, size[0]), rng.uniform(0, size[1])
    spread = max(size) * rng.uniform(0.1, 0.5)
    min_radius = max(size) * rng.uniform(0.003, 0.015)
    colors = rng.sample(palette, 2)
    for _ in range(rng.randint(30, 300)):
        x, y = rng.gauss(centre_x, spread), rng.gauss(centre_y, spread / 2)
        radius = min(min_radius * rng.paretovariate(1.5), max(size) / 4)
        if rng.random() < 0.5:
            height = radius * rng.uniform(0.4, 1.6)
            draw.ellipse((x - radius, y - height, x + radius, y + height), _sample_shade(colors, rng))
        else:
            corners = [(rng.gauss(x, radius), rng.gauss(y, radius)) for _ in range(4)]
            draw.polygon(corners, _sample_shade(colors, rng))


def _draw_panels(draw: ImageDraw.ImageDraw, size: Size, palette: Sequence[Color], rng: Random) -> None:
    """Draw blocks with grids on them, like buildings, shelves and tiles."""
    for _ in range(rng.randint(1, 5)):
        width, height = (side * rng.uniform(0.1, 0.6) for side in size)
        left, top = rng.uniform(-width / 2, size[0]), rng.uniform(-height / 2, size[1])
        draw.rectangle((left, top, left + width, top + height), _sample_shade(palette, rng))
        columns = rng.randint(1, 7)
        rows = rng.randint(0, 7)
        color = [rng.choice(palette)]
        for cell in range(columns * rows):
            step_x, step_y = width / columns, height / rows
            x, y = left + (cell % columns + 0.15) * step_x, top + (cell // columns + 0.15) * step_y
            draw.rectangle((x, y, x + 0.7 * step_x, y + 0.7 * step_y), _sample_shade(color, rng))


def _draw_strokes(draw: ImageDraw.ImageDraw, size: Size, palette: Sequence[Color], rng: Random) -> None:
    """Draw roughly parallel lines, like grass, fences and wires."""
    direction = rng.choice((0, math.pi / 2, rng.uniform(0, math.pi)))
    angle_deviation = rng.choice((0.01, 0.1, 0.5))
    length = max(size) * rng.choice((0.04, 0.15, 0.8))
    for _ in range(round(rng.uniform(3, 12) * max(size) / length)):
        x, y = rng.uniform(0, size[0]), rng.uniform(0, size[1])
        angle = rng.gauss(direction, angle_deviation)
        end = (x + length * math.cos(angle), y + length * math.sin(angle))
        draw.line([(x, y), end], _sample_shade(palette, rng), rng.randint(1, 4))


def _generate_fractal_noise(size: Size, rng: Random) -> Image.Image:
    """Return noise with equal energy in every octave, which shades flat shapes and gives them grain."""
    noise = np.random.default_rng(rng.getrandbits(64))

    def generate_octave(cell_count: int, channels: int) -> Image.Image:
        shape = (
            max(2, size[1] * cell_count // max(size)),
            max(2, size[0] * cell_count // max(size)),
            channels,
        )
        values = noise.integers(0, 256, shape, dtype=np.uint8)
        return Image.fromarray(values[..., 0] if channels == 1 else values)

    gray = generate_octave(4, 1)
    for cell_count in (12, 36, 100, 256)[: rng.randint(1, 4)]:
        detail = generate_octave(cell_count, 1)
        gray = Image.blend(gray.resize(detail.size, Image.Resampling.BICUBIC), detail, rng.uniform(0.1, 0.35))
    tinted = Image.blend(
        gray.convert("RGB"), generate_octave(3, 3).resize(gray.size, Image.Resampling.BILINEAR), 0.2
    )
    return tinted.resize(size, Image.Resampling.BILINEAR)
