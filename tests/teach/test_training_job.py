"""The training job with tiny real models, in this process."""

from functools import partial
from pathlib import Path

import pytest

from cascade_hqp import Detector, TrainingSettings
from cascade_hqp.data.formats.project import read_image_records, read_manifest
from cascade_hqp.io.provenance import compute_image_digests, load_training_images
from cascade_hqp.teach import training_job
from cascade_hqp.teach.job_requests import TrainingRequest
from cascade_hqp.training import initialization
from tests.support import tiny
from tests.support.nano import save_tiny_nano
from tests.support.teaching import run_teach_server, wait_until, write_coco, write_images

pytest.importorskip("onnxruntime")


def test_trains_and_exports_nano_model_with_unconfirmed_images(tmp_path, monkeypatch):
    base = tiny.save_tiny_checkpoint("base", ["object"], **tiny.BASE)
    nano_base = save_tiny_nano(tmp_path / "nano", class_names=["object"])
    monkeypatch.setattr(initialization, "base_checkpoint", lambda: base)
    monkeypatch.setattr(initialization, "nano_base_checkpoint", lambda: nano_base)
    # An untrained model has tied scores, on which the export's verification fails.
    short_settings = partial(TrainingSettings, epochs=120, learning_rate=0.01, image_size=64, flip=False)
    monkeypatch.setattr(training_job, "TrainingSettings", short_settings)
    source = write_coco(tmp_path / "data", 2)
    with run_teach_server(source) as client:
        wait_until(lambda: not client.get("status")["importing"])
    project = tmp_path / "project"
    unlabeled_path = write_images(tmp_path / "unlabeled", 9) / "8.png"
    request = TrainingRequest(
        kind="nano",
        project_directory=project,
        manifest=read_manifest(project),
        images=[image for _, image in read_image_records(project)],
        unlabeled_paths=[unlabeled_path],
        initial_model=None,
        device="cpu",
    )
    stages = []

    result = training_job.train_and_export(request, Path("output"), lambda stage, *_: stages.append(stage))

    assert result.export_error is None
    onnx_path = Path("output", result.files["ONNX"])
    assert Detector.from_pretrained(onnx_path).class_names == ["red", "blue"]
    assert (result.image_count, result.size_bytes) == (2, onnx_path.stat().st_size)
    assert result.seconds_per_image > 0
    assert Path("output", result.files["YOLO layout"]).is_file()
    assert load_training_images("output/checkpoint").issuperset(compute_image_digests([unlabeled_path]))
    assert {"Training", "Exporting"} <= set(stages)
    # The two images are near copies, so neither can score the other.
    assert result.ap50 is None
    assert "no score" in result.score_note
