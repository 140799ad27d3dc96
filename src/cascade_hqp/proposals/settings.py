"""The settings that determine an image's proposals, and their presets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from cascade_hqp.core.errors import InputError
from cascade_hqp.core.validation import validated_dataclass

# Cache keys and stored columns carry it. Raise it when the same settings start to give other boxes.
ALGORITHM_VERSION = 3

_Fraction = Annotated[float, Field(ge=0, le=1)]


@validated_dataclass
class Scale:
    """One pass over the image: `tiles` x `tiles` crops, each `side` pixels long, with about `points` prompts."""

    side: Annotated[int, Field(ge=1)]
    points: Annotated[int, Field(ge=1, le=2**16)]
    tiles: Annotated[int, Field(ge=1, le=64)] = 1


@validated_dataclass
class ProposalSettings:
    """Settings of `SamProposer`.

    Attributes:
        model: A SAM on the Hub, in a directory, or in one of Meta's `.pth` files.
        scales: The passes whose boxes are pooled.
        method: `ranked` orders masks by predicted IoU x stability. `reference` computes what
            `segment_anything` does: the whole canvas, a square grid, upsampled masks, ordered by predicted IoU.
        max_proposals: How many boxes to keep.
        nms_iou: A box that overlaps a better one by more than this is dropped. With `ranked` its score is
            halved instead, unless the overlap is past halfway from this to 1.
        min_predicted_iou: Masks at or below it are dropped.
        min_stability: Masks below it are dropped.
        finished_score: With `ranked`, a point's smallest mask that scores this much is finished, and later
            points inside finished masks are skipped. None prompts every point.
        precision: `fast` is half precision, on a device that has it in hardware.
    """

    model: str = "facebook/sam-vit-base"
    scales: Annotated[tuple[Scale, ...], Field(min_length=1)] = (Scale(384, 448),)
    method: Literal["ranked", "reference"] = "ranked"
    max_proposals: Annotated[int, Field(ge=1)] = 180
    nms_iou: _Fraction = 0.7
    min_predicted_iou: _Fraction = 0.0
    min_stability: _Fraction = 0.0
    precision: Literal["fast", "float32"] = "fast"
    finished_score: _Fraction | None = None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Invert `dataclasses.asdict`."""
        return cls(**values)


PRESETS = {
    "sparse": ProposalSettings(finished_score=0.7),
    "fast": ProposalSettings(),
    "thorough": ProposalSettings(
        scales=(Scale(384, 256), Scale(384, 256, tiles=3)), max_proposals=300, nms_iou=0.55
    ),
    "paper": ProposalSettings(
        model="facebook/sam-vit-huge",
        scales=(Scale(1024, 64 * 64),),
        method="reference",
        max_proposals=1000,
        min_predicted_iou=0.8,
        min_stability=0.85,
        precision="float32",  # In half precision, most boxes at a threshold differ from the reference's.
    ),
}


def get_preset_settings(name: str, model: str | None = None, **changes: Any) -> ProposalSettings:
    """Return a preset, optionally on another SAM or with other settings."""
    if name not in PRESETS:
        raise InputError(f"There is no proposal preset '{name}'. Choose one of: {', '.join(PRESETS)}.")
    return replace(PRESETS[name], model=str(model or PRESETS[name].model), **changes)
