"""Readers of the per-layer decoder predictions of each supported detector family.

A reader returns logits `(batch, layers, queries, classes)` and boxes `(batch, layers, queries, 4)`,
`cxcywh` as fractions of the input. It restores every model attribute that it changes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.core.errors import InputError
from cascade_hqp.detector.cqtr.scaling import InputConstraints

LayerOutputs = tuple[Tensor, Tensor]
ModelInputs = Mapping[str, Tensor]


@dataclass(frozen=True)
class DetectorFamily:
    """The family-specific parts of running a detector.

    Attributes:
        read_layers: Runs a model and returns each layer's logits and boxes.
        uses_softmax: Whether scores are a softmax with a last "no object" class, rather than sigmoids.
        get_input_constraints: Gives the input sizes that a model can take, from its config.
    """

    read_layers: Callable[[Any, ModelInputs], LayerOutputs]
    uses_softmax: bool = False
    get_input_constraints: Callable[[Any], InputConstraints] = lambda config: InputConstraints()


def get_family(model: Any) -> DetectorFamily:
    """Return the family of `model`, or raise an `InputError` that lists the supported ones."""
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    # A class may be renamed by subclassing, or be a bare decoder with the same `model_type`.
    is_detection_model = any(
        base_class.__name__.endswith("ForObjectDetection") for base_class in type(model).__mro__
    )
    if model_type not in FAMILIES or not is_detection_model:
        raise InputError(
            f"CQTR cannot read the decoder layers of this {type(model).__name__}. Use a detector from "
            f"AutoModelForObjectDetection whose model type is one of: {', '.join(FAMILIES)}. "
            "Tiling works with any detector."
        )
    return FAMILIES[model_type]


@contextmanager
def override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the duration of the context."""
    original_value = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original_value)


@contextmanager
def use_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode for the duration of the context."""
    with ExitStack() as stack:
        for module in model.modules():
            if module.training:
                stack.enter_context(override_attribute(module, "training", False))
        yield


def _read_cascade_hqp(model: Any, inputs: ModelInputs) -> LayerOutputs:
    outputs = model(**inputs, output_layers=True)
    valid = outputs.query_mask[0].bool()
    return outputs.layer_logits[:, :, valid], outputs.layer_boxes[:, :, valid]


def _read_detr(model: Any, inputs: ModelInputs) -> LayerOutputs:
    states, _ = _collect_decoder_states(model, inputs)
    return model.class_labels_classifier(states), model.bbox_predictor(states).sigmoid()


def _read_conditional_detr(model: Any, inputs: ModelInputs) -> LayerOutputs:
    states, outputs = _collect_decoder_states(model, inputs)
    centers = outputs.reference_points.transpose(0, 1)[:, None]
    return model.class_labels_classifier(states), _apply_box_deltas(centers, model.bbox_predictor(states))


def _read_dab_detr(model: Any, inputs: ModelInputs) -> LayerOutputs:
    outputs = model.model(**inputs, return_dict=True)
    states = outputs.intermediate_hidden_states.transpose(0, 1)
    anchors = outputs.reference_points.transpose(0, 1)
    return model.class_embed(states), _apply_box_deltas(anchors, model.bbox_predictor(states))


def _read_deformable_detr(model: Any, inputs: ModelInputs) -> LayerOutputs:
    outputs = model.model(**inputs)
    states = outputs.intermediate_hidden_states.unbind(1)
    anchors = [outputs.init_reference_points, *outputs.intermediate_reference_points.unbind(1)]
    logits = [model.class_embed[layer](state) for layer, state in enumerate(states)]
    boxes = [
        _apply_box_deltas(anchors[layer], model.bbox_embed[layer](state))
        for layer, state in enumerate(states)
    ]
    return torch.stack(logits, dim=1), torch.stack(boxes, dim=1)


def _read_rt_detr(model: Any, inputs: ModelInputs) -> LayerOutputs:
    # With `anchor_image_size` the model reuses anchors that fit only that size.
    with override_attribute(model.model.config, "anchor_image_size", None):
        outputs = model.model(**inputs)
    return outputs.intermediate_logits, outputs.intermediate_reference_points


def _read_d_fine(model: Any, inputs: ModelInputs) -> LayerOutputs:
    # The decoder scores every layer only in training. Setting only its own flag keeps dropout disabled.
    decoder = model.model.decoder
    with override_attribute(decoder, "training", True):
        logits, boxes = _read_rt_detr(model, inputs)
    layers = slice(1, decoder.eval_idx + 2)  # A preliminary head comes first.
    return logits[:, layers], boxes[:, layers]


def _read_rf_detr(model: Any, inputs: ModelInputs) -> LayerOutputs:
    outputs = model.model(**inputs)
    anchors = outputs.intermediate_reference_points[-1]
    layers = [model.predict_class_and_boxes(state, anchors) for state in outputs.intermediate_hidden_states]
    logits, boxes = zip(*layers, strict=True)
    return torch.stack(logits, dim=1), torch.stack(boxes, dim=1)


def _collect_decoder_states(model: Any, inputs: ModelInputs) -> tuple[Tensor, Any]:
    """Return each layer's normalised state, which these models keep only when set up for training."""
    decoder = model.model.decoder
    states: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in decoder.layers[:-1]:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, state: states.append(state)))
        outputs = model.model(**inputs)
    return torch.stack([*map(decoder.layernorm, states), outputs.last_hidden_state], dim=1), outputs


def _apply_box_deltas(anchors: Tensor, box_deltas: Tensor) -> Tensor:
    """Add `box_deltas` in logit space to `anchors`, which are boxes or only their centers."""
    anchor_logits = anchors.float().logit(eps=1e-5)
    return (F.pad(anchor_logits, (0, 4 - anchor_logits.shape[-1])) + box_deltas).sigmoid()


def _get_patch_constraints(config: Any) -> InputConstraints:
    return InputConstraints(getattr(config.backbone_config, "patch_size", InputConstraints.size_multiple))


def _get_two_stage_constraints(config: Any) -> InputConstraints:
    return InputConstraints(min_pixels=config.two_stage_num_proposals * 16**2 if config.two_stage else 0)


def _get_pyramid_constraints(config: Any) -> InputConstraints:
    # DEIMv2's lite encoder adds a level of stride 32 that `feat_strides` may not list.
    size_multiple = max(*config.feat_strides, InputConstraints.size_multiple)
    return InputConstraints(
        size_multiple, config.num_queries / sum(stride**-2 for stride in config.feat_strides)
    )


def _get_windowed_vit_constraints(config: Any) -> InputConstraints:
    patch_size = config.backbone_config.patch_size
    return InputConstraints(
        patch_size * config.backbone_config.num_windows, config.num_queries * patch_size**2
    )


FAMILIES = {
    "cascade_hqp": DetectorFamily(_read_cascade_hqp, get_input_constraints=_get_patch_constraints),
    "detr": DetectorFamily(_read_detr, uses_softmax=True),
    "conditional_detr": DetectorFamily(_read_conditional_detr),
    "dab-detr": DetectorFamily(_read_dab_detr),
    "deformable_detr": DetectorFamily(
        _read_deformable_detr, get_input_constraints=_get_two_stage_constraints
    ),
    "rt_detr": DetectorFamily(_read_rt_detr, get_input_constraints=_get_pyramid_constraints),
    "rt_detr_v2": DetectorFamily(_read_rt_detr, get_input_constraints=_get_pyramid_constraints),
    "d_fine": DetectorFamily(_read_d_fine, get_input_constraints=_get_pyramid_constraints),
    "deimv2": DetectorFamily(_read_d_fine, get_input_constraints=_get_pyramid_constraints),
    "rf_detr": DetectorFamily(_read_rf_detr, get_input_constraints=_get_windowed_vit_constraints),
}
