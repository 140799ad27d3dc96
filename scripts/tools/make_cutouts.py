"""Cut a few objects of each class out of a labelled dataset, for `cascade-hqp synthesize --objects`.

python -m scripts.tools.make_cutouts VOC2007 --per-class 5 --out cutouts
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from datasets import Dataset
from PIL import Image
from torch import Tensor
from torchvision import ops
from tqdm.auto import tqdm

from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import class_names, disable_image_decoding, get_ground_truths
from cascade_hqp.data.splits import select_split
from cascade_hqp.io.images import load_image
from cascade_hqp.io.outputs import create_output_directory
from cascade_hqp.proposals.proposer import SamProposer
from cascade_hqp.structures.boxes import compute_intersection_area, to_box_tensor
from cascade_hqp.structures.detections import GroundTruth
from cascade_hqp.synthesis.paste.cutouts import apply_mask

ATTEMPTS_PER_CUTOUT = 4
TARGET_SIZE = 0.6
MIN_BOX_IOU = 0.85
MIN_FILL = 0.25
MIN_CENTER_FILL = 0.5


def score_suitability(ground_truth: GroundTruth, width: int, height: int) -> Tensor:
    """Score each object. It should be large, not truncated by the image border, and not occluded."""
    boxes = ground_truth.boxes_xyxy
    area = ops.box_area(boxes).clamp(min=1)
    occluded_fraction = compute_intersection_area(boxes[:, None], boxes).fill_diagonal_(0).sum(dim=1) / area
    margins = torch.cat([boxes[:, :2], torch.tensor([width, height]) - boxes[:, 2:]], dim=1)
    truncated_side_count = (margins < 0.02 * max(width, height)).sum(dim=1)
    # A box that fills the frame is a close-up, and SAM may segment its background.
    size = (area / (width * height)).sqrt()
    return (
        torch.minimum(size, 2 * TARGET_SIZE - size)
        * 0.5**truncated_side_count
        * (1 - occluded_fraction).clamp(min=0.1)
        * ground_truth.is_evaluated
    )


def extract_cutout(proposer: SamProposer, image: Image.Image, box_xyxy: Tensor) -> Image.Image | None:
    """Return SAM's object in the box, unless its mask misses the box's sides or leaves it nearly empty."""
    cutout = apply_mask(image, proposer.segment_box(image, box_xyxy))
    mask_box = cutout.getbbox()
    if mask_box is None or ops.box_iou(to_box_tensor(mask_box), box_xyxy[None]) < MIN_BOX_IOU:
        return None
    cutout = cutout.crop(mask_box)
    alpha_grid = np.asarray(cutout.getchannel("A").resize((3, 3), Image.Resampling.BOX)) / 255
    return cutout if alpha_grid.mean() >= MIN_FILL and alpha_grid[1, 1] >= MIN_CENTER_FILL else None


def main(
    data: str,
    out: Annotated[Path, typer.Option()],
    per_class: Annotated[int, typer.Option(min=1)] = 5,
    split: str = "train",
    sam_model: str | None = None,
) -> None:
    """Write OUT/<class>/<image id>.png: SAM's masks for the most suitable true boxes, at most one per image."""
    with create_output_directory(out, "make_cutouts") as staging_directory:
        dataset = disable_image_decoding(
            select_split(load_detection_dataset(data), split, preferred_splits=())
        )
        write_cutouts(dataset, staging_directory, per_class, sam_model)


def rank_candidates(dataset: Dataset) -> list[list[tuple[int, Tensor]]]:
    """Return, for each class, pairs of a row index and that image's most suitable box, best first."""
    candidates: list[dict[int, tuple[float, Tensor]]] = [{} for _ in class_names(dataset)]
    images = zip(get_ground_truths(dataset), dataset["width"], dataset["height"], strict=True)
    for row_index, (ground_truth, width, height) in enumerate(images):
        scores = score_suitability(ground_truth, width, height)
        for index in scores.argsort().tolist():
            if scores[index] > 0:
                candidates[ground_truth.labels[index]][row_index] = (
                    float(scores[index]),
                    ground_truth.boxes_xyxy[index],
                )
    rankings = []
    for class_candidates in candidates:
        ranked = sorted(class_candidates.items(), key=lambda item: -item[1][0])
        rankings.append([(row_index, box) for row_index, (_, box) in ranked])
    return rankings


def write_cutouts(dataset: Dataset, output_directory: Path, per_class: int, sam_model: str | None) -> None:
    proposer = SamProposer.from_preset("fast", model=sam_model)
    for name, candidates in zip(
        tqdm(class_names(dataset), unit="class"), rank_candidates(dataset), strict=True
    ):
        class_directory = output_directory / name.replace("/", " ").replace("\\", " ").lstrip(".")
        cutout_count = 0
        for row_index, box in candidates[: ATTEMPTS_PER_CUTOUT * per_class]:
            row = dataset[row_index]
            cutout = extract_cutout(proposer, load_image(row["image"]), box)
            if cutout is None:
                continue
            class_directory.mkdir(parents=True, exist_ok=True)
            cutout.save(class_directory / f"{row['image_id']}.png")
            cutout_count += 1
            if cutout_count == per_class:
                break
        if cutout_count < per_class:
            tqdm.write(f"{name}: only {cutout_count} of {per_class} had a usable mask.")


if __name__ == "__main__":
    typer.run(main)
