"""Runs one long job at a time in a child process, so that labelling stays responsive and a job can be cancelled."""

import logging
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from cascade_hqp.io.output_names import find_unused_path
from cascade_hqp.teach.job_requests import (
    ERROR_NAME,
    MODEL_NAME,
    OUTPUT_NAME,
    PROGRESS_NAME,
    RESULT_NAME,
    JobProgress,
    JobRequest,
    JobResult,
    write_request,
)
from cascade_hqp.web.application import ConflictError

EXPORTS_DIRECTORY = "exports"
# -P keeps the working directory, which holds the user's files, off the child's import path.
JOB_COMMAND = (sys.executable, "-P", "-m", "cascade_hqp.teach.job_process")

_LOG_NAME = "log.txt"
_LOGGED_CHARACTERS = 4000

logger = logging.getLogger(__name__)


@dataclass
class _Job:
    kind: str
    process: subprocess.Popen[bytes]
    is_cancelled: bool = False


class JobRunner:
    """Thread-safe. Each job that succeeds becomes a new directory below the project's `EXPORTS_DIRECTORY`.

    Attributes:
        error: Why the last job failed, if it did.
    """

    def __init__(self, project_directory: Path, job_directory: Path) -> None:
        self.error: str | None = None
        self._exports_directory = project_directory / EXPORTS_DIRECTORY
        self._job_directory = job_directory.absolute()
        self._job: _Job | None = None
        self._watcher: threading.Thread | None = None
        self._lock = threading.Lock()
        self._results = _read_results(self._exports_directory)

    def start_job(self, request: JobRequest, save_model: Callable[[Path], None] | None = None) -> None:
        """Start the child process. `save_model` writes a checkpoint for it to a new directory."""
        with self._lock:
            if self._job is not None:
                raise ConflictError("Another job is running. Wait for it, or cancel it.")
            shutil.rmtree(self._job_directory, ignore_errors=True)
            (self._job_directory / OUTPUT_NAME).mkdir(parents=True)
            write_request(self._job_directory, request)
            if save_model is not None:
                save_model(self._job_directory / MODEL_NAME)
            with (self._job_directory / _LOG_NAME).open("wb") as log:
                # The child exits when its stdin closes. In its own session, Ctrl-C reaches only the server.
                process = subprocess.Popen(
                    [*JOB_COMMAND, self._job_directory],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self.error = None
            self._job = _Job(request.kind, process)
            self._watcher = threading.Thread(target=self._watch_job, args=(self._job,), daemon=True)
            self._watcher.start()

    def cancel_job(self) -> None:
        """Kill the running job, if any, and wait until its files are deleted."""
        with self._lock:
            job, watcher = self._job, self._watcher
        if job is not None and watcher is not None:
            job.is_cancelled = True
            job.process.kill()
            watcher.join()

    def read_progress(self) -> tuple[str, JobProgress] | None:
        """Return the kind and the progress of the running job, if any."""
        job = self._job
        if job is None:
            return None
        try:
            return job.kind, JobProgress.model_validate_json(
                (self._job_directory / PROGRESS_NAME).read_bytes()
            )
        except OSError:
            return job.kind, JobProgress()

    def list_results(self) -> dict[str, JobResult]:
        """Return the results, oldest first, by the name of their directory. The user may have deleted some."""
        results = self._results
        return {name: results[name] for name in results if (self._exports_directory / name).is_dir()}

    def find_file(self, result_name: str, file_name: str) -> Path | None:
        result = self._results.get(result_name)
        if result is None or file_name not in result.files.values():
            return None
        path = self._exports_directory / result_name / file_name
        is_inside = path.resolve().is_relative_to(self._exports_directory.resolve())
        return path if is_inside and path.is_file() else None

    def _watch_job(self, job: _Job) -> None:
        exit_code = job.process.wait()
        assert job.process.stdin is not None
        job.process.stdin.close()
        try:
            if exit_code == 0:
                self._exports_directory.mkdir(exist_ok=True)
                (self._job_directory / OUTPUT_NAME).rename(
                    find_unused_path(self._exports_directory / job.kind)
                )
                self._results = _read_results(self._exports_directory)
            elif not job.is_cancelled:
                self.error = self._explain_failure(exit_code)
        except OSError as error:
            self.error = f"The job's result could not be saved: {error}"
        finally:
            shutil.rmtree(self._job_directory, ignore_errors=True)
            self._job = None

    def _explain_failure(self, exit_code: int) -> str:
        with suppress(FileNotFoundError):
            return (self._job_directory / ERROR_NAME).read_text("utf-8")
        log = (self._job_directory / _LOG_NAME).read_text("utf-8", errors="replace")
        logger.warning("The job failed with the exit code %d:\n%s", exit_code, log[-_LOGGED_CHARACTERS:])
        cause = "It may have run out of memory." if exit_code < 0 else "The terminal shows its log."
        return f"The job failed with the exit code {exit_code}. {cause}"


def _read_results(exports_directory: Path) -> dict[str, JobResult]:
    results = {}
    for path in sorted(exports_directory.glob(f"*/{RESULT_NAME}"), key=lambda path: path.stat().st_mtime_ns):
        with suppress(OSError, ValidationError):  # The directory may be the user's own.
            results[path.parent.name] = JobResult.model_validate_json(path.read_bytes())
    return results
