"""The nano model and processor that a run starts from."""

from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.classes import match_classes
from cascade_hqp.data.schema import class_names, get_coco_category_ids, get_ground_truths, get_image_sizes
from cascade_hqp.model.nano.modeling import CascadeHqpNanoForObjectDetection
from cascade_hqp.model.nano.network import STRIDES
from cascade_hqp.model.nano.processor import create_nano_processor
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.training.inheritance import BASE_CLASS_NAMES
from cascade_hqp.training.label_statistics import find_overlapping_classes
from cascade_hqp.training.nano.input_size import choose_input_size
from cascade_hqp.training.settings import TrainingSettings


def adapt_nano_model(
    model: CascadeHqpNanoForObjectDetection, settings: TrainingSettings, train: Dataset
) -> CascadeHqpImageProcessor:
    """Give `model` the classes of `train`, and return a processor at the scale that suits its objects."""
    for name in ("quick", "backbone", "model", "patience"):
        if getattr(settings, name):
            option = "--set" if name == "model" else f"--{name}"
            raise InputError(f"{option} does not apply to the nano model. Leave it out.")
    names, old_names = class_names(train), list(model.config.id2label.values())
    source_labels = match_classes(names, old_names)
    absent_names = [name for label, name in enumerate(old_names) if label not in source_labels]
    if absent_names and settings.keep_classes and old_names != BASE_CLASS_NAMES:
        raise InputError(
            f"The data lacks these classes of --init: {', '.join(absent_names)}. The nano model trains its whole "
            "network, so it would forget them. Add images with those classes, or add --no-keep-classes."
        )
    model.set_classes(names, source_labels)
    model.config.category_ids = get_coco_category_ids(train)

    ground_truths = get_ground_truths(train)
    image_sizes = get_image_sizes(train)
    input_size, zoom = choose_input_size(ground_truths, image_sizes)
    if settings.image_size:
        input_size, zoom = round(settings.image_size / STRIDES[-1]) * STRIDES[-1], 1.0
    processor = create_nano_processor(input_size, settings.zoom or zoom)
    return processor.with_settings(overlapping_classes=find_overlapping_classes(ground_truths))
