"""The demo's pipeline: synthesize road sign scenes, then train, evaluate and export a detector."""

import logging
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from PIL import Image, ImageOps

from cascade_hqp.core.devices import Device
from cascade_hqp.core.errors import MissingExtraError
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.detector.base import Detector
from cascade_hqp.detector.onnx import ONNX_FILE_NAME
from cascade_hqp.drawing import draw_detections
from cascade_hqp.evaluation import Evaluation, evaluate_detector
from cascade_hqp.export import export_onnx
from cascade_hqp.io.outputs import OutputDirectory
from cascade_hqp.proposals.dataset import iterate_image_sources
from cascade_hqp.synthesis.paste.dataset import paste_objects
from cascade_hqp.synthesis.paste.scenes import SceneSettings
from cascade_hqp.synthesis.signs import draw_road_signs
from cascade_hqp.training.run import train_detector
from cascade_hqp.training.settings import TrainingSettings

logger = logging.getLogger(__name__)

SETTINGS = TrainingSettings(quick=True, proposals="sparse")
_SCENE_SETTINGS = SceneSettings(min_scale=0.12, max_scale=0.5)
_COLUMN_COUNT = 3
_ROW_COUNT = 2
_CELL_SIZE = 384


@dataclass(frozen=True)
class DemoResult:
    checkpoint: Path
    image_path: Path
    evaluation: Evaluation
    export_path: Path | None


def run_demo(
    output_directory: Path,
    settings: TrainingSettings = SETTINGS,
    *,
    training_image_count: int = 16,
    test_image_count: int = 6,
    device: Device | None = None,
) -> DemoResult:
    """Paste scenes, train on them, score and draw the detections in other scenes, and export if ONNX is installed."""
    OutputDirectory(output_directory, "demo").check_usable()
    logger.info("Pasting road signs into scenes.")
    signs = draw_road_signs()
    paste_objects(
        signs, output_directory / "scenes", count=training_image_count, seed=0, settings=_SCENE_SETTINGS
    )
    paste_objects(
        signs, output_directory / "unseen", count=test_image_count, seed=1, settings=_SCENE_SETTINGS
    )
    checkpoint = train_detector(
        output_directory / "scenes", output_directory / "model", settings, device=device
    ).directory

    logger.info("Detecting signs in unseen scenes.")
    detector = Detector.from_pretrained(checkpoint, device)
    evaluation = evaluate_detector(detector, load_detection_dataset(output_directory / "unseen")["train"])
    _draw_contact_sheet(detector, evaluation).save(output_directory / "detections.jpg", quality=85)

    export_path = None
    try:
        export_onnx(
            checkpoint, output_directory / "exported", images=[*iterate_image_sources(evaluation.dataset)][:2]
        )
        export_path = output_directory / "exported" / ONNX_FILE_NAME
    except MissingExtraError as error:
        logger.warning("%s", error)
    return DemoResult(checkpoint, output_directory / "detections.jpg", evaluation, export_path)


def _draw_contact_sheet(detector: Detector, evaluation: Evaluation) -> Image.Image:
    """Return a grid of the first evaluated images with their detections."""
    sheet = Image.new("RGB", (_COLUMN_COUNT * _CELL_SIZE, _ROW_COUNT * _CELL_SIZE), "white")
    images = islice(iterate_image_sources(evaluation.dataset), _COLUMN_COUNT * _ROW_COUNT)
    for index, image in enumerate(images):
        detections = detector.confident(evaluation.detections[index])
        cell = draw_detections(image, detections, detector.class_names)
        cell = ImageOps.pad(cell, (_CELL_SIZE, _CELL_SIZE), color="white")
        row, column = divmod(index, _COLUMN_COUNT)
        sheet.paste(cell, (column * _CELL_SIZE, row * _CELL_SIZE))
    return sheet
