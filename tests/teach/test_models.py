"""Which models `--model` accepts, with tiny real ones."""

from pathlib import Path

import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.teach.session import ModelChoice
from tests.support import tiny
from tests.support.teaching import run_teach_server


def test_an_unusable_model_stops_the_command_before_a_project_is_created(cli, image_directory):
    tiny.save_tiny_checkpoint("learned", anchors="learned")
    (tiny.save_tiny_checkpoint("truncated", **tiny.BASE) / "model.safetensors").write_bytes(b"cut")
    for model, message in [
        ("learned", "learned anchors"),
        ("truncated", "truncated"),
        ("./missing", "missing"),
    ]:
        with pytest.raises(InputError, match=message):
            cli("teach", image_directory, "--out", "project", "--model", model, "--port", "0", "--no-browser")
        assert not Path("project").exists()


def test_accepts_checkpoint_without_common_classes(image_directory):
    start = tiny.save_tiny_checkpoint("start", ["cat"], **tiny.BASE)
    with run_teach_server(image_directory, models=ModelChoice(str(start), {"red": "red"})) as client:
        status = client.get("status")
    assert (status["loaded"], status["problems"]) == (True, [])
