"""The input scale and the overlapping classes, estimated from the labels."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torchvision import ops

from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.structures.detections import GroundTruth
from cascade_hqp.structures.views import Size

# The size in input pixels that 75% of the objects should reach: 2 patches if that needs no tiles, and else 1.25.
_TARGET_OBJECT_SIZE = 28
_MIN_OBJECT_SIZE = 17.5
_MAX_MAGNIFICATION = 2.5
_MAX_OBJECTS_PER_VIEW = 40
MAX_UNTILED_SCALE_FACTOR = 1.6  # Up to this factor, one larger view costs less than tiles.
_STEPS_PER_OCTAVE = 3
_MAX_SAMPLED_IMAGES = 1000
_MIN_OVERLAP_IOU = 0.45
_MIN_OVERLAP_FRACTION = 0.05


def estimate_scale_factor(
    processor: CascadeHqpImageProcessor, ground_truths: Sequence[GroundTruth], sizes: Sequence[Size]
) -> float:
    """Return the factor by which to enlarge the processor's input, so that small objects span more than a patch."""
    if "height" not in dict(processor.size):  # Such a size comes from the user's own training, and stays.
        return 1.0
    input_size = math.sqrt(processor.size["height"] * processor.size["width"])
    sizes_by_image = []
    image_statistics = []
    for ground_truth, size in zip(ground_truths, sizes, strict=True):
        boxes = ground_truth.boxes_xyxy[~ground_truth.iscrowd]
        if len(boxes):
            sizes_by_image.append(input_size * (ops.box_area(boxes) / math.prod(size)).sqrt())
            image_statistics.append([len(boxes), math.prod(size)])
    if not sizes_by_image:
        return 1.0
    object_sizes = torch.cat(sizes_by_image)
    object_counts, image_areas = torch.tensor(image_statistics).float().T
    first_quartile = float(object_sizes.kthvalue(len(object_sizes) // 4 + 1).values.clamp(min=1e-3))
    scale_factor = max(
        min(_TARGET_OBJECT_SIZE / first_quartile, MAX_UNTILED_SCALE_FACTOR),
        _MIN_OBJECT_SIZE / first_quartile,
        math.sqrt(object_counts.quantile(0.9) / _MAX_OBJECTS_PER_VIEW),
    )
    max_scale_factor = _MAX_MAGNIFICATION * math.sqrt(image_areas.median()) / input_size
    return max(min(scale_factor, max_scale_factor), 1.0)


def apply_scale_factor(processor: CascadeHqpImageProcessor, scale_factor: float) -> CascadeHqpImageProcessor:
    """Return a processor that magnifies by about `scale_factor`, through a larger input or through tiles."""
    # Coarse steps, so that one more label seldom changes the views, whose features are cached.
    step_count = round(_STEPS_PER_OCTAVE * math.log2(scale_factor))
    scale_factor = round(2 ** (step_count / _STEPS_PER_OCTAVE), 1)
    if scale_factor > MAX_UNTILED_SCALE_FACTOR:
        return processor.with_settings(zoom=scale_factor)
    if scale_factor == 1:
        return processor.with_settings(zoom=1.0)
    size = {name: round(processor.size[name] * scale_factor) for name in ("height", "width")}
    return processor.with_settings(zoom=1.0, size=size)


def find_overlapping_classes(ground_truths: Sequence[GroundTruth]) -> list[list[int]]:
    """Return the pairs of labels whose boxes often coincide, such as vest and person."""
    pair_counts: Counter[tuple[int, int]] = Counter()
    object_counts: Counter[int] = Counter()
    for ground_truth in ground_truths[:: len(ground_truths) // _MAX_SAMPLED_IMAGES + 1]:
        objects = ground_truth[~ground_truth.iscrowd]
        is_overlapping = ops.box_iou(objects.boxes_xyxy, objects.boxes_xyxy) > _MIN_OVERLAP_IOU
        index_pairs = (is_overlapping & (objects.labels[:, None] < objects.labels)).nonzero()
        pair_counts.update(map(tuple, objects.labels[index_pairs].tolist()))
        object_counts.update(objects.labels.tolist())
    return sorted(
        [first, second]
        for (first, second), count in pair_counts.items()
        if count >= _MIN_OVERLAP_FRACTION * min(object_counts[first], object_counts[second])
    )
