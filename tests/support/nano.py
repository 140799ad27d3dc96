"""A nano checkpoint with random weights."""

import torch

from cascade_hqp.model.nano.configuration import CascadeHqpNanoConfig
from cascade_hqp.model.nano.modeling import CascadeHqpNanoForObjectDetection
from cascade_hqp.model.nano.processor import create_nano_processor
from cascade_hqp.training.nano.branch import create_branch


def create_tiny_nano(class_names=("red", "blue"), input_size=96, zoom=1.0):
    """Return a model whose scores and boxes depend on the image, and its processor."""
    torch.manual_seed(0)
    config = CascadeHqpNanoConfig(
        id2label=dict(enumerate(class_names)),
        backbone_name="test_efficientnet",
        neck_channels=8,
        embedding_size=16,
    )
    model = CascadeHqpNanoForObjectDetection(config)
    with torch.no_grad():
        model.model.classifier.weight.normal_(std=0.4)
        model.model.classifier.bias.fill_(-3)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        # Without fitted batch statistics, the activations vanish in evaluation mode.
        model.train()(torch.nn.functional.interpolate(torch.rand(8, 3, 6, 6), 96))
    return model.eval(), create_nano_processor(input_size, zoom)


def save_tiny_nano(directory, **options):
    for part in create_tiny_nano(**options):
        part.save_pretrained(directory)
    return directory


def create_tiny_fused_model(model, processor, score_weight=0.4, box_weight=0.6, input_size=96):
    """Give a Cascade HQP-DETR `model` a nano branch with random weights, and return it."""
    nano, _ = create_tiny_nano(list(model.config.id2label.values()))
    model.model.nano = create_branch(nano, model.config, processor, input_size)
    model.model.nano.score_weights.fill_(score_weight)
    model.model.nano.box_weights.fill_(box_weight)
    return model
