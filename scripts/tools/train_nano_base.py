"""Pretrain the nano model's class-agnostic base on labelled datasets. Repeat the command to resume it.

    python -m scripts.tools.train_nano_base DATA... --out runs/nano-base

It writes runs/nano-base/model, whose files replace those of src/cascade_hqp/detector/pretrained/nano.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from datasets import Dataset
from transformers import set_seed
from transformers.image_utils import IMAGENET_DEFAULT_STD

import cascade_hqp as hqp
from cascade_hqp.core.devices import resolve_device
from cascade_hqp.data.classes import merge_classes, reindex_classes
from cascade_hqp.data.problems import iterate_image_cells
from cascade_hqp.data.schema import get_object_columns
from cascade_hqp.io.provenance import compute_image_digests, save_training_images
from cascade_hqp.model.nano.processor import create_nano_processor
from cascade_hqp.training.inheritance import BASE_CLASS_NAMES
from cascade_hqp.training.nano.mosaics import MosaicDataset, MosaicSettings
from cascade_hqp.training.nano.sources import SourceImages, read_annotated_images
from cascade_hqp.training.pipeline import TrainingState, run_stages
from cascade_hqp.training.settings import NANO_SCHEDULE
from cascade_hqp.training.trainer_runner import run_trainer

BACKBONE_WEIGHTS = "mobilenetv4_conv_small.e2400_r224_in1k"
INPUT_SIZE = 320
MOSAICS = MosaicSettings(crop_size=256, mosaic_probability=0.6, plain_fraction=0, scale_range=(0.5, 1.6))
SCHEDULE = replace(
    NANO_SCHEDULE,
    batch_size=16,
    learning_rate=2e-3,
    warmup_share=0.06,
    decay_share=0.54,
    backbone_rate_factor=0.15,
)
# Datasets are drawn in proportion to this power of their object counts, so that small domains are seen often too.
DATASET_SIZE_EXPONENT = 0.7


class DatasetMixture(torch.utils.data.Dataset):
    """Mosaics, each from one dataset. Other datasets' classes may be unlabelled in it, so they get no loss."""

    def __init__(self, datasets: Sequence[Dataset], class_names: Sequence[str], length: int) -> None:
        processor = create_nano_processor(INPUT_SIZE)
        self.mosaics, self.class_masks, weights = [], [], []
        for dataset in datasets:
            dataset = reindex_classes(dataset, class_names)
            labels = get_object_columns(dataset)[0]["category"]
            images = SourceImages(read_annotated_images(dataset), processor)
            self.mosaics.append(MosaicDataset(images, length, MOSAICS))
            self.class_masks.append(torch.tensor(np.isin(np.arange(len(class_names)), labels)).long())
            weights.append(len(labels) ** DATASET_SIZE_EXPONENT)
        probabilities = np.divide(weights, sum(weights))
        self.dataset_indices = np.random.default_rng(0).choice(len(datasets), length, p=probabilities)

    def __len__(self) -> int:
        return len(self.dataset_indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        dataset_index = self.dataset_indices[index]
        example = self.mosaics[dataset_index][index]
        example["labels"]["class_mask"] = self.class_masks[dataset_index]
        return example


def list_labelled_classes(dataset: Dataset) -> list[str]:
    labels = np.unique(get_object_columns(dataset)[0]["category"])
    return [hqp.class_names(dataset)[label] for label in labels]


def create_model(class_names: Sequence[str]) -> hqp.CascadeHqpNanoForObjectDetection:
    """Return a model with an ImageNet backbone, whose costly first layers are frozen."""
    model = hqp.CascadeHqpNanoForObjectDetection(
        hqp.CascadeHqpNanoConfig(id2label=dict(enumerate(class_names)))
    )
    backbone = model.model.backbone
    pretrained = timm.create_model(
        BACKBONE_WEIGHTS, pretrained=True, features_only=True, out_indices=(2, 3, 4)
    )
    backbone.load_state_dict(pretrained.state_dict())
    for module in (backbone.conv_stem, backbone.bn1, backbone.blocks[0]):
        module.requires_grad_(False)
    # The model takes RGB from 0 to 1. The batch norm after the stem absorbs ImageNet's mean.
    backbone.conv_stem.weight /= torch.tensor(IMAGENET_DEFAULT_STD)[:, None, None]
    return model


def merge_classifiers(state: TrainingState) -> None:
    """Replace the classes by their mean, from which every new class starts."""
    state.model.set_classes(BASE_CLASS_NAMES)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=2600)
    options = parser.parse_args(arguments)

    datasets = [hqp.load_detection_dataset(path)["train"] for path in options.data]
    class_names = merge_classes(map(list_labelled_classes, datasets))
    examples = DatasetMixture(datasets, class_names, options.steps * SCHEDULE.batch_size)

    def train_on_mixture(state: TrainingState) -> None:
        run_trainer(state, "pretraining", state.model, examples, SCHEDULE)

    set_seed(0)
    model = create_model(class_names).to(resolve_device())
    state = TrainingState(hqp.TrainingSettings(), model, create_nano_processor())
    state.work_directory = options.out
    run_stages((train_on_mixture, merge_classifiers), state)
    model.half().save_pretrained(options.out / "model")
    model.config.dtype = torch.float32  # The file is float16 only to be small. Training needs float32.
    model.config.save_pretrained(options.out / "model")
    state.processor.save_pretrained(options.out / "model")
    images = (image for dataset in datasets for image in iterate_image_cells(dataset))
    save_training_images(options.out / "model", compute_image_digests(images))


if __name__ == "__main__":
    main()
