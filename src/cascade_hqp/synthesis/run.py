"""The runner of every kind of synthesis: seeded, resumable, and sharded across processes.

Rows are assigned to shards by index. Each stage processes all of this process's shards before the next stage
loads its model, and writes their rows to the hidden work directory. The last process to finish commits the
dataset, so a partial dataset is never visible. Progress is derived from the existing files, and missing
shards are regenerated.
"""

import hashlib
import json
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from accelerate.utils import release_memory
from datasets import Features
from tqdm.auto import tqdm

from cascade_hqp.core.devices import get_process_state
from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.parquet import get_shard_path, write_card, write_shard
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.rows import Row
from cascade_hqp.io.atomic import write_atomically, write_file
from cascade_hqp.io.cards import escape_markdown
from cascade_hqp.io.outputs import OutputDirectory
from cascade_hqp.labeling.selection import LabelCalibration, ThresholdSelector
from cascade_hqp.synthesis.summary import ShardStatistics, SynthesisSummary

SYNTHESIZE = "synthesize"
MAX_COUNT = 10_000_000

# Takes a shard's rows and returns those to keep. It counts what it rejects or replaces, by cause.
RowTransform = Callable[[list[Row], Counter[str]], list[Row]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SynthesisStage:
    """One pass over the rows. `load` is called only if there is work left, and its result is freed after."""

    name: str
    load: Callable[[], RowTransform]


@dataclass(frozen=True)
class SynthesisConfig:
    """The settings of a run. The first stage receives rows with only an `image_id` and a `seed`.

    Attributes:
        command: The command that owns the output directory.
        settings: The other values that determine the rows, as JSON. A run resumes only if they are equal.
        description: Markdown for the card.
        selector: Converts each row's `candidates` to `objects` after the last stage.
        final_transform: Runs after `selector`, without a model.
        skipped: The count of inputs excluded before the run, by cause.
    """

    command: str
    count: int
    seed: int
    shard_size: int
    stages: Sequence[SynthesisStage]
    features: Features
    settings: Mapping[str, Any]
    title: str
    description: str
    selector: ThresholdSelector | None = None
    final_transform: RowTransform = lambda rows, _: rows
    skipped: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        if not 1 <= self.count <= MAX_COUNT:
            raise InputError(f"The number of images must be from 1 to {MAX_COUNT:,}, got {self.count:,}.")

    @property
    def shards(self) -> range:
        return range(math.ceil(self.count / self.shard_size))


def derive_row_seed(seed: int, index: int) -> int:
    """Return the seed of one row. Runs with neighbouring seeds share no rows."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{index}".encode()).digest()[:8]) >> 11  # Exact in JSON.


def resolve_batch_size(device: torch.device, batch_size: int) -> int:
    """Return 1 on a CPU, where batching gains little and changes rounding, and otherwise `batch_size`."""
    return 1 if device.type == "cpu" else max(batch_size, 1)


def run_synthesis(config: SynthesisConfig, output_directory: Path) -> SynthesisSummary | None:
    """Generate this process's remaining shards.

    Returns:
        The summary, or `None` while other processes are running: the last one writes the dataset.
        There is no barrier, because it would time out on a slow shard.
    """
    state = get_process_state()
    directory = OutputDirectory(output_directory, config.command)
    settings = {
        "count": config.count,
        "seed": config.seed,
        "shard_size": config.shard_size,
        **config.settings,
    }
    run = _SynthesisRun(config, directory)
    with directory.acquire(settings, process=state.process_index):
        for stage_index in range(len(config.stages)):
            run.run_stage(stage_index, config.shards[state.process_index :: state.num_processes])
        with directory.create_step_lock():
            return run.finalize_dataset()


class _SynthesisRun:
    def __init__(self, config: SynthesisConfig, directory: OutputDirectory) -> None:
        self.config = config
        self.directory = directory
        self._last_stage_index = len(config.stages) - 1

    def run_stage(self, stage_index: int, shards: range) -> None:
        stage = self.config.stages[stage_index]
        pending = [shard for shard in shards if not self._has_completed_stage(stage_index, shard)]
        if not pending:
            return
        if stage_index:
            release_memory()  # Free the previous stage's model.
        transform = stage.load()
        for shard in _iterate_with_progress(stage.name, pending, len(shards)):
            if stage_index:
                rows, events = self._read_rows(stage_index - 1, shard)
            else:
                rows, events = self._create_seed_rows(shard), Counter()
            table = pa.Table.from_pylist(transform(rows, events))
            with write_atomically(self._get_rows_path(stage_index, shard)) as path:
                pq.write_table(table.replace_schema_metadata({"events": json.dumps(events)}), path)
            self._get_rows_path(stage_index - 1, shard).unlink(missing_ok=True)

    def finalize_dataset(self) -> SynthesisSummary | None:
        config = self.config
        directory = self.directory
        if not all(self._has_completed_stage(self._last_stage_index, shard) for shard in config.shards):
            return None
        calibration = self._load_or_fit_calibration()
        pending = [shard for shard in config.shards if not self._is_written(shard)]
        for shard in _iterate_with_progress("writing", pending, len(config.shards)):
            self._write_shard(shard, calibration)

        statistics = sum(map(self._read_statistics, config.shards), ShardStatistics(events=config.skipped))
        names = config.features["objects"]["category"].feature.names
        summary = SynthesisSummary.from_statistics(
            directory.path, statistics, names, calibration.thresholds if calibration else None
        )
        if not summary.images:
            causes = "; ".join(summary.format_events())
            raise InputError(f"No image was kept ({causes}). Fix the cause and choose a new directory.")
        if (directory.work_directory / "data").exists():
            directory.commit_files(directory.work_directory / "data")
        if not (directory.path / "README.md").exists():
            body = f"# {escape_markdown(config.title)}\n\n{config.description}\n\n{summary.to_markdown(config.count)}"
            metadata = {"pretty_name": config.title, "annotations_creators": ["machine-generated"]}
            write_card(directory.path, body, metadata)
        if calibration:
            _warn_about_low_score_classes(summary, [names[label] for label in calibration.faint])
        return summary

    def _load_or_fit_calibration(self) -> LabelCalibration | None:
        """Return the calibration, which is stored so that a regenerated shard gets the same labels."""
        if self.config.selector is None:
            return None
        path = self.directory.work_directory / "calibration.json"
        if not path.exists():
            annotated_shards = [
                shard
                for shard in self.config.shards
                if self._get_rows_path(self._last_stage_index, shard).exists()
            ]
            fitted = self.config.selector.calibrate_thresholds(
                lambda: (
                    row
                    for shard in annotated_shards
                    for row in self._read_rows(self._last_stage_index, shard)[0]
                )
            )
            write_file(path, json.dumps(vars(fitted)))
        return LabelCalibration(**json.loads(path.read_bytes()))

    def _write_shard(self, shard: int, calibration: LabelCalibration | None) -> None:
        rows, events = self._read_rows(self._last_stage_index, shard)
        if calibration:
            rows = [calibration.label_row(row) for row in rows]
        rows = self.config.final_transform(rows, events)
        # A shard deleted from a committed dataset is rewritten in place.
        work_directory = self.directory.work_directory
        is_committed = (
            (work_directory / "shards").exists()
            and not (work_directory / "data").exists()
            and (self.directory.path / "data").exists()
        )
        root = self.directory.path if is_committed else work_directory
        path = get_shard_path(root, "train", shard)
        if rows:
            write_shard(path, rows, self.config.features)
        statistics = ShardStatistics.from_rows(rows, events, path.stat().st_size if rows else 0)
        write_file(self._get_statistics_path(shard), json.dumps(vars(statistics)))
        self._get_rows_path(self._last_stage_index, shard).unlink()

    def _has_completed_stage(self, stage_index: int, shard: int) -> bool:
        # Check the stages in order, since another process may advance the shard concurrently.
        remaining_stages = range(stage_index, len(self.config.stages))
        return any(
            self._get_rows_path(stage, shard).exists() for stage in remaining_stages
        ) or self._is_written(shard)

    def _is_written(self, shard: int) -> bool:
        if not self._get_statistics_path(shard).exists():
            return False
        size = self._read_statistics(shard).size
        for root in (self.directory.work_directory, self.directory.path):
            path = get_shard_path(root, "train", shard)
            try:
                if path.stat().st_size == size:
                    return True
            except FileNotFoundError:
                continue
            raise InputError(f"{path} has changed since it was written. Remove it, and it is made again.")
        return not size

    def _create_seed_rows(self, shard: int) -> list[Row]:
        indices = range(self.config.count)[shard * self.config.shard_size :][: self.config.shard_size]
        return [{"image_id": index, "seed": derive_row_seed(self.config.seed, index)} for index in indices]

    def _read_rows(self, stage_index: int, shard: int) -> tuple[list[Row], Counter[str]]:
        table = pq.read_table(self._get_rows_path(stage_index, shard))
        return table.to_pylist(), Counter(json.loads(table.schema.metadata[b"events"]))

    def _read_statistics(self, shard: int) -> ShardStatistics:
        return ShardStatistics.from_json(self._get_statistics_path(shard).read_bytes())

    def _get_statistics_path(self, shard: int) -> Path:
        return self.directory.work_directory / "shards" / f"{shard:06d}.json"

    def _get_rows_path(self, stage_index: int, shard: int) -> Path:
        return self.directory.work_directory / f"stage-{stage_index}" / f"{shard:06d}.rows"


def _warn_about_low_score_classes(summary: SynthesisSummary, low_score_classes: Sequence[str]) -> None:
    undetected_classes = [name for name, counts in summary.classes.items() if not counts.boxes]
    problems = {
        "found nothing of %s. Whatever the images show of that would be trained as background": undetected_classes,
        "barely sees %s, so check those labels with `inspect`": [
            name for name in low_score_classes if name not in undetected_classes
        ],
    }
    for problem, names in problems.items():
        if names:
            logger.warning(
                "The annotator %s. Try plainer words (name=phrase), or box a few yourself with `cascade-hqp teach`.",
                problem % format_truncated_list(names, limit=20),
            )


def _iterate_with_progress(name: str, pending: Sequence[int], total: int) -> Iterator[int]:
    if not pending:
        return
    logger.info("%s: %s of %s shards to do.", name.capitalize(), f"{len(pending):,}", f"{total:,}")
    disable_progress = None if get_process_state().is_local_main_process else True
    yield from tqdm(
        pending, name, total, initial=total - len(pending), unit="shard", disable=disable_progress
    )
