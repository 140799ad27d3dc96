"""Scenes of colored squares, and a detector with known outputs on them."""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from typer.testing import CliRunner

from cascade_hqp.cli import app
from cascade_hqp.detector.base import Detector
from cascade_hqp.structures.boxes import scale_boxes, to_box_tensor
from cascade_hqp.structures.detections import Detections

SQUARES = {"red": (16, 16, 56, 56), "lime": (72, 8, 112, 48), "blue": (64, 52, 104, 92)}
MARKUP_NAME = "../<script>alert(1)</script>[bold]$x^{$"


class ColorDetector(Detector):
    """Finds the red, green and blue region of an image, with scores of 0.9, 0.6 and 0.05."""

    name = "colours"
    category_ids = [1, 3, 90]  # noqa: RUF012
    score_threshold = saved_threshold = 0.3

    def __init__(self, names=("red", "lime", "blue")):
        self.class_names = list(names)

    def detect(self, images, proposals):
        return [self._detect_image(loaded_image) for loaded_image in images]

    def _detect_image(self, loaded_image):
        masks = np.moveaxis(np.asarray(loaded_image.image) > 128, 2, 0)
        labels = torch.tensor([label for label in range(3) if masks[label].any()], dtype=torch.long)
        boxes = to_box_tensor([Image.fromarray(masks[label]).getbbox() for label in labels])
        boxes = scale_boxes(
            boxes,
            loaded_image.width / loaded_image.image.width,
            loaded_image.height / loaded_image.image.height,
        )
        return Detections(boxes, torch.tensor([0.9, 0.6, 0.05])[labels], labels)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.sources = []
        self.text = ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def create_scene(*colors, size=(128, 96)):
    image = Image.new("RGB", size)
    for color in colors:
        image.paste(color, SQUARES[color])
    return image


def save_scene(path, *colors):
    path.parent.mkdir(parents=True, exist_ok=True)
    create_scene(*colors).save(path, quality=100, subsampling=0)
    return path


def write_coco(directory, names=("red", "lime", "blue")):
    """Three images with ids 70, 80, 90; the classes have ids 7, 5, 2."""
    contents = {70: ["red", "lime"], 80: ["red", "blue"], 90: []}
    ids = dict(zip(SQUARES, (7, 5, 2), strict=True))
    images = []
    annotations = []
    for image_id, colors in contents.items():
        name = save_scene(directory / f"photo{image_id}.png", *colors).name
        images.append({"id": image_id, "file_name": name, "width": 128, "height": 96})
        for color in colors:
            box = [*SQUARES[color][:2], 40, 40]
            annotations.append(
                {"id": len(annotations), "image_id": image_id, "category_id": ids[color], "bbox": box}
            )
    categories = [{"id": id_, "name": name} for id_, name in zip(ids.values(), names, strict=True)]
    path = directory / "labels.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def run_cli(*arguments):
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False, color=True
    )


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
