"""Run-length encoded masks of one image's detections. Memory grows with their outlines, not the image's area."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from hotcoco import mask as rle

from cascade_hqp.core.errors import require_extra

_Window = tuple[int, int, int, int]


@dataclass(frozen=True)
class Masks:
    """Masks in an image of `size` `(width, height)`. Each is run-length encoded within its pixel `xyxy` window."""

    size: tuple[int, int]
    windows: tuple[_Window, ...] = field(repr=False)
    run_lengths: tuple[Any, ...] = field(repr=False)

    @classmethod
    def from_crops(cls, size: tuple[int, int], crops: Iterable[tuple[np.ndarray, tuple[int, int]]]) -> Self:
        """Encode boolean crops, each with its `(left, top)` in the image, one at a time."""
        windows, encoded = [], []
        for crop, (left, top) in crops:
            windows.append((left, top, left + crop.shape[1], top + crop.shape[0]))
            encoded.append(rle.encode(np.asfortranarray(crop, dtype=np.uint8)))
        return cls(size, tuple(windows), tuple(encoded))

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: Any) -> Any:
        """Return one mask as `(height, width)` booleans, or `Masks` for a slice, indices or booleans."""
        indices = np.arange(len(self))[index if isinstance(index, slice) else np.asarray(index)]
        if indices.ndim:
            windows = tuple(self.windows[mask_index] for mask_index in indices)
            run_lengths = tuple(self.run_lengths[mask_index] for mask_index in indices)
            return type(self)(self.size, windows, run_lengths)
        crop, (left, top, right, bottom) = self.crop(int(indices))
        mask = np.zeros(self.size[::-1], dtype=bool)
        mask[top:bottom, left:right] = crop
        return mask

    def crop(self, index: int) -> tuple[np.ndarray, _Window]:
        """Return one mask's booleans within its window, and that window."""
        return rle.decode(self.run_lengths[index]).view(bool), self.windows[index]

    @property
    def areas(self) -> list[int]:
        """The number of pixels in each mask."""
        return [int(rle.area(encoded)) for encoded in self.run_lengths]

    def to_coco(self) -> list[dict[str, Any]]:
        """Return each mask as COCO's compressed RLE of the whole image, ready for JSON."""
        width, height = self.size
        encoded = (
            rle.frPyObjects(
                {"size": [height, width], "counts": self._compute_run_lengths(index)}, height, width
            )
            for index in range(len(self))
        )
        return [{"size": [height, width], "counts": rle.rle_to_string(mask)} for mask in encoded]

    def to_supervision(self) -> Any:
        """Return the `CompactMask` that `supervision.Detections` takes as its `mask`."""
        with require_extra("supervision", "`to_supervision`"):
            from supervision import CompactMask

        inclusive_windows = np.array(self.windows, dtype=float).reshape(-1, 4) - [0, 0, 1, 1]
        return CompactMask.from_coco_rle(self.to_coco(), inclusive_windows, self.size[::-1])

    def _compute_run_lengths(self, index: int) -> list[int]:
        """Return the lengths of the alternating runs down the image's columns, background first."""
        width, height = self.size
        crop, (left, top, _, _) = self.crop(index)
        columns, rows = np.diff(crop.T, prepend=False, append=False).nonzero()
        transitions, repeats = np.unique((left + columns) * height + top + rows, return_counts=True)
        # A run that ends in a column's last row continues if the next column's first row is set.
        transitions = transitions[(repeats == 1) & (transitions < width * height)]
        return np.diff(transitions, prepend=0, append=width * height).tolist()
