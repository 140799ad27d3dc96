"""A model's labels keep their scores, and never pass for a person's."""

import io
import json
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from cascade_hqp import load_detection_dataset
from cascade_hqp.data.formats.project import read_image_records
from cascade_hqp.data.schema import find_model_labelled_rows
from cascade_hqp.teach import downloads
from tests.support.teaching import ColorModels, create_box, run_teach_server, wait_until, write_coco


def extract_download(client, directory, **options):
    content = client.call_api("GET", f"downloads/{client.post('downloads', **options)}")[1]
    zipfile.ZipFile(io.BytesIO(content)).extractall(directory)
    return sorted(path.name for path in Path(directory).rglob("*.png"))


def label_project(client):
    """Confirm 0.png, and 1.png as background. Draw one box in 2.png, and auto-label the rest."""
    ids = client.get_image_ids()
    client.post(f"images/{ids['0.png']}/edits", put=[create_box("a", (10, 10, 50, 40))], confirmed=True)
    client.post(f"images/{ids['1.png']}/edits", confirmed=True)
    client.post(f"images/{ids['2.png']}/edits", put=[create_box("a", (12, 10, 52, 40))])
    wait_until(lambda: client.get("status")["loaded"])
    assert client.get("status")["last_auto_labeling"] is None
    client.post("auto-labeling", confidence=0.5)
    return wait_until(lambda: client.get("status")["last_auto_labeling"])


@pytest.mark.parametrize("kind", ["coco", "yolo"])
def test_a_download_reopens_with_the_source_of_each_label(image_directory, kind):
    Image.new("RGB", (20, 20)).save(image_directory / "blank.png")
    with run_teach_server(image_directory, models=ColorModels(phrases=["red"])) as client:
        assert label_project(client) == {"image_count": 3, "empty_count": 1}
        assert client.get("status")["model_empty_count"] == 1
        assert client.get_image_names(state="model", only="empty") == ["blank.png"]
        assert extract_download(client, "all", kind=kind) == ["0.png", "1.png", "2.png", "3.png"]
        assert extract_download(client, "confirmed", kind=kind, include_model_labels=False) == [
            "0.png",
            "1.png",
        ]
    with run_teach_server("all", "reopened") as client:
        wait_until(lambda: not client.get("status")["importing"])

    labels = {
        image.name: (
            image.state,
            [label.xyxy[0] for label in image.boxes],
            [p.score for p in image.predicted or ()],
        )
        for _, image in read_image_records(Path("reopened"))
    }
    assert labels == {
        "0.png": ("confirmed", [10], []),
        "1.png": ("confirmed", [], []),
        "2.png": ("model", [12], [0.6]),
        "3.png": ("model", [], [0.9, 0.6]),
    }


def test_confirmed_empty_image_is_not_model_labelled(image_directory):
    with run_teach_server(image_directory, models=ColorModels(phrases=["red"])) as client:
        label_project(client)
    dataset = load_detection_dataset("project")["train"]
    assert find_model_labelled_rows(dataset).tolist() == [False, False, True, True]


def test_downloads_survive_a_missing_image_and_unfetched_ones_are_bounded(image_directory, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_PENDING_ARCHIVES", 1)
    with run_teach_server(image_directory, models=ColorModels(phrases=["red"])) as client:
        label_project(client)
        Path("project/images/1.png").unlink()
        Path("project/images/2.png").rename("project/images/renamed.png")
        assert extract_download(client, "all", kind="coco") == ["0.png", "3.png", "renamed.png"]
        client.post("downloads", kind="model")
        key = client.post("downloads", kind="model")
        assert [path.stem for path in Path("project").rglob("*.zip")] == [key]


def test_imported_model_labels_are_suggested_with_their_real_scores(tmp_path):
    source = write_coco(tmp_path / "data", 1)
    document = json.loads((source / "labels.json").read_text())
    for annotation, score in zip(document["annotations"], (0.9, 0.4, 0.03), strict=True):
        annotation["score"] = score
    (source / "labels.json").write_text(json.dumps(document))
    with run_teach_server(source) as client:
        view = client.get(f"images/{wait_until(lambda: client.get('first'))}")
    assert [label["score"] for label in view["suggestions"]] == [0.9, 0.4, 0.03]
    assert view["model_label_ids"] == ["p0", "p1", "p2"]
