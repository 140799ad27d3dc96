"""The model and processor that a run starts from."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from huggingface_hub.errors import StrictDataclassError

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.classes import match_classes
from cascade_hqp.data.schema import class_names, get_coco_category_ids, get_ground_truths, get_image_sizes
from cascade_hqp.detector import Detector
from cascade_hqp.detector.hqp import HqpDetector
from cascade_hqp.detector.pretrained import base_checkpoint, nano_base_checkpoint
from cascade_hqp.io.outputs import AnyPath
from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.modeling import CascadeHqpForObjectDetection
from cascade_hqp.model.nano.modeling import CascadeHqpNanoForObjectDetection
from cascade_hqp.model.presets import check_settings, create_detector
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.proposals.settings import get_preset_settings
from cascade_hqp.structures.detections import GroundTruth
from cascade_hqp.training.inheritance import append_retained_classes, find_retained_overlaps
from cascade_hqp.training.label_statistics import (
    MAX_UNTILED_SCALE_FACTOR,
    apply_scale_factor,
    estimate_scale_factor,
    find_overlapping_classes,
)
from cascade_hqp.training.nano.initialization import adapt_nano_model
from cascade_hqp.training.settings import TrainingSettings

logger = logging.getLogger(__name__)

Model = CascadeHqpForObjectDetection
ModelAndProcessor = tuple[Model, CascadeHqpImageProcessor]

# Settings that keep the shapes of the weights but change their meaning.
_WEIGHT_SEMANTICS = frozenset({"num_attention_heads", "relative_box_updates"})


def initialize_detector(
    settings: TrainingSettings, train: Dataset, device: torch.device
) -> tuple[Any, CascadeHqpImageProcessor]:
    """Return a detector for the classes of `train`, whose processor has the scale that suits its objects.

    With `keep_classes`, the other classes of `init` follow those of `train`, and the checkpoint's scale stays.
    """
    source = _load_source(settings)
    if source is not None and isinstance(source[0], CascadeHqpNanoForObjectDetection):
        return source[0].to(device), adapt_nano_model(source[0], settings, train)
    names, category_ids = class_names(train), get_coco_category_ids(train)
    if source is None:
        backbone = str(settings.backbone) if settings.backbone else None
        model, processor = create_detector(
            names, settings.preset or "small", backbone=backbone, **settings.model
        )
        model.config.category_ids = category_ids
    else:
        model, processor = adapt_to_classes(*source, names, keep_classes=settings.keep_classes)
        model.config.category_ids = _append_retained_ids(category_ids, model.config, source[0].config)
        model = _reconfigure_model(model, settings.model)
    processor = _fit_processor(processor, model.config, settings, train)
    return model.to(device), processor.to(device)


def load_checkpoint(name: AnyPath) -> tuple[Any, CascadeHqpImageProcessor]:
    """Load a checkpoint of ours to train further, on the CPU. `base` and `starter` name those of the package."""
    is_base = name == "base" and not Path(name, "config.json").exists()
    source = Detector.from_pretrained(base_checkpoint() if is_base else name, "cpu")
    if not isinstance(source, HqpDetector) or not isinstance(source.model, torch.nn.Module):
        raise InputError(f"'{name}' is not a Cascade HQP-DETR checkpoint, which is what --init takes.")
    return source.model, source.image_processor


def adapt_to_classes(
    source: Model, processor: CascadeHqpImageProcessor, names: Sequence[str], *, keep_classes: bool
) -> ModelAndProcessor:
    """Return copies of a checkpoint for the classes `names` and, with `keep_classes`, for its other classes."""
    all_names = append_retained_classes(names, source) if keep_classes else list(names)
    if processor.nms_threshold < 1:
        old_labels = match_classes(all_names, list(source.config.id2label.values()))
        overlaps = find_retained_overlaps(processor.overlapping_classes, old_labels, len(names))
        processor = processor.with_settings(overlapping_classes=overlaps)
    return copy_with_classes(source, all_names), processor


def add_overlapping_classes(
    processor: CascadeHqpImageProcessor, ground_truths: Sequence[GroundTruth]
) -> CascadeHqpImageProcessor:
    """Return a processor that also lets the classes whose boxes coincide in `ground_truths` share a box."""
    if processor.nms_threshold >= 1:
        return processor
    pairs = find_overlapping_classes(ground_truths) + (processor.overlapping_classes or [])
    return processor.with_settings(overlapping_classes=sorted(pairs))


def scale_processor(processor: CascadeHqpImageProcessor, scale_factor: float) -> CascadeHqpImageProcessor:
    """Return a processor that magnifies by about `scale_factor`, with SAM's tiles if the objects are that small."""
    processor = apply_scale_factor(processor, scale_factor)
    if scale_factor >= MAX_UNTILED_SCALE_FACTOR or processor.zoom > 1:
        return _use_tiled_proposals(processor)
    return processor


def copy_with_classes(model: Model, names: Sequence[str]) -> Model:
    """Return a copy of `model` for the classes `names`. Classes that match by name keep their weights."""
    old_names = list(model.config.id2label.values())
    model = copy_model(model)
    model.set_classes(names, match_classes(names, old_names))
    return model


def copy_model(model: Model) -> Model:
    """Return a copy that shares a frozen backbone."""
    backbone = model.model.backbone
    memo = {id(backbone): backbone} if model.config.freeze_backbone else {}
    return copy.deepcopy(model, memo)


def _load_source(settings: TrainingSettings) -> tuple[Any, CascadeHqpImageProcessor] | None:
    """Load the checkpoint that the run starts from, or return None if it starts from scratch."""
    preset = settings.preset
    if preset == "nano" and not settings.init:
        return load_checkpoint(nano_base_checkpoint())
    check_settings(settings.model)
    if settings.backbone and (settings.init or preset == "base"):
        raise InputError(
            "A pretrained checkpoint keeps its backbone. Leave out --backbone, or use --preset small."
        )
    if settings.init or preset == "base" or (preset is None and not settings.backbone):
        model, processor = load_checkpoint(settings.init or base_checkpoint())
        if preset is not None and (preset == "nano") != isinstance(model, CascadeHqpNanoForObjectDetection):
            advice = "pass it as --teacher" if preset == "nano" else "leave out --preset"
            raise InputError(
                f"--preset {preset} trains another architecture than '{settings.init}' has: {advice}."
            )
        return model, processor
    if settings.quick:
        raise InputError(
            "--quick needs a pretrained checkpoint, so it can't go with another preset or architecture."
        )
    if preset is None:
        logger.warning("The pretrained base has another backbone, so the `small` preset trains from scratch.")
    return None


def _fit_processor(
    processor: CascadeHqpImageProcessor, config: CascadeHqpConfig, settings: TrainingSettings, train: Dataset
) -> CascadeHqpImageProcessor:
    """Return the processor with the scale, the overlapping classes and the SAM settings for `train`."""
    ground_truths = get_ground_truths(train)
    retained_count = config.num_labels - len(class_names(train))
    if retained_count:
        logger.info(
            f"Keeping {retained_count:,} classes that the data lacks, so the network and the image scale stay as "
            "they are. To drop those classes, add --no-keep-classes."
        )
    if settings.image_size:
        processor = processor.with_settings(
            size={"height": settings.image_size, "width": settings.image_size}
        )
    if settings.image_size or settings.zoom:
        processor = processor.with_settings(zoom=settings.zoom or 1.0)
    elif config.join_head_proposals and not retained_count:
        # SAM has at most 3 x 3 tiles, so a larger scale factor requires the proposal head.
        image_sizes = get_image_sizes(train)
        processor = scale_processor(processor, estimate_scale_factor(processor, ground_truths, image_sizes))
    if processor.zoom > 1 and not retained_count:
        processor = _use_tiled_proposals(processor)

    sam = processor.proposal_settings
    if settings.proposals:
        sam = get_preset_settings(settings.proposals, None if settings.proposals == "paper" else sam.model)
    sam_name = str(settings.sam_model or sam.model)
    if Path(sam_name).exists():  # The checkpoint must find a local SAM from any working directory.
        sam_name = str(Path(sam_name).resolve())
    processor = processor.with_settings(
        use_sam=config.anchors == "proposals", sam=asdict(sam) | {"model": sam_name}
    )
    return add_overlapping_classes(processor, ground_truths)


def _use_tiled_proposals(processor: CascadeHqpImageProcessor) -> CascadeHqpImageProcessor:
    """Replace SAM's `fast` preset by `thorough`, since the decoder's boxes are imprecise on small objects."""
    sam = processor.proposal_settings
    if sam != get_preset_settings("fast", sam.model):
        return processor
    return processor.with_settings(sam=asdict(get_preset_settings("thorough", sam.model)))


def _append_retained_ids(
    data_ids: Sequence[int], config: CascadeHqpConfig, source: CascadeHqpConfig
) -> list[int]:
    """Give each retained class its id in `source` or, if the data uses that, an unused one."""
    old_ids = dict(zip(source.id2label.values(), source.category_ids or (), strict=False))
    unused_ids = count(max([*data_ids, *old_ids.values()]) + 1)
    ids = list(data_ids)
    for name in list(config.id2label.values())[len(data_ids) :]:
        is_id_available = name in old_ids and old_ids[name] not in data_ids
        ids.append(old_ids[name] if is_id_available else next(unused_ids))
    return ids


def _reconfigure_model(source: Model, changes: Mapping[str, Any]) -> Model:
    changed_names = [name for name, value in changes.items() if getattr(source.config, name) != value]
    if not changed_names:
        return source
    mismatch_error = InputError(
        f"The settings {', '.join(changed_names)} don't fit the pretrained weights. "
        "To train from scratch, use --preset small and leave out --init."
    )
    try:
        model = Model(CascadeHqpConfig(**source.config.to_dict() | dict(changes)))
        model.load_state_dict(model.state_dict() | source.state_dict(), strict=False)
    except (RuntimeError, StrictDataclassError) as error:
        raise mismatch_error from error
    # The proposal head is the only module that can be added or removed without disturbing the others.
    unmatched_names = model.state_dict().keys() ^ source.state_dict().keys()
    if _WEIGHT_SEMANTICS.intersection(changed_names) or any(
        "proposal_head" not in name for name in unmatched_names
    ):
        raise mismatch_error
    model.name_or_path = source.name_or_path
    return model
