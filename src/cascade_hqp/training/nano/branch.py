"""Conversions between a nano model, which trains by itself, and the nano branch of Cascade HQP-DETR."""

import copy
from collections.abc import Sequence
from statistics import median
from typing import Any

import torch

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.fusion import NanoBranch
from cascade_hqp.model.nano.configuration import ARCHITECTURE_FIELDS, CascadeHqpNanoConfig
from cascade_hqp.model.nano.modeling import CascadeHqpNanoForObjectDetection
from cascade_hqp.model.nano.network import STRIDES
from cascade_hqp.model.nano.processor import create_nano_processor
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.structures.views import Size, View

# The branch resizes its host's input, and enlarging that adds time but no detail.
_MAX_RELATIVE_SCALE = 1.4


def create_branch(
    nano: CascadeHqpNanoForObjectDetection,
    host_config: CascadeHqpConfig,
    host_processor: CascadeHqpImageProcessor,
    input_size: int,
    logit_offset: float = 0.0,
) -> NanoBranch:
    """Return a frozen copy of `nano` whose fusion weights are 0, and describe it in `host_config`."""
    host_config.nano = {name: getattr(nano.config, name) for name in ARCHITECTURE_FIELDS}
    host_config.nano_input_size = input_size
    branch = NanoBranch(host_config)
    weights = nano.model.state_dict()
    branch.network.load_state_dict(weights | {"classifier.bias": weights["classifier.bias"] + logit_offset})
    branch.pixel_mean[:, 0, 0] = torch.tensor(host_processor.image_mean)
    branch.pixel_std[:, 0, 0] = torch.tensor(host_processor.image_std)
    return branch.to(nano.device).eval().requires_grad_(False)


def extract_nano_model(host: Any) -> CascadeHqpNanoForObjectDetection:
    """Return a trainable copy of the nano branch of `host`."""
    nano = CascadeHqpNanoForObjectDetection(
        CascadeHqpNanoConfig(id2label=dict(host.config.id2label), **host.config.nano)
    )
    nano.model = copy.deepcopy(host.model.nano.network).requires_grad_()
    return nano


def match_host_scale(
    nano_processor: CascadeHqpImageProcessor, host_processor: CascadeHqpImageProcessor, sizes: Sequence[Size]
) -> tuple[CascadeHqpImageProcessor, int]:
    """Return the processor with which to train the branch, and the input size that shows a host's view at that scale.

    Args:
        sizes: The width and the height of each training image.
    """
    host_views = [_get_finest_view(host_processor, size) for size in sizes]
    scale = median(
        _get_finest_view(nano_processor, size).magnification / view.magnification
        for size, view in zip(sizes, host_views, strict=True)
    )
    if scale > _MAX_RELATIVE_SCALE:
        training_size = nano_processor.size["longest_edge"] * _MAX_RELATIVE_SCALE / scale
        nano_processor = create_nano_processor(_round_to_stride(training_size), nano_processor.zoom)
        scale = _MAX_RELATIVE_SCALE
    return nano_processor, _round_to_stride(scale * median(max(view.size) for view in host_views))


def _get_finest_view(processor: CascadeHqpImageProcessor, size: Size) -> View:
    return processor.create_view(processor.get_tiles(size)[0].window)


def _round_to_stride(length: float) -> int:
    return max(round(length / STRIDES[-1]), 2) * STRIDES[-1]
