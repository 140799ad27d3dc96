"""The entry point of a job's child process. Its argument is the directory that `JobRunner` has prepared."""

import os
import sys
import threading
import time
from pathlib import Path

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.atomic import write_file
from cascade_hqp.io.file_names import escape_file_name
from cascade_hqp.teach.job_requests import (
    ERROR_NAME,
    MODEL_NAME,
    OUTPUT_NAME,
    PROGRESS_NAME,
    RESULT_NAME,
    JobProgress,
    VideoRequest,
    read_request,
)

_POLL_INTERVAL_SECONDS = 1.0


def run_job(job_directory: Path) -> int:
    """Run the request in `job_directory`, and return the exit code."""

    def report_progress(stage: str, completed: int, total: int | None) -> None:
        progress = JobProgress(stage=stage, completed=completed, total=total)
        try:
            write_file(job_directory / PROGRESS_NAME, progress.model_dump_json())
        except PermissionError:  # Windows cannot replace the file while the server reads it.
            return

    request, output_directory = read_request(job_directory), job_directory / OUTPUT_NAME
    try:
        if isinstance(request, VideoRequest):
            from cascade_hqp.teach.video_job import label_videos

            result = label_videos(request, job_directory / MODEL_NAME, output_directory, report_progress)
        else:
            from cascade_hqp.teach.training_job import train_and_export

            result = train_and_export(request, output_directory, report_progress)
        write_file(output_directory / RESULT_NAME, result.model_dump_json(indent=1))
    except (InputError, OSError) as error:
        write_file(job_directory / ERROR_NAME, escape_file_name(str(error)))
        return 1
    return 0


def _exit_with_parent() -> None:
    """Exit once the server closes stdin, as the operating system does if the server is killed."""
    # On Windows, a blocking read of a pipe would stall the loading of extension modules in other threads.
    os.set_blocking(sys.stdin.fileno(), False)
    while True:
        try:
            os.read(sys.stdin.fileno(), 1)
        except BlockingIOError:
            time.sleep(_POLL_INTERVAL_SECONDS)
        else:
            os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.exit(run_job(Path(sys.argv[1])))
