"""Random augmentations of a cut-out: viewpoint, lighting, edge and shadow."""

import math
from random import Random

import numpy as np
from PIL import Image, ImageChops, ImageEnhance, ImageFilter

BILINEAR = Image.Resampling.BILINEAR


def warp_cutout(cutout: Image.Image, target_size: float, max_rotation: float, rng: Random) -> Image.Image:
    """Return the RGBA `cutout` stretched, rotated and in perspective, with a longest side of about `target_size`."""
    stretch = math.exp(rng.uniform(-0.15, 0.15))
    stretched_size = np.array([cutout.width * stretch, cutout.height / stretch])
    angle = math.radians(rng.uniform(-max_rotation, max_rotation))
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    unit_square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    jitter = np.array([rng.uniform(-0.09, 0.09) for _ in range(8)]).reshape(4, 2)
    corners = ((unit_square + jitter) * stretched_size) @ rotation
    scale = target_size / stretched_size.max()
    corners = (corners - corners.min(axis=0)) * scale

    # `transform` does not antialias, so reduce first. Reducing further mimics an object out of focus.
    resolution_scale = min(1.0, scale * rng.choice((1.0, 1.0, 0.7)))
    width, height = (max(1, round(length * resolution_scale)) for length in cutout.size)
    source = cutout.resize((width, height), BILINEAR)
    canvas = np.ceil(corners.max(axis=0)).astype(int).tolist()
    coefficients = _solve_homography(corners, unit_square * source.size)
    return source.transform(tuple(canvas), Image.Transform.PERSPECTIVE, coefficients, BILINEAR)


def jitter_lighting(image: Image.Image, strength: float, rng: Random) -> Image.Image:
    """Change the exposure, contrast, white balance and saturation of an RGB image. Hue is preserved."""
    gain, gamma = (math.exp(rng.uniform(-limit, limit) * strength) for limit in (0.3, 0.35))
    color_cast = np.array([[1 + rng.uniform(-0.08, 0.08) * strength] for _ in range(3)])
    haze = rng.uniform(0, 0.1) * strength
    curves = haze + (1 - haze) * gain * color_cast * np.linspace(0, 1, 256) ** gamma
    adjusted = image.point((255 * curves.clip(0, 1)).round().astype(int).ravel().tolist())
    return ImageEnhance.Color(adjusted).enhance(1 + rng.uniform(-0.4, 0.3) * strength)


def apply_shading(image: Image.Image, rng: Random) -> Image.Image:
    """Darken an RGB image unevenly, as light from one side does."""
    light = Image.frombytes("L", (2, 2), bytes(rng.randint(170, 255) for _ in range(4)))
    return ImageChops.multiply(image, light.resize(image.size, BILINEAR).convert("RGB"))


def randomize_edge(alpha: Image.Image, rng: Random) -> Image.Image:
    """Randomly feather the edge of `alpha`, so that a detector cannot learn one blending artifact."""
    if rng.random() < 0.4:
        return alpha
    radius = rng.uniform(0.3, 1.0) * min(2.0, max(alpha.size) / 100)
    # Only inwards: the pixels outside a cut-out have no meaningful color.
    return ImageChops.darker(alpha, alpha.filter(ImageFilter.BoxBlur(radius)))


def cast_shadow(scene: Image.Image, alpha: Image.Image, corner: tuple[int, int], rng: Random) -> None:
    """Draw on `scene` the drop shadow of `alpha`, which will be pasted at `corner`."""
    opacity = rng.uniform(0.15, 0.5)
    max_offset = 0.05 * max(alpha.size)
    shadow_mask = alpha.reduce(max(1, round(max_offset))).point(lambda value: round(value * opacity))
    offset = (
        corner[0] + round(rng.uniform(-max_offset, max_offset)),
        corner[1] + round(rng.uniform(0, max_offset)),
    )
    scene.paste((0, 0, 0), offset, shadow_mask.resize(alpha.size, BILINEAR))


def _solve_homography(source: np.ndarray, target: np.ndarray) -> list[float]:
    """Return the eight coefficients that take four `source` points to four `target` points."""
    equations = []
    for (x, y), (u, v) in zip(source, target, strict=True):
        equations += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
    return np.linalg.solve(np.array(equations), target.ravel()).tolist()
