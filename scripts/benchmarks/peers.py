"""DETR, fine-tuned from COCO for the few-shot benchmark, and YOLOv5n, which the export benchmark times.

DETR gets a larger input where the labels show small objects, by the rule that our own `train` uses.
"""

import hashlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
import transformers as tf
from datasets import Dataset

import cascade_hqp as hqp
from cascade_hqp.core.devices import autocast, get_fastest_dtype
from cascade_hqp.data.schema import disable_image_decoding, get_ground_truths, get_image_sizes
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.structures.boxes import scale_boxes
from cascade_hqp.training.collator import read_sample
from cascade_hqp.training.label_statistics import estimate_scale_factor

CPU = torch.device("cpu")
DETR_STEPS = 200
DETR_BATCH_SIZE = 2
DETR_LEARNING_RATE = 1e-4
DETR = "facebook/detr-resnet-50"
YOLOV5N_SHA256 = "4f180cf23ba0717a"


def choose_input_size(train: Dataset, min_size: int, max_size: int) -> int:
    sizes = get_image_sizes(train)
    scale_factor = estimate_scale_factor(hqp.CascadeHqpImageProcessor(), get_ground_truths(train), sizes)
    return min(round(min_size * scale_factor / 32) * 32, max_size)


def sample_batches(image_count: int, batch_size: int, step_count: int) -> Iterator[list[int]]:
    random = Random(0)
    order = (index for _ in itertools.count() for index in random.sample(range(image_count), image_count))
    return (list(itertools.islice(order, batch_size)) for _ in range(step_count))


def create_scheduler(optimizer: torch.optim.Optimizer, steps: int) -> Any:
    return tf.get_wsd_schedule(optimizer, steps // 20, steps * 3 // 5, steps, decay_type="linear")


def load_detr(names: list[str]) -> Any:
    """Return DETR for `names`. Each class is initialized to the mean of COCO's, which preserves objectness."""
    pretrained = tf.DetrForObjectDetection.from_pretrained(DETR).class_labels_classifier
    model = tf.DetrForObjectDetection.from_pretrained(
        DETR, id2label=dict(enumerate(names)), ignore_mismatched_sizes=True, dropout=0.0
    )
    for name, values in pretrained.state_dict().items():
        classes = values[:-1].mean(0).expand(len(names), *values.shape[1:])
        model.class_labels_classifier.state_dict()[name].copy_(torch.cat([classes, values[-1:]]))
    for name, values in model.model.backbone.named_parameters():
        values.requires_grad &= "layer4" in name or "stages.3" in name  # More steps in the same time.
    return model


def train_detr(train: Dataset) -> hqp.Detector:
    torch.manual_seed(0)
    size = dict.fromkeys(("height", "width"), choose_input_size(train, 448, 704))
    model = load_detr(hqp.class_names(train))
    model.to(memory_format=torch.channels_last).train()
    learning_rate_multipliers = {"backbone": 0.1, "class_labels_classifier": 30}
    groups = [
        {
            "params": [values],
            "lr": DETR_LEARNING_RATE
            * next((x for part, x in learning_rate_multipliers.items() if part in name), 1),
        }
        for name, values in model.named_parameters()
        if values.requires_grad
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=1e-4, fused=True)
    scheduler = create_scheduler(optimizer, DETR_STEPS)
    encoder = hqp.CascadeHqpImageProcessor(size=size, use_sam=False)
    samples = [read_sample(row, encoder) for row in disable_image_decoding(train)]
    random = Random(0)
    for batch in sample_batches(len(samples), DETR_BATCH_SIZE, DETR_STEPS):
        examples = [
            encoder.encode_sample(hqp.Augmentation(object_zoom=0)(samples[i], encoder, random)) for i in batch
        ]
        labels = []
        for example in examples:
            targets = example["labels"]
            is_object = (targets["class_labels"] >= 0) & (targets["iscrowd"] == 0)
            labels.append({key: targets[key][is_object] for key in ("class_labels", "boxes")})
        with autocast(CPU, get_fastest_dtype(CPU)):
            model(torch.stack([x["pixel_values"] for x in examples]), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return hqp.Detector(model, tf.DetrImageProcessor(size=size))


class YoloDetector(hqp.Detector):
    """A YOLOv5 model with the letterbox and the NMS of its own `val.py`, and the threshold of its `detect.py`."""

    score_threshold = 0.25

    def __init__(self, model: Any, names: list[str], image_size: int) -> None:
        self.model = model.eval()
        self.class_names = names
        self.image_size = image_size

    def detect(self, images: Sequence[LoadedImage], proposals: object) -> list[hqp.Detections]:
        from utils.augmentations import letterbox
        from utils.general import non_max_suppression

        results = []
        for loaded_image in images:
            pixels, (scale, _), padding = letterbox(np.asarray(loaded_image.image), self.image_size)
            outputs = self.model(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)[0]
            (rows,) = non_max_suppression(outputs, 0.001, 0.6, multi_label=True)
            factor = loaded_image.width / loaded_image.image.width / scale
            boxes = scale_boxes(rows[:, :4] - torch.tensor(padding * 2), factor, factor)
            results.append(
                hqp.Detections(boxes, rows[:, 4], rows[:, 5].long()).clip_to_image(
                    loaded_image.width, loaded_image.height
                )
            )
        return results


def load_yolov5n(checkout: Path, class_count: int) -> Any:
    """Return YOLOv5n for `class_count` classes. Its code is under the GPL, and stays in a checkout of its own."""
    sys.path.insert(0, str(checkout))
    from models import common, yolo

    weights = checkout / "yolov5n.pt"
    if not hashlib.sha256(weights.read_bytes()).hexdigest().startswith(YOLOV5N_SHA256):
        raise SystemExit(f"{weights} is not the release's: its SHA-256 should start with {YOLOV5N_SHA256}.")
    layers = [getattr(common, name) for name in ("Bottleneck", "C3", "Concat", "Conv", "SPPF")]
    layers += [
        getattr(torch.nn, x)
        for x in ["SiLU", "BatchNorm2d", "ModuleList", "Sequential", "Conv2d", "MaxPool2d", "Upsample"]
    ]
    with torch.serialization.safe_globals([set, *layers, yolo.Detect, (yolo.Model, "models.yolo.Model")]):
        pretrained = torch.load(weights, weights_only=True)["model"].float()
    model = yolo.Model(pretrained.yaml, nc=class_count)
    shapes = {name: values.shape for name, values in model.state_dict().items()}
    model.load_state_dict(
        {k: v for k, v in pretrained.state_dict().items() if shapes.get(k) == v.shape}, strict=False
    )
    return model
