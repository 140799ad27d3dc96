import shutil
from pathlib import Path

import pytest

from cascade_hqp import Detector, InputError
from tests.support.files import write_file
from tests.support.mock_hub import serve_mock_hub

CHECKPOINT = Path(__file__).parents[1] / "stored" / "checkpoint-2"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.zip", r"\.zip archive\. Extract it"),
        ("notes", r"no config\.json, so it is not a model\. It contains a\.txt"),
        ("empty", "directory is empty"),
        ("runs", r"Pass its subdirectory 'runs.model'"),
        ("runs/model/model.safetensors", r"Pass its directory, 'runs.model'"),
        ("no-weights", "has no weights"),
        ("truncated", "If a file is damaged"),
        ("best.pt", "PyTorch weights file"),
        ("runs/other/model", "no such file or directory"),
    ],
)
def test_explains_local_path_that_is_not_a_model(name, expected):
    for directory in ("runs/model", "no-weights", "truncated"):
        shutil.copytree(CHECKPOINT, directory)
    Path("no-weights/model.safetensors").unlink()
    Path("truncated/model.safetensors").write_bytes((CHECKPOINT / "model.safetensors").read_bytes()[:9000])
    shutil.copy(shutil.make_archive("model", "zip", CHECKPOINT), "best.pt")
    write_file(Path("notes/a.txt"), "text")
    Path("empty").mkdir()

    with pytest.raises(InputError, match=expected) as raised:
        Detector.from_pretrained(name)

    assert "hf auth login" not in str(raised.value)


def test_suggests_login_for_unknown_repository():
    with serve_mock_hub(), pytest.raises(InputError, match="for a private repository, run `hf auth login`"):
        Detector.from_pretrained("lab/unknown")
