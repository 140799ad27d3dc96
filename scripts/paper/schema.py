"""The types that describe a table: its columns, its rows, and the training run behind each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from scripts.paper.sources import FLUX_VOC, VOC2007_TEST, Source

type Measurement = Literal[
    "test",
    "refined",
    "first_epoch",
    "last_epoch",
    "object_counts",
    "train_before",
    "train_after",
    "test_before",
    "test_after",
]


@dataclass(frozen=True)
class Run:
    """One model to train. Rows with equal runs share a checkpoint, in one table or in several.

    Attributes:
        name: Names the `model` settings.
        model: The fields of `CascadeHqpConfig` that differ from the preset.
        train: The datasets to concatenate.
        noise_percent: The deviation of the noise on the training boxes, as a percentage of each box's size.
        points_per_side: SAM's grid of prompts. None keeps the proposal preset's.
    """

    name: str
    model: Mapping[str, Any] = field(default_factory=dict)
    train: tuple[Source, ...] = (FLUX_VOC,)
    epochs: int = 12
    noise_percent: int = 0
    points_per_side: int | None = None

    @property
    def label(self) -> str:
        label = self.name
        if self.noise_percent:
            label += f"-noise-{self.noise_percent}"
        if self.points_per_side:
            label += f"-sam-{self.points_per_side}"
        return label

    @property
    def uses_proposals(self) -> bool:
        return self.model.get("anchors") != "learned"


@dataclass(frozen=True)
class Column:
    """A figure of each row.

    Attributes:
        metric: Its key in a measurement's scores. None shows only the paper's figure.
        factor: Converts the score to the paper's unit.
        decimals: The number of digits after the point.
    """

    title: str
    metric: str | None
    factor: int = 100
    decimals: int = 2


@dataclass(frozen=True)
class Row:
    """A row of a table.

    Attributes:
        paper_figures: One for each column, or None where the paper reports none.
        run: None for a row that this package cannot run.
        measurement: What to measure on `run`.
        class_name: Selects the scores of one class.
    """

    name: str
    paper_figures: Sequence[float | None]
    run: Run | None = None
    measurement: Measurement = "test"
    class_name: str | None = None


@dataclass(frozen=True)
class Table:
    """A table or figure of the paper. `--train` replaces its `train`, and `--test` its `test`."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    train: Source = FLUX_VOC
    test: Source | None = VOC2007_TEST
    notes: Sequence[str] = ()
