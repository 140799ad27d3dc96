"""The settings that all runs of a table share, at the paper's scale and at the reduced ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# Repeated from the package's presets, which import torch. A test keeps them equal.
BACKBONES = {"paper": "microsoft/resnet-50", "small": "facebook/dinov2-small"}
PAPER_SAM = "facebook/sam-vit-huge"
DEFAULT_SAM = "facebook/sam-vit-base"


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's. None keeps the value of the preset, or of the row's `Run`.

    Attributes:
        model: Fields of `CascadeHqpConfig`, which a run's own fields override.
        max_proposals: Keep only this many of each image's best proposals.
        points_divisor: Divides the `points_per_side` of the rows of Table 7.
        limit: The number of images to take from the start of each training dataset.
        test_limit: The same for the test dataset.
        validation_limit: The number of test images that are scored during training, for the log only.
    """

    preset: Literal["paper", "small"] = "paper"
    backbone: str | None = None
    image_size: int | None = None
    model: Mapping[str, Any] = field(default_factory=dict)
    proposals: str = "paper"
    sam_model: str | None = None
    max_proposals: int | None = None
    points_divisor: int = 1
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    limit: int | None = None
    test_limit: int | None = None
    validation_limit: int | None = None

    @property
    def backbone_name(self) -> str:
        return self.backbone or BACKBONES[self.preset]

    @property
    def sam_name(self) -> str:
        return self.sam_model or (PAPER_SAM if self.proposals == "paper" else DEFAULT_SAM)


PAPER_SETTINGS = Settings()
# A cascade needs several decoder layers, and `practice_anchors` would duplicate the effect of denoising.
SMALL_SETTINGS = Settings(
    preset="small",
    model={"decoder_layers": 3, "practice_anchors": 0},
    proposals="sparse",
    points_divisor=4,
    epochs=6,
    limit=100,
    test_limit=300,
    validation_limit=4,
)
# The paper's neck has 411 million weights at any image size, and its cost grows with the number of proposals.
LEARNING_SETTINGS = Settings(
    image_size=160,
    model={"neck_size": 256},
    proposals="sparse",
    max_proposals=32,
    epochs=5,
    batch_size=4,
    limit=80,
    test_limit=80,
    validation_limit=4,
)
