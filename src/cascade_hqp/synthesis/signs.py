"""Road signs drawn in code: cut-outs that need no download."""

import math
from collections.abc import Callable

from PIL import Image, ImageDraw, ImageFont

_CANVAS_SIZE = 768  # Drawn large and reduced, for smooth edges.
_CENTER = _CANVAS_SIZE / 2
_REDS = ("#c8102e", "#e0261c", "#a8161f")
_BLUES = ("#0b4ea2", "#1668c9", "#12408a")
_YELLOWS = ("#ffcc00", "#f7b500", "#ffe033")
_WHITE, _BLACK = "#f7f7f4", "#16161a"


def draw_road_signs() -> dict[str, list[Image.Image]]:
    """Return three RGBA variants of each of six signs. A horizontal flip maps no sign to another."""
    draw_functions = {
        "stop": _draw_stop,
        "yield": _draw_yield,
        "no entry": _draw_no_entry,
        "speed limit": _draw_speed_limit,
        "ahead only": _draw_ahead_only,
        "priority road": _draw_priority_road,
    }
    return {
        name: [_render_sign(draw_sign, variant) for variant in range(3)]
        for name, draw_sign in draw_functions.items()
    }


def _render_sign(draw_sign: Callable[[ImageDraw.ImageDraw, int], None], variant: int) -> Image.Image:
    image = Image.new("RGBA", (_CANVAS_SIZE, _CANVAS_SIZE))
    draw_sign(ImageDraw.Draw(image), variant)
    return image.crop(image.getbbox()).reduce(2)


def _draw_polygon(
    draw: ImageDraw.ImageDraw, side_count: int, rotation: float, *rings: tuple[float, str]
) -> None:
    for radius, color in rings:
        angles = (math.tau * (corner + rotation) / side_count for corner in range(side_count))
        pixel_radius = _CENTER * radius
        draw.polygon(
            [(_CENTER + pixel_radius * math.sin(a), _CENTER + pixel_radius * math.cos(a)) for a in angles],
            color,
        )


def _draw_disc(draw: ImageDraw.ImageDraw, *rings: tuple[float, str]) -> None:
    _draw_polygon(draw, 120, 0, *rings)


def _draw_text(draw: ImageDraw.ImageDraw, text: str, size: float, color: str) -> None:
    font = ImageFont.load_default(size * _CANVAS_SIZE)
    draw.text((_CENTER, _CENTER), text, color, font, anchor="mm", stroke_width=_CANVAS_SIZE // 110)


def _draw_stop(draw: ImageDraw.ImageDraw, variant: int) -> None:
    _draw_polygon(draw, 8, 0.5, (1, _WHITE), (0.94 - 0.01 * variant, _REDS[variant]))
    _draw_text(draw, "STOP", 0.29 + 0.01 * variant, _WHITE)


def _draw_yield(draw: ImageDraw.ImageDraw, variant: int) -> None:
    _draw_polygon(draw, 3, 0, (1, _WHITE), (0.95, _REDS[variant]), (0.64 - 0.07 * variant, _WHITE))


def _draw_no_entry(draw: ImageDraw.ImageDraw, variant: int) -> None:
    _draw_disc(draw, (1, _WHITE), (0.96, _REDS[variant]))
    half_width, half_height = _CANVAS_SIZE * 0.37, _CANVAS_SIZE * (0.075 + 0.01 * variant)
    draw.rectangle(
        (_CENTER - half_width, _CENTER - half_height, _CENTER + half_width, _CENTER + half_height), _WHITE
    )


def _draw_speed_limit(draw: ImageDraw.ImageDraw, variant: int) -> None:
    _draw_disc(draw, (1, _REDS[variant]), (0.78, _WHITE))
    _draw_text(draw, ("30", "50", "80")[variant], 0.48, _BLACK)


def _draw_ahead_only(draw: ImageDraw.ImageDraw, variant: int) -> None:
    _draw_disc(draw, (1, _WHITE), (0.96, _BLUES[variant]))
    shaft, head = 0.055 + 0.01 * variant, 0.19 + 0.02 * variant
    right = [(head, -0.08), (shaft, -0.08), (shaft, 0.37)]
    arrow = [(0, -0.39), *right, *((-x, y) for x, y in reversed(right))]
    draw.polygon([(_CENTER + x * _CANVAS_SIZE, _CENTER + y * _CANVAS_SIZE) for x, y in arrow], _WHITE)


def _draw_priority_road(draw: ImageDraw.ImageDraw, variant: int) -> None:
    _draw_polygon(
        draw, 4, 0, (1, _BLACK), (0.97, _WHITE), (0.66, _BLACK), (0.64 - 0.01 * variant, _YELLOWS[variant])
    )
