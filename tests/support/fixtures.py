import logging
import os

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from cascade_hqp.cli import app
from cascade_hqp.detector.base import Detector
from cascade_hqp.training import initialization
from cascade_hqp.training.kernel_head import cached_source, ridge, sources
from tests.support import tiny_checkpoints
from tests.support.nano import save_tiny_nano
from tests.support.scenes import ColorDetector
from tests.support.tiny import BASE, save_tiny_checkpoint

# pytest adds its handlers to each logger that does not propagate. With a handler, this one serializes every graph.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(scope="session")
def dino(tmp_path_factory):
    return tiny_checkpoints.save_tiny_grounding_dino(tmp_path_factory.mktemp("dino"))


@pytest.fixture(scope="session")
def owl(tmp_path_factory):
    return tiny_checkpoints.save_tiny_owl(tmp_path_factory.mktemp("owl"))


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return tiny_checkpoints.save_tiny_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def flux(tmp_path_factory):
    return tiny_checkpoints.save_tiny_flux(tmp_path_factory.mktemp("flux"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_checkpoints.save_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def read_rows():
    def read(directory):
        return [row for shard in sorted(directory.glob("data/*")) for row in pq.read_table(shard).to_pylist()]

    return read


@pytest.fixture
def cli():
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def color_detector(monkeypatch):
    """Make any model name load this `ColorDetector`."""
    detector = ColorDetector()
    monkeypatch.setattr(Detector, "from_pretrained", lambda *_, **__: detector)
    return detector


@pytest.fixture(scope="session", autouse=True)
def _reduce_fixed_costs():
    """Fit kernel heads with fewer centers and rows, which suffice for two colors, and never wait for the disk."""
    with pytest.MonkeyPatch.context() as patch:
        for source_class in (sources.ViewSource, cached_source.FileViewSource):
            patch.setattr(source_class, "center_counts", range(192, 257))
        patch.setattr(ridge, "_JITTERED_BOX_COUNT", 16)
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture
def skip_training_curves(monkeypatch):
    """Plotting them takes longer than a tiny model's training."""
    monkeypatch.setattr("cascade_hqp.training.checkpoint._plot_curves", lambda *_: None)


@pytest.fixture(scope="session")
def tiny_bases(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bases")
    base = save_tiny_checkpoint(directory / "base", ["object"], **BASE)
    return base, save_tiny_nano(directory / "nano", class_names=["object"])


@pytest.fixture
def use_tiny_bases(tiny_bases, monkeypatch):
    """Make `train` start from tiny random checkpoints instead of the package's."""
    monkeypatch.setattr(initialization, "base_checkpoint", lambda: tiny_bases[0])
    monkeypatch.setattr(initialization, "nano_base_checkpoint", lambda: tiny_bases[1])
