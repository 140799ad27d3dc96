"""YOLO12n as a peer, fine-tuned from COCO in two ways.

Ultralytics is under the AGPL and is no dependency of this project: install it in an environment of its own.
"""

import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from datasets import Dataset
from torch import nn
from torch.utils.data import DataLoader

import cascade_hqp as hqp
from cascade_hqp.core.devices import autocast, resolve_device
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.processing.padding import pad_examples
from cascade_hqp.structures.boxes import scale_boxes
from cascade_hqp.training.nano.mosaics import MosaicDataset, MosaicSettings, SourceImage

WEIGHTS_SHA256 = "419ff3dca37d69ba"
BATCH_SIZE = 16
HEAD_LEARNING_RATE, BODY_LEARNING_RATE = 2e-3, 4e-4
MAX_CROP_SIZE = 448


class UltralyticsDetector(hqp.Detector):
    """A model with Ultralytics' letterbox, the NMS of its validator and the threshold of its predictor."""

    score_threshold = 0.25

    def __init__(self, model: Any, class_names: list[str], input_size: int) -> None:
        self.model, self.class_names, self.input_size = model.float().eval(), class_names, input_size

    def detect(self, images: Sequence[LoadedImage], proposals: object) -> list[hqp.Detections]:
        from ultralytics.data.augment import LetterBox
        from ultralytics.utils import nms, ops

        results = []
        for loaded in images:
            original = np.asarray(loaded.image)
            pixels = torch.from_numpy(LetterBox((self.input_size,) * 2, auto=True)(image=original))
            outputs = self.model(pixels.to(next(self.model.parameters()).device).permute(2, 0, 1)[None] / 255)
            (rows,) = nms.non_max_suppression(outputs[0].cpu(), 0.001, 0.6, multi_label=True, max_time_img=60)
            boxes = ops.scale_boxes(pixels.shape[:2], rows[:, :4].clone(), original.shape[:2])
            factor = loaded.width / loaded.image.width
            results.append(hqp.Detections(scale_boxes(boxes, factor, factor), rows[:, 4], rows[:, 5].long()))
        return results


def load_pretrained(weights: Path) -> Any:
    """Return Ultralytics' `YOLO` for the released weights. They are a pickle, so the digest is checked first."""
    from ultralytics import YOLO

    if not hashlib.sha256(weights.read_bytes()).hexdigest().startswith(WEIGHTS_SHA256):
        raise SystemExit(
            f"{weights} is not the released yolo12n.pt, whose SHA-256 starts with {WEIGHTS_SHA256}."
        )
    return YOLO(weights)


def replace_classes(model: Any, class_count: int) -> None:
    """Give the model `class_count` classes, each starting as the mean of COCO's."""
    head = model.model[-1]
    for branch in head.cv3:
        pretrained, branch[-1] = branch[-1], nn.Conv2d(branch[-1].in_channels, class_count, 1)
        for name, values in pretrained.state_dict().items():
            branch[-1].state_dict()[name].copy_(values.mean(0, keepdim=True))
    model.nc = head.nc = class_count
    head.no = class_count + 4 * head.reg_max


def train_on_mosaics(
    images: Sequence[SourceImage],
    class_names: list[str],
    weights: Path,
    *,
    input_size: int,
    step_count: int,
    probabilities: np.ndarray | None = None,
) -> hqp.Detector:
    """Fine-tune with Ultralytics' loss on the nano model's mosaics, under a schedule for few images."""
    from ultralytics.cfg import get_cfg

    torch.manual_seed(0)
    device = resolve_device()
    model = load_pretrained(weights).model.float()
    replace_classes(model, len(class_names))
    model.args, model.criterion = get_cfg(), None
    model.to(device, memory_format=torch.channels_last).train().requires_grad_(True)
    model.model[-1].dfl.requires_grad_(False)
    groups = [
        {"params": model.model[:-1].parameters(), "lr": BODY_LEARNING_RATE},
        {"params": [x for x in model.model[-1].parameters() if x.requires_grad], "lr": HEAD_LEARNING_RATE},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.01, fused=True)
    warmup_steps, decay_steps = int(0.06 * step_count), int(0.6 * step_count)
    scheduler = transformers.get_wsd_schedule(
        optimizer, warmup_steps, decay_steps, step_count, decay_type="linear"
    )
    settings = MosaicSettings(crop_size=min(input_size, MAX_CROP_SIZE))
    examples = MosaicDataset(images, step_count * BATCH_SIZE, settings, probabilities=probabilities)
    on_gpu = device.type == "cuda"
    for batch in DataLoader(examples, BATCH_SIZE, collate_fn=convert_batch, num_workers=int(on_gpu)):
        batch = {name: values.to(device) for name, values in batch.items()}
        with autocast(device, torch.bfloat16 if on_gpu else torch.float32):
            loss, _ = model(batch | {"img": batch["img"] / 255})
        loss.sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return UltralyticsDetector(model, class_names, input_size)


def convert_batch(examples: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Return mosaics as Ultralytics' loss takes them. It has no ignore regions or weights."""
    batch = pad_examples(examples)
    labels = batch["labels"]
    is_object = (labels["class_labels"] >= 0) & (labels["iscrowd"] == 0) & (labels["weight"] > 0.5)
    return {
        "img": batch["pixel_values"].contiguous(memory_format=torch.channels_last),
        "batch_idx": is_object.nonzero()[:, 0].float(),
        "cls": labels["class_labels"][is_object, None].float(),
        "bboxes": labels["boxes"][is_object],
    }


def train_with_ultralytics(
    train: Dataset, weights: Path, *, input_size: int, step_count: int
) -> hqp.Detector:
    """Fine-tune with Ultralytics' own trainer at its defaults, updating the weights at every step."""
    device = resolve_device()
    with tempfile.TemporaryDirectory() as directory:
        hqp.save_detection_dataset({"train": train, "validation": train}, Path(directory, "data"), to="yolo")
        model = load_pretrained(weights)
        model.train(
            data=Path(directory, "data", "data.yaml"),
            project=directory,
            epochs=round(step_count / -(-len(train) // BATCH_SIZE)),
            batch=BATCH_SIZE,
            nbs=BATCH_SIZE,
            imgsz=input_size,
            device=device,
            cache="ram",
            workers=1,
            amp=False,  # Its check of mixed precision downloads another model.
            val=False,
            save=False,
            plots=False,
        )
    return UltralyticsDetector(model.model.to(device), hqp.class_names(train), input_size)
