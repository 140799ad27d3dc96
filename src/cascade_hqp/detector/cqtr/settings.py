"""The settings of CQTR."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from cascade_hqp.core.errors import InputError
from cascade_hqp.core.validation import validated_dataclass

CALIBRATION_IMAGES = 100
MAX_WINDOWS = 64
MAX_VOTE_POWER = 4

_Scale = Annotated[float, Field(ge=1, le=4)]
_Zoom = Annotated[float, Field(ge=1, le=16)]


@validated_dataclass
class CqtrSettings:
    """Which extra views to run, how to correct their scores and how to merge them.

    The defaults go beyond the paper; `CqtrSettings.paper()` is its method.

    Attributes:
        rescale: Run the whole image again, larger: the paper's counterfactual scale.
        shrink: Run the whole image again at `view_scale`, a cheap extra view for larger objects.
        zoom: Magnify the windows where trajectories point to small, uncertain objects.
        mirror: Flip the downscaled and zoomed views, to decorrelate their errors from the native view's.
            Enabled by default, unless a class name contains "left" or "right" or is a single character.
        correction: How the extra views' scores are corrected. "routed" follows the calibration.
        fuse: Average the boxes that the views agree on. Otherwise NMS keeps the best one.
        min_scale: The minimum factor by which `rescale` enlarges the native size.
        max_scale: The maximum of that factor, which undoes the native resize's downscaling.
        max_pixels: The maximum input area of the `rescale` view.
        keep_native_above: With `rescale` and NMS, native boxes are dropped below this magnification.
        view_scale: The input size of the downscaled and zoomed views, relative to the native one. By default 0.75,
            or 1 for our own model, whose input is small already.
        min_zoom: The minimum magnification of a window, relative to the native view.
        max_zoom: The maximum of that magnification, which restores the image's resolution.
        max_windows: The maximum windows per image. A crowded image may get twice as many, with detail windows.
        min_demand: The minimum zoom priority of a window, in expected additional objects.
        evidence_strength: The power of the relative evidence that multiplies a score's odds.
        conflict_strength: The fraction of a score that a full conflict removes.
        conflict_floor: The minimum fraction of a score that remains after a conflict.
        merge_iou: The IoU above which two boxes of one class are the same object.
        vote_power: Fused scores are this power mean of the views' scores.
        max_detections: The maximum detections per image. A checkpoint that tiles keeps its own, higher limit.
    """

    rescale: bool = False
    shrink: bool = True
    zoom: bool = True
    mirror: bool | None = None
    correction: Literal["routed", "trajectory", "conflict", "none"] = "routed"
    fuse: bool = True

    min_scale: _Scale = 1.4
    max_scale: _Scale = 2.0
    max_pixels: PositiveInt = 2048**2
    keep_native_above: NonNegativeFloat = 0.5

    view_scale: Annotated[float, Field(gt=0, le=4)] | None = None
    min_zoom: _Zoom = 1.7
    max_zoom: _Zoom = 3.0
    max_windows: Annotated[int, Field(ge=0, le=MAX_WINDOWS)] = 12
    min_demand: PositiveFloat = 0.15

    evidence_strength: Annotated[float, Field(ge=0, le=16)] = 1.0
    conflict_strength: NonNegativeFloat = 0.5
    conflict_floor: Annotated[float, Field(ge=0, le=1)] = 0.5

    merge_iou: Annotated[float, Field(ge=0, lt=1)] = 0.7
    vote_power: Annotated[float, Field(ge=0.25, le=MAX_VOTE_POWER)] = 1.0
    max_detections: PositiveInt = 300

    def __post_init__(self) -> None:
        if self.min_scale > self.max_scale or self.min_zoom > self.max_zoom:
            raise InputError("min_scale and min_zoom must not exceed max_scale and max_zoom.")

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """Return the paper's method: one counterfactual scale, a routed correction and NMS."""
        paper = cls(rescale=True, shrink=False, zoom=False, fuse=False, evidence_strength=2.0)
        return replace(paper, **changes)
