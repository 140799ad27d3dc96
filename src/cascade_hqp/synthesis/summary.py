"""Statistics of a synthesized dataset, for the terminal and for its card."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from cascade_hqp.data.rows import Row
from cascade_hqp.io.cards import escape_markdown


@dataclass(frozen=True)
class ShardStatistics:
    """Counts for one or more shards. `boxes` and `doubtful` (ignore regions) are keyed by `str(label)`."""

    images: int = 0
    size: int = 0
    events: Counter[str] = field(default_factory=Counter)
    boxes: Counter[str] = field(default_factory=Counter)
    doubtful: Counter[str] = field(default_factory=Counter)

    @classmethod
    def from_rows(cls, rows: Sequence[Row], events: Counter[str], size: int) -> Self:
        statistics = cls(len(rows), size, events)
        for row in rows:
            for label, is_ignore_region in zip(
                row["objects"]["category"], row["objects"]["iscrowd"], strict=True
            ):
                counts = statistics.doubtful if is_ignore_region else statistics.boxes
                counts[str(label)] += 1
        return statistics

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        images, size, *counts = json.loads(text).values()
        return cls(images, size, *map(Counter, counts))

    def __add__(self, other: Self) -> Self:
        return type(self)(*(value + getattr(other, name) for name, value in vars(self).items()))


class ClassSummary(NamedTuple):
    """A class's label count, ignore region count (`doubtful`) and, for model labels, score threshold."""

    boxes: int
    doubtful: int
    threshold: float | None


@dataclass(frozen=True)
class SynthesisSummary:
    """The counts of a finished dataset. `events` counts rows that were rejected or replaced, by cause."""

    directory: Path
    images: int
    events: dict[str, int]
    classes: dict[str, ClassSummary]

    @classmethod
    def from_statistics(
        cls,
        directory: Path,
        statistics: ShardStatistics,
        names: Sequence[str],
        thresholds: Sequence[float] | None,
    ) -> Self:
        classes = {
            name: ClassSummary(
                statistics.boxes[str(label)],
                statistics.doubtful[str(label)],
                thresholds[label] if thresholds else None,
            )
            for label, name in enumerate(names)
        }
        return cls(directory, statistics.images, dict(sorted(statistics.events.items())), classes)

    @property
    def boxes(self) -> int:
        """The number of labels, excluding ignore regions."""
        return sum(counts.boxes for counts in self.classes.values())

    def format_events(self) -> list[str]:
        return [f"{event}: {count:,}" for event, count in self.events.items()]

    def to_table(self) -> list[list[str]]:
        """Return a header, and a row for each class."""
        rows = []
        for name, counts in self.classes.items():
            row = [name, f"{counts.boxes:,}"]
            if counts.threshold is not None:
                row += [f"{counts.doubtful:,}", f"{counts.threshold:.3f}"]
            rows.append(row)
        return [["Class", "Boxes", "Doubtful", "Threshold"][: len(rows[0])], *rows]

    def to_markdown(self, attempted_count: int) -> str:
        counts = [
            f"Images kept: {self.images:,} of {attempted_count:,}",
            f"Boxes: {self.boxes:,}",
            *self.format_events(),
        ]
        header, *rows = self.to_table()
        table = [header, ["---"] * len(header), *(map(escape_markdown, row) for row in rows)]
        return (
            "## Contents\n\n"
            + "".join(f"- {line}\n" for line in counts)
            + "".join(f"\n| {' | '.join(row)} |" for row in table)
            + "\n\n`objects.bbox` is `[x, y, width, height]` in pixels of the upright image. Made with cascade-hqp.\n"
        )

    def __str__(self) -> str:
        return "\n".join(
            [
                f"{self.directory} holds {self.images:,} images with {self.boxes:,} boxes.",
                *self.format_events(),
            ]
        )
