"""The image processor's settings for the nano model."""

from cascade_hqp.model.nano.network import STRIDES
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor

DEFAULT_INPUT_SIZE = 416


def create_nano_processor(
    input_size: int = DEFAULT_INPUT_SIZE, zoom: float = 1.0
) -> CascadeHqpImageProcessor:
    """Return a processor that resizes the long side of an image, or of each tile, to `input_size`."""
    return CascadeHqpImageProcessor(
        size={"shortest_edge": input_size, "longest_edge": input_size},
        size_divisor=STRIDES[-1],
        zoom=zoom,
        image_mean=[0.0, 0.0, 0.0],
        image_std=[1.0, 1.0, 1.0],
        use_sam=False,
        nms_threshold=0.6,
        nesting_penalty=0.0,
    )
