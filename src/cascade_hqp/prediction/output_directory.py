"""The directory that `detect` writes: results and visualizations, which an interrupted run keeps and resumes."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.results_paths import save_model_name
from cascade_hqp.detector import Detector, Prediction
from cascade_hqp.io.atomic import write_file
from cascade_hqp.io.outputs import AnyPath, OutputDirectory, protect_inputs
from cascade_hqp.io.sources import is_video, is_visualization, to_absolute_path
from cascade_hqp.prediction.results_file import ResultsFile, ResultsFormat
from cascade_hqp.prediction.serialization import to_jsonl_record
from cascade_hqp.prediction.visualization import get_visualization_paths, open_visualization_writer

if TYPE_CHECKING:
    from cascade_hqp.prediction.coco_ids import CocoIds

logger = logging.getLogger(__name__)


class _JournalEntry(NamedTuple):
    """A finished input `file`, with the results file's length and the total detection count after it."""

    file: str
    fingerprint: str
    end_offset: int
    detection_count: int


class DetectionDirectory:
    """Saves the detections of `files` in `path`. Creating one checks the directory and writes nothing.

    Args:
        run_config: The settings that a run must share to resume an interrupted one.
        results_format: One of `RESULTS_FORMATS`. For COCO results, `write_detections` needs `ids`.
        protected_paths: Other files and directories that the run reads, and so may not replace.

    Attributes:
        detection_count: The number of detections saved.
        failure_count: The number of files that could not be read to their end.
    """

    def __init__(
        self,
        path: Path,
        files: Sequence[Path],
        run_config: Mapping[str, Any],
        *,
        results_format: ResultsFormat,
        draw: bool,
        overwrite: bool,
        protected_paths: Iterable[AnyPath],
    ) -> None:
        self.detection_count = 0
        self.failure_count = 0
        self._files = files
        self._run_config = run_config
        self._output_directory = OutputDirectory(path, "detect", overwrite=overwrite)
        self._format = results_format
        self._results_path = path / results_format.file_name
        self._journal_path = self._output_directory.work_directory / "finished.jsonl"
        names = get_visualization_paths([to_absolute_path(file) for file in files])
        self._visualization_paths = (
            {file: path / name for file, name in zip(files, names, strict=True)} if draw else {}
        )

        self._output_directory.check_usable(run_config)
        protect_inputs([self._results_path, *self._visualization_paths.values()], files)
        foreign_files = [
            visualization
            for visualization in self._visualization_paths.values()
            if visualization.exists() and not is_visualization(visualization)
        ]
        if foreign_files and not overwrite:
            raise InputError(f"{foreign_files[0]} is not from this run. Move it away and repeat the command.")
        protect_inputs(
            foreign_files
            if _is_replaceable_results_file(self._results_path)
            else [self._results_path, *foreign_files],
            protected_paths,
        )

    def write_detections(
        self,
        detector: Detector,
        ids: CocoIds | None,
        *,
        on_prediction: Callable[[Prediction], object],
        on_error: Callable[[InputError], object],
        **options: Any,
    ) -> None:
        """Detect in each file that is not finished yet. `options` are those of `Detector.predict`."""

        def report_error(error: InputError) -> None:
            self.failure_count += 1
            on_error(error)

        def save_prediction(prediction: Prediction) -> None:
            if ids and prediction.frame and prediction.frame.index > 0:
                return  # An image id refers to the first frame, as in a dataset.
            results.append(
                ids.to_records(prediction) if ids else [to_jsonl_record(prediction, detector.category_ids)]
            )
            self.detection_count += len(prediction)
            on_prediction(prediction)

        fingerprints = self._compute_fingerprints(detector, ids)
        with self._output_directory.acquire(self._run_config) as is_resuming:
            finished = list(self._read_valid_entries(fingerprints)) if is_resuming else []
            remaining_files, end_offset = self._restore_progress(finished)
            save_model_name(self._results_path.parent, detector.name)
            with (
                self._results_path.open("r+b", buffering=0) as stream,
                self._journal_path.open("a", encoding="ascii") as journal,
            ):
                results = ResultsFile(stream, self._format, end_offset)
                predictions = detector.predict(remaining_files, on_error=report_error, **options)
                for file, file_predictions in groupby(predictions, lambda prediction: prediction.path):
                    assert file is not None
                    self._save_file(file, file_predictions, save_prediction)
                    # A truncated video has results too. With an empty fingerprint, it is read and reported again.
                    fingerprint = "" if self.failure_count and is_video(file) else fingerprints[str(file)]
                    entry = _JournalEntry(str(file), fingerprint, results.end_offset, self.detection_count)
                    print(json.dumps(entry), file=journal, flush=True)
            self._output_directory.mark_finished()

    def _compute_fingerprints(self, detector: Detector, ids: CocoIds | None) -> dict[str, str]:
        """Return, for each file, everything besides `run_config` that its results depend on."""
        paths = [Path(detector.name), *Path(detector.name).glob("*.*")] if detector.name else []
        # The largest file holds the weights.
        model_signature = max(map(_get_size_and_mtime, filter(Path.is_file, paths)), default=None)
        fingerprints = {}
        for file in self._files:
            image_id = ids.image_ids[file] if ids else None
            fingerprints[str(file)] = (
                f"{_get_size_and_mtime(file)} {model_signature} {self._visualization_paths.get(file)} {image_id}"
            )
        return fingerprints

    def _read_valid_entries(self, fingerprints: Mapping[str, str]) -> Iterator[_JournalEntry]:
        """Yield the journal's entries, up to the first whose input has changed or whose output is gone."""
        with suppress(FileNotFoundError, ValueError):  # A kill can leave no journal, or half a line.
            results_size = self._results_path.stat().st_size
            for line in self._journal_path.read_bytes().splitlines():
                entry = _JournalEntry(*json.loads(line))
                visualization = self._visualization_paths.get(Path(entry.file))
                if (
                    entry.fingerprint != fingerprints.get(entry.file)
                    or entry.end_offset > results_size
                    or (visualization and not visualization.exists())
                ):
                    return
                yield entry

    def _restore_progress(self, finished: Sequence[_JournalEntry]) -> tuple[list[Path], int]:
        """Resume after `finished`: return the files that remain, and the length of the results to keep."""
        write_file(self._journal_path, "".join(f"{json.dumps(entry)}\n" for entry in finished))
        if not finished:
            write_file(self._results_path, self._format.header + self._format.footer)
            return list(self._files), len(self._format.header)
        logger.info("Resuming after %d of %d files.", len(finished), len(self._files))
        self.detection_count = finished[-1].detection_count
        finished_files = {entry.file for entry in finished}
        return [file for file in self._files if str(file) not in finished_files], finished[-1].end_offset

    def _save_file(
        self, file: Path, predictions: Iterator[Prediction], save_prediction: Callable[[Prediction], None]
    ) -> None:
        first = next(predictions)
        later_frames = (
            predictions if first.frame else ()
        )  # Advancing the iterator would wait for the next batch.
        with (
            open_visualization_writer(self._visualization_paths[file], first)
            if self._visualization_paths
            else nullcontext() as draw
        ):
            for prediction in chain([first], later_frames):
                if draw:
                    draw(prediction)
                save_prediction(prediction)


def _get_size_and_mtime(file: Path) -> tuple[int, int]:
    status = file.stat() if file.exists() else file.lstat()
    return status.st_size, status.st_mtime_ns


def _is_replaceable_results_file(path: Path) -> bool:
    if not path.is_file():
        return False
    from cascade_hqp.data.formats.results import is_generated_results_file  # Imports datasets, which is slow.

    return is_generated_results_file(path)
