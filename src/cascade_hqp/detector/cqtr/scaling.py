"""The sizes of the extra views, derived from the magnification of the native resize."""

import math
from dataclasses import dataclass

from cascade_hqp.detector.cqtr.settings import CqtrSettings
from cascade_hqp.structures.views import Size, View


@dataclass(frozen=True)
class InputConstraints:
    """The input sizes that a model can take.

    Attributes:
        size_multiple: The divisor of both sides. The default of 32 aligns with the coarsest feature stride.
        min_pixels: The minimum area. A model that selects queries from its tokens needs at least that many.
    """

    size_multiple: int = 32
    min_pixels: float = 0

    def scale_size(self, size: Size, scale: float) -> Size:
        """Return the allowed size that is nearest to `size` times `scale`."""
        width, height = (
            max(round(length * scale / self.size_multiple), 1) * self.size_multiple for length in size
        )
        if width * height < self.min_pixels:
            scale = math.sqrt(self.min_pixels / math.prod(size))
            width, height = (
                math.ceil(length * scale / self.size_multiple) * self.size_multiple for length in size
            )
        return width, height


def create_counterfactual_view(
    native: View, settings: CqtrSettings, constraints: InputConstraints
) -> View | None:
    """Return the whole image at a larger size, or None if `settings.max_pixels` allows no larger size."""
    scale = min(max(1 / native.magnification, settings.min_scale), settings.max_scale)
    size = constraints.scale_size(native.size, scale)
    if math.prod(size) > settings.max_pixels:
        max_scale = math.sqrt(settings.max_pixels / math.prod(native.size))
        width, height = (
            max(int(length * max_scale / constraints.size_multiple), 1) * constraints.size_multiple
            for length in native.size
        )
        size = width, height
    return View(native.window, size) if math.prod(size) > math.prod(native.size) else None


def compute_zoom_window_size(
    native: View, size: Size, settings: CqtrSettings, magnification: float = 1
) -> Size:
    """Return the window size in image pixels for an input of `size`, as near `magnification` as allowed."""
    scale_factor = min(max(magnification / native.magnification, settings.min_zoom), settings.max_zoom)
    width, height = (
        max(1, min(image_length, round(image_length * length / native_length / scale_factor)))
        for image_length, length, native_length in zip(native.window_size, size, native.size, strict=True)
    )
    return width, height
