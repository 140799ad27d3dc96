"""What a command will do, resolved from its options without importing torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from scripts.paper.schema import Row, Run, Table
from scripts.paper.settings import PAPER_SETTINGS, Settings
from scripts.paper.sources import Source
from scripts.paper.tables import TABLES


@dataclass(frozen=True)
class Plan:
    """A table whose runs have their final datasets, epochs and model fields.

    Attributes:
        table_name: The key in `TABLES`.
        is_small: Whether the settings are meant for a CPU.
    """

    table_name: str
    table: Table
    settings: Settings
    seeds: Sequence[int]
    output_directory: Path
    is_small: bool = False

    @property
    def runnable_rows(self) -> list[Row]:
        return [row for row in self.table.rows if row.run is not None]

    @property
    def training_runs(self) -> list[Run]:
        """The distinct runs that need a checkpoint."""
        runs: list[Run] = []
        for row in self.table.rows:
            if row.run is not None and row.measurement != "object_counts" and row.run not in runs:
                runs.append(row.run)
        return runs

    @property
    def sources(self) -> list[Source]:
        """The distinct datasets. Those to generate come last, so that a missing one is reported before."""
        sources = [source for row in self.table.rows if row.run is not None for source in row.run.train]
        if self.table.test is not None:
            sources.append(self.table.test)
        return sorted(dict.fromkeys(sources), key=lambda source: source.recipe is not None)

    def get_image_limit(self, source: Source) -> int | None:
        return self.settings.test_limit if source.splits is None else self.settings.limit

    def describe_deviations(self) -> str:
        """Return a sentence that names each setting and dataset that is not the paper's."""
        deviations = [
            f"{name}={json.dumps(value)}"
            for name, value in vars(self.settings).items()
            if value != getattr(PAPER_SETTINGS, name)
        ]
        original = TABLES[self.table_name]
        for source, paper_source in ((self.table.train, original.train), (self.table.test, original.test)):
            if source is not None and paper_source is not None and source.name != paper_source.name:
                deviations.append(f"{source.name} in place of {paper_source.name.removesuffix(' (rebuilt)')}")
        if not deviations:
            return (
                "The settings are the paper's, where it states them. docs/papers.md lists our other choices."
            )
        return (
            f"Not the paper's settings, so the figures do not compare with its own: {', '.join(deviations)}."
        )


def resolve_table(table: Table, settings: Settings, replacements: dict[Source, Source]) -> Table:
    """Return `table` with `settings` applied to each run, and with its datasets replaced by `replacements`."""
    rows = []
    for row in table.rows:
        if row.run is not None:
            run = replace(
                row.run,
                model={**settings.model, **row.run.model},
                train=tuple(dict.fromkeys(replacements.get(source, source) for source in row.run.train)),
                epochs=settings.epochs or row.run.epochs,
            )
            if run.points_per_side:
                run = replace(run, points_per_side=run.points_per_side // settings.points_divisor)
            row = replace(row, run=run)
        rows.append(row)
    test = None if table.test is None else replacements.get(table.test, table.test)
    return replace(table, rows=rows, train=replacements.get(table.train, table.train), test=test)
