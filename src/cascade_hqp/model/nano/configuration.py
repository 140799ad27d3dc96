"""The nano model's settings."""

from typing import Any, ClassVar

from huggingface_hub.dataclasses import strict

from cascade_hqp.model.base_configuration import DetectorConfig
from cascade_hqp.model.migration import check_format_version

FORMAT_VERSION = 1
ARCHITECTURE_FIELDS = ("backbone_name", "neck_channels", "embedding_size")


@strict
class CascadeHqpNanoConfig(DetectorConfig):
    """Settings of the nano model.

    Attributes:
        backbone_name: A timm architecture whose features 2, 3 and 4 have the strides 8, 16 and 32.
        neck_channels: The width of the neck at stride 8. It is 1.5 and 2 times that at strides 16 and 32.
        embedding_size: The width of the classifier's input.
        giou_loss_weight: The weight of the box loss, relative to the classification loss.
    """

    model_type = "cascade_hqp_nano"
    auto_model_classes: ClassVar[dict[str, str]] = dict.fromkeys(
        ("AutoModel", "AutoModelForObjectDetection"), "CascadeHqpNanoForObjectDetection"
    )
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["score_threshold", "tile_layout"]

    format_version: int = FORMAT_VERSION
    backbone_name: str = "mobilenetv4_conv_small"
    neck_channels: int = 64
    embedding_size: int = 128
    giou_loss_weight: float | int = 5.0

    def __post_init__(self, **kwargs: Any) -> None:
        check_format_version(self.format_version, FORMAT_VERSION)
        super().__post_init__(**kwargs)
