"""The geometry of Label Studio's vector, bitmask and brush regions."""

import base64
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from cascade_hqp.data.shapes import enclose_points
from cascade_hqp.data.values import parse_numbers

_SAMPLES_PER_CURVE = 65


def sample_vector_outline(vertices: Sequence[dict[str, Any]]) -> list[float]:
    """Return `x1, y1, x2, y2, ...` along a closed path whose segments may be cubic Bézier curves."""

    def get_point(vertex: dict[str, Any], control_key: str | None = None) -> list[float]:
        point = (vertex.get(control_key) if control_key and vertex.get("isBezier") else None) or vertex
        return parse_numbers([point["x"], point["y"]])

    t = np.linspace(0, 1, _SAMPLES_PER_CURVE)[:, None]
    basis = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    vertices_by_id = {vertex["id"]: vertex for vertex in vertices if vertex.get("id")}
    segments = []
    for index, end in enumerate(vertices):
        start = vertices_by_id.get(end.get("prevPointId"), vertices[index - 1])
        controls = get_point(start, "controlPoint2"), get_point(end, "controlPoint1")
        segments.append(basis @ np.array([get_point(start), *controls, get_point(end)]))
    return np.concatenate(segments).ravel().tolist()


def compute_bitmask_bounds(data_url: str) -> list[float]:
    """Return the normalized `xyxy` box of the opaque pixels of a PNG data URL."""
    try:
        mask = Image.open(io.BytesIO(base64.b64decode(data_url.rpartition(",")[2])), formats=["PNG"])
        bounds = (mask.convert("RGBA") if mask.has_transparency_data else mask).getbbox() or (0, 0, 0, 0)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError("its imageDataURL is not a readable PNG") from error
    return [number / mask.size[index % 2] for index, number in enumerate(bounds)]


def compute_brush_bounds(rle: bytes, width: int) -> list[float]:
    """Return the pixel `xyxy` box of a run-length encoded brush mask."""
    corners: list[float] = []
    for start, stop in _iterate_nonzero_runs(rle):
        (top, left), (bottom, right) = divmod(start // 4, width), divmod((stop - 1) // 4, width)
        corners += [left, top, right + 1, bottom + 1] if top == bottom else [0, top, width, bottom + 1]
    return enclose_points(corners or [0, 0])


def _iterate_nonzero_runs(rle: bytes) -> Iterator[tuple[int, int]]:
    """Yield the `(start, stop)` offsets of the nonzero runs in a brush mask's RGBA values.

    The bit stream starts with the value count, the bits per value, and four run-length bit widths. Each run
    then has a repeat flag, the index of its run-length width, its length, and its values.
    """
    bits = "".join(f"{byte:08b}" for byte in rle)
    cursor = 0

    def read_bits(count: int) -> int:
        nonlocal cursor
        cursor += count
        return int(bits[cursor - count : cursor], 2)

    value_count = read_bits(32)
    value_bits = read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    position = 0
    while position < value_count:
        repeats = read_bits(1)
        length = read_bits(length_bits[read_bits(2)]) + 1
        for step in [length] if repeats else [1] * length:
            if read_bits(value_bits):
                yield position, position + step
            position += step
