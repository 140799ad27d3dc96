import json
import threading
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from cascade_hqp import load_detection_dataset, save_detection_dataset
from cascade_hqp.data import discovery
from cascade_hqp.io.sources import VISUALIZATION_TAG
from cascade_hqp.teach.classes import ClassState
from cascade_hqp.teach.sources import LABEL_SUFFIXES, Source
from cascade_hqp.teach.store import Store
from tests.support.teaching import run_teach_server, wait_until, write_coco


def test_label_suffixes_cover_all_dataset_formats():
    assert {*discovery._SUFFIXES, *discovery.CONFIG_SUFFIXES} <= LABEL_SUFFIXES


def test_listing_excludes_text_files_and_visualizations(image_directory):
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = VISUALIZATION_TAG
    (image_directory / "drawn").mkdir()
    Image.new("RGB", (8, 8)).save(image_directory / "drawn" / "0.jpg", exif=exif)
    (image_directory / "notes.txt").write_text("Taken on the roof.")

    source = Source.read(str(image_directory), Path("project"))

    assert [name for name, *_ in source.unlabeled_images] == ["0.png", "1.png", "2.png", "3.png"]


def test_round_trips_parquet_dataset_and_trains_on_train_split_only(tmp_path):
    rows = load_detection_dataset(write_coco(tmp_path / "data", 3))["train"]
    save_detection_dataset({"train": rows.select([0, 1]), "test": rows.select([2])}, "parquet")
    with run_teach_server("parquet") as client:
        wait_until(lambda: not client.get("status")["importing"])
        client.post("downloads", kind="model")

    columns = ["image_id", "file_name", "width", "height", "objects"]
    project = load_detection_dataset("project")
    assert project["train"].select_columns(columns)[:] == rows.select_columns(columns)[:2]
    assert project["test"].select_columns(columns)[:] == rows.select_columns(columns)[2:]
    assert '["0.png", "1.png"]' in Path("project/model/config.json").read_text()


def import_dataset(source):
    """Return the class names of the boxes in each stored image, by its dataset id."""
    store = Store(Path("project"))
    dataset_source = Source.read(str(source), store.directory)
    dataset_source.add_to_project(store)
    dataset_source.dataset_import.copy_rows(store, threading.Event())
    names = store.manifest.names
    images = map(store.get_resolved_image, store.images)
    return {image.name: [names[label.category] for label in image.boxes] for image in images}


@pytest.mark.parametrize("added_again", [False, True])
def test_renamed_and_removed_classes_capture_no_labels_of_a_new_dataset(tmp_path, added_again):
    first, second = write_coco(tmp_path / "first", 1), write_coco(tmp_path / "second", 2)
    document = json.loads((second / "labels.json").read_text())
    del document["images"][0], document["annotations"][:3]
    (second / "labels.json").write_text(json.dumps(document))
    (second / "0.png").unlink()
    import_dataset(first)
    store = Store(Path("project"))
    store.change_class(3, ClassState(name="scarlet"))
    store.change_class(7, ClassState(name="blue", removed=True))
    assert import_dataset(first) == {"0.png": ["scarlet", "scarlet"]}
    assert Store(Path("project")).manifest.names == {3: "scarlet"}
    if added_again:
        store.add_class("red")
        store.add_class("blue")

    assert import_dataset(second) == {"0.png": ["scarlet", "scarlet"], "1.png": ["red", "red", "blue"]}
    assert Store(Path("project")).manifest.names == {3: "scarlet", 8: "red", 9: "blue"}


@pytest.mark.parametrize("source", ["source", "source/data.yaml"])
def test_a_yolo_image_without_a_label_file_is_unlabelled(image_directory, source):
    (image_directory / "data.yaml").write_text("train: .\nnames: [red]\n")
    (image_directory / "0.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    (image_directory / "1.txt").touch()
    with run_teach_server(image_directory.parent / source) as client:
        wait_until(lambda: not client.get("status")["importing"])
        assert client.get_image_names(state="confirmed") == ["0.png", "1.png"]
        assert client.get_image_names(state="new") == ["2.png", "3.png"]


def test_captions_are_not_labels(image_directory):
    (image_directory / "0.txt").write_text("2 red boxes on a grey wall")
    (image_directory / "1.txt").write_text("A blue box")
    source = Source.read(str(image_directory), Path("project"))
    assert (len(source.unlabeled_images), source.dataset_import) == (4, None)
