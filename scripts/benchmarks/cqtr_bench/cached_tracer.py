"""One fast copy of DETR for every method, and a cache of its forward passes."""

import hashlib
import math
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from cascade_hqp.core.devices import get_fastest_dtype
from cascade_hqp.detector.cqtr.families import LayerOutputs, ModelInputs
from cascade_hqp.detector.cqtr.tracer import Tracer
from cascade_hqp.detector.transformers_detector import TransformersDetector
from cascade_hqp.io.atomic import write_atomically

MODEL = "facebook/detr-resnet-50"


def load_fast_detr() -> TransformersDetector:
    """Return DETR with batch norm folded and its body in the CPU's fastest dtype."""
    model = AutoModelForObjectDetection.from_pretrained(MODEL).eval().requires_grad_(False)
    for parent in list(model.model.backbone.modules()):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and hasattr(norm, "running_var"):
                conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
                    conv.weight, conv.bias, norm.running_mean, norm.running_var, 1e-5, norm.weight, norm.bias
                )
                setattr(parent, name, nn.Identity())
    dtype = get_fastest_dtype(model.device)
    for module in model.model.modules():  # The heads are outside `model.model` and stay float32.
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.to(dtype, memory_format=torch.channels_last)
        elif isinstance(module, nn.ReLU):
            module.inplace = True
    if dtype != torch.float32:
        model.model.forward = torch.autocast("cpu", dtype)(model.model.forward)
    return TransformersDetector(model, AutoImageProcessor.from_pretrained(MODEL))


class CachedTracer(Tracer):
    """Caches each forward pass in `cache_directory` by input hash, and sums the inputs' `pixel_count`."""

    def __init__(self, detector: TransformersDetector, directory: Path) -> None:
        super().__init__(detector)
        self.cache_directory = directory
        self.pixel_count = 0

    def run_model(self, inputs: ModelInputs) -> LayerOutputs:
        pixels = inputs["pixel_values"]
        self.pixel_count += math.prod(pixels.shape[-2:])
        key = hashlib.sha1(repr(pixels.shape).encode() + pixels.numpy().tobytes()).hexdigest()
        path = self.cache_directory / f"{key}.safetensors"
        if not path.exists():
            logits, boxes = super().run_model(inputs)
            with write_atomically(path) as temporary_path:
                save_file({"logits": logits, "boxes": boxes}, temporary_path)
        saved = load_file(path)
        return saved["logits"].clone(), saved["boxes"].clone()
