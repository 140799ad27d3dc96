"""Runs the current model on an uploaded image, which does not join the project."""

import base64
import tempfile
from pathlib import Path
from typing import Any

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import ImageRecord, remap_label_classes
from cascade_hqp.io.images import load_reduced_image
from cascade_hqp.teach.service import SuggestionService
from cascade_hqp.teach.suggestions import filter_suggestions
from cascade_hqp.teach.views import encode_jpeg


def build_preview(service: SuggestionService, content: bytes) -> dict[str, Any]:
    """Return the image file `content` as a base64 JPEG, its size, and detections whose scores are confidences."""
    model = service.retraining.live_model
    detector = model.detector if model else service.predictor.initial_model
    if detector is None:
        raise InputError("There is no model yet. Draw a box, and try again once suggestions appear.")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "upload")
        path.write_bytes(content)
        try:
            loaded_image = load_reduced_image(path)
        except InputError as error:
            raise InputError(str(error).replace(str(path), "This file")) from error
        labels = detector.detect(path).rescale_scores()
    candidates = remap_label_classes(labels, service.store.manifest.class_id_map)
    nesting_classes = service.selector.queue.nesting_classes
    suggestions = filter_suggestions(ImageRecord(name=path.name), candidates, nesting_classes)
    return {
        "size": (loaded_image.width, loaded_image.height),
        "jpeg": base64.b64encode(encode_jpeg(loaded_image.image, "screen")).decode(),
        "boxes": [label.model_dump() for label in suggestions],
    }
