"""The datasets of a plan: loaded or generated, limited, perturbed, and given their proposals."""

import hashlib
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, Features

import cascade_hqp as hqp
from cascade_hqp.data.schema import append_column, get_column
from cascade_hqp.data.splits import EVALUATION_SPLITS, combine, select_split
from cascade_hqp.proposals.column import CUSTOM_ORIGIN
from cascade_hqp.proposals.dataset import remove_proposals
from cascade_hqp.proposals.settings import get_preset_settings
from scripts.paper.plan import Plan
from scripts.paper.schema import Run
from scripts.paper.sources import Source

_POLL_SECONDS = 10


class PlanData:
    """Loads all datasets of `plan` at once, so that a missing one is reported before any training.

    Attributes:
        descriptions: The location, splits and image count of each dataset, as loaded.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.descriptions: list[str] = []
        self._proposal_settings = get_preset_settings(plan.settings.proposals, plan.settings.sam_name)
        self._datasets = {source: self._load_source(source) for source in plan.sources}
        self._datasets_with_proposals: dict[tuple[Source, int | None], Dataset] = {}

    def get_train(self, run: Run, seed: int, *, with_proposals: bool) -> Dataset:
        dataset = combine([self._get_dataset(source, run, with_proposals) for source in run.train])
        return add_box_noise(dataset, run.noise_percent, seed) if run.noise_percent else dataset

    def get_test(self, run: Run, *, with_proposals: bool) -> Dataset:
        assert self.plan.table.test is not None
        return self._get_dataset(self.plan.table.test, run, with_proposals)

    def _load_source(self, source: Source) -> Dataset:
        location = source.location
        if source.recipe is not None:
            location = str(self.plan.output_directory / location)
            _generate_dataset(source.recipe, Path(location))
        try:
            splits = hqp.load_detection_dataset(location)
        except hqp.InputError as error:
            raise hqp.InputError(f"{error} {source.instructions}".strip()) from error
        split_names = source.splits or [next((name for name in EVALUATION_SPLITS if name in splits), "test")]
        dataset = combine([select_split(splits, name, preferred_splits=()) for name in split_names])
        dataset = take_first_rows(dataset, self.plan.get_image_limit(source))
        role = "Training" if source.splits else "Test"
        self.descriptions.append(
            f"{role} data: {len(dataset):,} images of {location}, {' + '.join(split_names)}."
        )
        return dataset

    def _get_dataset(self, source: Source, run: Run, with_proposals: bool) -> Dataset:
        if not (with_proposals and run.uses_proposals):
            return self._datasets[source]
        key = (source, run.points_per_side)
        if key not in self._datasets_with_proposals:
            self._datasets_with_proposals[key] = self._add_proposals(
                self._datasets[source], run.points_per_side
            )
        return self._datasets_with_proposals[key]

    def _add_proposals(self, dataset: Dataset, points_per_side: int | None) -> Dataset:
        settings = self._proposal_settings
        if points_per_side:
            dataset = remove_proposals(dataset)
            settings = replace(settings, scales=(hqp.Scale(settings.scales[0].side, points_per_side**2),))
        dataset = hqp.add_proposals(dataset, hqp.SamProposer(settings))
        max_count = self.plan.settings.max_proposals
        if not points_per_side and not max_count:
            return dataset
        # `CUSTOM_ORIGIN` makes training and evaluation use these boxes, whatever the checkpoint's SAM settings.
        cells = [
            {"bbox": cell["bbox"][:max_count], "score": cell["score"][:max_count], "made_by": CUSTOM_ORIGIN}
            for cell in get_column(dataset, "proposals")
        ]
        return _replace_cells(dataset, "proposals", cells)


def take_first_rows(dataset: Dataset, limit: int | None) -> Dataset:
    return dataset.select(range(len(dataset))[:limit])


def add_box_noise(dataset: Dataset, percent: int, seed: int) -> Dataset:
    """Move each edge by Gaussian noise whose deviation is `percent` of the box's width or height (section 4.2)."""
    cells = []
    for index, objects in enumerate(get_column(dataset, "objects")):
        corners, sizes = np.hsplit(np.reshape(objects["bbox"], (-1, 4)), 2)
        noise = np.random.default_rng([seed, index]).normal(0, percent / 100, (2, *sizes.shape)) * sizes
        low, high = np.sort(np.stack([corners, corners + sizes]) + noise, axis=0)
        cells.append(objects | {"bbox": np.hstack([low, high - low]).tolist()})
    return _replace_cells(dataset, "objects", cells)


def compute_dataset_digest(dataset: Dataset) -> str:
    """Identify the file names, labels and stored proposals, wherever the dataset is stored."""
    digest = hashlib.sha256(json.dumps(hqp.class_names(dataset)).encode())
    for name in ("file_name", "objects", "proposals"):
        if name in dataset.column_names:
            digest.update(json.dumps(get_column(dataset, name)).encode())
    return digest.hexdigest()


def _replace_cells(dataset: Dataset, column_name: str, cells: list[Any]) -> Dataset:
    """Replace one column. Unlike `Dataset.map`, this does not copy the images."""
    column = Dataset.from_dict({column_name: cells}, Features({column_name: dataset.features[column_name]}))
    return append_column(dataset.remove_columns(column_name), column_name, column)


def _generate_dataset(recipe_path: Path, directory: Path) -> None:
    card = directory / "README.md"  # Written last.
    if card.exists():
        return
    # The paper has no verifier: Grounding DINO's boxes are the labels.
    hqp.generate_dataset(replace(hqp.read_recipe(recipe_path), verifier=None), directory)
    # Under `accelerate launch` the slowest process writes the dataset, and a barrier would time out.
    while not card.exists():
        time.sleep(_POLL_SECONDS)
