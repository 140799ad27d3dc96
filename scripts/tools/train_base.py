"""Train the class-agnostic base, from which `train` starts, on PASCAL VOC and COCO. Repeat it to resume.

    python -m scripts.tools.train_base VOC2007 COCO --out runs/base
    python -m scripts.tools.pack_checkpoint runs/base/model base

The base is used on classes that it has never seen, through a classifier that is fitted to a few of their objects.
So it is trained that way: each step has only its own images' classes, each with a new classifier from a few random
objects. The network learns only what all classes share: where things are, how well a box fits and how to tighten it.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch
from datasets import Dataset
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

import cascade_hqp as hqp
from cascade_hqp.core.devices import resolve_device
from cascade_hqp.data.schema import disable_image_decoding
from cascade_hqp.data.splits import combine
from cascade_hqp.io.images import LoadedImage, load_reduced_image
from cascade_hqp.io.provenance import compute_image_digests, save_training_images
from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.pooling import pool_roi_mean
from cascade_hqp.processing.inputs import ImageSample
from cascade_hqp.proposals.column import proposals_from_cell
from cascade_hqp.proposals.dataset import iterate_image_sources
from cascade_hqp.structures.views import View
from cascade_hqp.training.features import Example, FeatureCache
from cascade_hqp.training.pipeline import TrainingState, run_stages
from cascade_hqp.training.settings import Schedule
from cascade_hqp.training.trainer_runner import run_trainer

IMAGE_SIZE = 336
BATCH_SIZE = 6
MAX_SHOTS = 8
PROTOTYPE_VIEWS = 1500


class ViewDataset(torch.utils.data.Dataset):
    """`length` examples that cycle through `view_count` square views in varied sizes and styles, with features."""

    def __init__(
        self,
        images: Dataset,
        processor: hqp.CascadeHqpImageProcessor,
        cache: FeatureCache,
        view_count: int,
        length: int,
    ) -> None:
        self.rows = disable_image_decoding(images.shuffle(seed=0))
        self.processor = processor
        self.cache = cache
        self.view_count = view_count
        self.view_indices = list(range(view_count))
        for epoch in range(1, math.ceil(length / view_count)):
            self.view_indices += Random(epoch).sample(range(view_count), view_count)
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Example:
        view_index = self.view_indices[index]
        row, random = self.rows[view_index % len(self.rows)], Random(view_index)
        sample = ImageSample.from_annotations(
            load_reduced_image(row["image"]), row["objects"], proposals_from_cell(row["proposals"])
        )
        size = round(math.sqrt(math.prod(sample.size)) * random.triangular(0.35, 1.3, 0.9))
        left, top = (round(random.random() * (length - size)) for length in sample.size)
        view = View((left, top, left + size, top + size), (IMAGE_SIZE, IMAGE_SIZE), random.random() < 0.5)
        sample = sample.crop_to_view(view)
        image = randomize_style(sample.loaded_image.image, random)
        sample = replace(sample, loaded_image=LoadedImage(image, size, size))
        if random.random() < 0.15:
            sample = transpose_sample(sample)
        return self.cache.encode_sample(sample, self.processor)


def randomize_style(image: Image.Image, random: Random) -> Image.Image:
    """Imitate other cameras: grey, inverted or false colours, and few pixels."""
    image, draw = hqp.Augmentation(colour=0.4).jitter_color(image, random), random.random()
    if draw < 0.2:
        image = ImageOps.grayscale(image if draw < 0.13 else ImageOps.invert(image)).convert("RGB")
    elif draw < 0.35:
        image = Image.merge("RGB", random.sample(image.split(), 3))
    if random.random() < 0.2:
        side = round(IMAGE_SIZE / random.uniform(1.5, 3.5))
        image = image.resize((side, side)).resize(image.size, Image.Resampling.BILINEAR)
    return image


def transpose_sample(sample: ImageSample) -> ImageSample:
    """Swap x and y, since objects seen from above or through a microscope have no upright side."""
    loaded_image = replace(
        sample.loaded_image, image=sample.loaded_image.image.transpose(Image.Transpose.TRANSPOSE)
    )
    ground_truth, proposals = (
        x.with_boxes(x.boxes_xyxy[:, [1, 0, 3, 2]]) for x in (sample.ground_truth, sample.proposals)
    )
    return ImageSample(loaded_image, ground_truth, proposals)


class EpisodeSampler:
    """Few-shot linear classifiers: the whitened mean feature of a few random objects of each class."""

    def __init__(self, views: ViewDataset, count: int, classes: int) -> None:
        objects, labels, others = [], [], []
        for example in (views[index] for index in range(count)):
            features, targets = (
                FeatureMap.from_unpadded(example["backbone_features"][None].float()),
                example["labels"],
            )
            is_object = (targets["class_labels"] >= 0) & (targets["iscrowd"] == 0)
            objects.append(F.normalize(pool_roi_mean(features, targets["boxes"][None])[0, is_object], dim=-1))
            labels.append(targets["class_labels"][is_object])
            others.append(
                F.normalize(pool_roi_mean(features, example["proposal_boxes"][None, ::8])[0], dim=-1)
            )
        objects, labels, others = torch.cat(objects), torch.cat(labels), torch.cat(others)
        self.objects = [objects[labels == label] if label in labels else objects for label in range(classes)]
        self.mean, self.covariance = others.mean(0), others.T.cov()
        self.precision = (
            self.covariance + 3 * self.covariance.diag().mean() * torch.eye(len(self.mean))
        ).inverse()

    def sample_classifiers(self, present: Tensor) -> tuple[Tensor, Tensor]:
        """Return weights and biases that give standard scores among proposals. Absent classes never fire."""
        shots = torch.randint(1, MAX_SHOTS + 1, (len(self.objects),)).tolist()
        means = [
            x[torch.randint(len(x), (count,))].mean(0) for x, count in zip(self.objects, shots, strict=True)
        ]
        weights = (torch.stack(means) - self.mean) @ self.precision
        weights = 0.6 * weights / (weights @ self.covariance * weights).sum(1, keepdim=True).sqrt()
        return weights, torch.where(present, -weights @ self.mean, -30.0)


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon for the hidden matrices, which it trains in far fewer steps, and AdamW for the other parameters."""

    def __init__(self, model: torch.nn.Module, learning_rate: float) -> None:
        matrices, others = [], []
        for parameter in model.parameters():
            is_hidden_matrix = parameter.ndim == 2 and min(parameter.shape) >= 32
            if parameter.requires_grad:
                (matrices if is_hidden_matrix else others).append(parameter)
        self.optimizers = [
            torch.optim.Muon(matrices, learning_rate, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, learning_rate, betas=(0.9, 0.99), weight_decay=0.01, fused=True),
        ]
        # The groups are shared, so the scheduler's learning rate reaches both optimizers.
        super().__init__([optimizer.param_groups[0] for optimizer in self.optimizers], {})

    def step(self, closure: None = None) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.param_groups = [optimizer.param_groups[0] for optimizer in self.optimizers]


def train_on_episodes(state: TrainingState, views: ViewDataset, schedule: Schedule) -> None:
    """Train the network while every step gives its probe new few-shot classifiers."""
    model, head = state.model, state.model.model.class_head
    head.probe.requires_grad_(False)
    head.classifier.requires_grad_(False)
    episodes = EpisodeSampler(views, min(PROTOTYPE_VIEWS, views.view_count), model.config.num_labels)

    def replace_probe(_module: torch.nn.Module, _args: Any, inputs: dict[str, Any]) -> None:
        is_present = torch.isin(torch.arange(model.config.num_labels), inputs["labels"]["class_labels"].cpu())
        weights, biases = episodes.sample_classifiers(is_present)
        head.probe.weight.copy_(weights / head.probe_scale)
        head.probe.bias.copy_(biases)

    optimizer = MuonWithAdamW(model, schedule.learning_rate)
    with model.register_forward_pre_hook(replace_probe, with_kwargs=True):
        run_trainer(
            state, "pretraining", model, views, schedule, uses_workers=False, optimizers=(optimizer, None)
        )


def load_training_splits(sources: list[str]) -> Dataset:
    """Return the training splits together. Those without a `proposals` column get a cheap one."""
    proposer = hqp.SamProposer.from_preset("fast", scales=(hqp.Scale(384, 160),))
    return combine([hqp.add_proposals(hqp.load_detection_dataset(x)["train"], proposer) for x in sources])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--backbone")
    parser.add_argument("--views", type=int, default=6600)
    parser.add_argument("--steps", type=int, default=4400)
    parser.add_argument("--learning-rate", type=float, default=1.5e-3)
    options = parser.parse_args(arguments)

    images = load_training_splits(options.data)
    torch.manual_seed(0)
    model, processor = hqp.create_detector(hqp.class_names(images), "base", backbone=options.backbone)
    model.to(resolve_device())
    cache = FeatureCache(model.model.backbone, options.out)
    views = ViewDataset(images, processor, cache, options.views, options.steps * BATCH_SIZE)
    schedule = Schedule(
        epochs=1,
        batch_size=BATCH_SIZE,
        learning_rate=options.learning_rate,
        weight_decay=0,  # Each optimizer has its own.
        warmup_share=0.014,
        max_gradient_norm=1.0,
        shuffle=False,
    )

    def pretrain_network(state: TrainingState) -> None:
        train_on_episodes(state, views, schedule)

    state = TrainingState(hqp.TrainingSettings(), model, processor)
    state.work_directory = options.out
    run_stages([pretrain_network], state)
    model.set_classes(["object"])
    model.save_pretrained(options.out / "model")
    processor.save_pretrained(options.out / "model")
    save_training_images(options.out / "model", compute_image_digests(iterate_image_sources(images)))


if __name__ == "__main__":
    main()
