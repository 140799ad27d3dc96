import sys
from pathlib import Path

import pytest

from cascade_hqp.teach import jobs, retraining
from tests.support.teaching import write_images


@pytest.fixture(autouse=True)
def _shorten_debounce(monkeypatch):
    monkeypatch.setattr(retraining, "_DEBOUNCE_SECONDS", 0.2)


@pytest.fixture
def image_directory(tmp_path):
    return write_images(tmp_path / "source", 4)


@pytest.fixture
def job_outcome_path(monkeypatch, tmp_path):
    """Replace the jobs' child process with one that ends as the text that a test writes to this path says."""
    path = tmp_path / "job-outcome"
    script = Path(__file__).with_name("stand_in_job.py")
    monkeypatch.setattr(jobs, "JOB_COMMAND", (sys.executable, "-IS", script, path))
    return path
