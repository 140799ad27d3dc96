import errno
import hashlib
import os
import random
import shutil
from pathlib import Path

import pytest

from cascade_hqp import load_detection_dataset
from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import BoxLabel, ImageRecord
from cascade_hqp.data.schema import class_names
from cascade_hqp.teach import store as store_module
from cascade_hqp.teach.classes import ClassState
from cascade_hqp.teach.edits import Edit
from cascade_hqp.teach.sources import Source
from cascade_hqp.teach.store import Store
from tests.support.teaching import create_box, write_images

STORED_PROJECT = Path(__file__).parents[1] / "stored" / "project-1"


def open_store(image_directory, classes=("cat", "dog")):
    store = Store(Path("project"))
    Source.read(str(image_directory), store.directory).add_to_project(store)
    store.declare_classes(classes)
    return store, {image.name: id_ for id_, image in store.images.items()}


def read_objects(directory="project"):
    """Return each image's boxes, as the other commands read them."""
    boxes_by_name = {}
    for rows in load_detection_dataset(directory).values():
        for row in rows.remove_columns("image"):
            objects = row["objects"]
            names = [class_names(rows)[category] for category in objects["category"]]
            boxes_by_name[row["file_name"]] = list(
                zip(names, objects["bbox"], *filter(None, [objects.get("score")]), strict=True)
            )
    return boxes_by_name


def test_dataset_includes_confirmed_and_model_labelled_images_only(image_directory):
    store, ids = open_store(image_directory)
    store.edit_image(ids["0.png"], Edit(put=[create_box("a", (10, 10, 50, 40))]))
    with pytest.raises(InputError, match="no confirmed images yet"):
        read_objects()
    store.edit_image(ids["1.png"], Edit(put=[create_box("a", (-5, 100, 20, 500), 2)], confirmed=True))
    store.edit_image(ids["2.png"], Edit(confirmed=True))
    assert read_objects() == {"1.png": [("dog", [0, 100, 20, 20])], "2.png": []}

    predicted = [
        BoxLabel(**create_box("over-a", (11, 10, 50, 41)), score=0.75),
        BoxLabel(**create_box("new", (70, 10, 110, 40)), score=0.5),
    ]
    for name in ("0.png", "2.png"):
        store.set_predicted(ids[name], predicted)
    shutil.rmtree(image_directory)
    assert read_objects() == {
        "0.png": [("cat", [10, 10, 40, 30], 1), ("cat", [70, 10, 40, 30], 0.5)],
        "1.png": [("dog", [0, 100, 20, 20], 1)],
        "2.png": [],
    }


def test_class_changes_persist_and_are_reversible(image_directory):
    store, ids = open_store(image_directory, "abc")
    store.edit_image(
        ids["0.png"], Edit(put=[create_box(str(n), (n, 0, n + 1, 1), n) for n in (1, 2, 3)], confirmed=True)
    )
    store.change_class(1, ClassState(name="a", merged_into=2))
    store.change_class(2, ClassState(name="b", merged_into=3))
    store.change_class(3, ClassState(name=" sea  lion "))
    store, _ = open_store(image_directory, "abc")
    assert [name for name, _ in read_objects()["0.png"]] == ["sea lion"] * 3

    with pytest.raises(InputError, match="no longer in use"):
        store.change_class(3, ClassState(name="sea lion", merged_into=1))
    store.change_class(2, ClassState(name="b"))
    with pytest.raises(InputError, match="already a class 'sea lion'"):
        store.change_class(2, ClassState(name="Sea Lion"))
    store.change_class(3, ClassState(name="sea lion", removed=True))
    assert [name for name, _ in read_objects()["0.png"]] == ["b", "b"]


def test_disk_and_memory_stay_consistent_after_failed_writes(image_directory, monkeypatch):
    rng, write = random.Random(0), store_module.write_file
    store, ids = open_store(image_directory)

    def write_or_fail(path, content):
        if rng.random() < 0.4:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(store_module, "write_file", write_or_fail)
    expected = {id_: {} for id_ in ids.values()}
    for _ in range(60):
        id_, put_id, removed_id, x = rng.choice(list(expected)), *rng.sample("abcd", 2), rng.randrange(100)
        try:
            store.edit_image(id_, Edit(put=[create_box(put_id, (x, 0, x + 9, 9))], remove=[removed_id]))
        except OSError:
            continue
        expected[id_][put_id] = x
        expected[id_].pop(removed_id, None)
    for reader in (store, Store(store.directory)):
        assert {id_: {b.id: b.xyxy[0] for b in p.boxes} for id_, p in reader.images.items()} == expected
    assert sorted(path.name for path in Path("project/images").iterdir()) == sorted(ids)


def test_keeps_labels_when_a_file_name_is_reused(image_directory, tmp_path):
    store, ids = open_store(image_directory)
    for name in ("0.png", "1.png"):
        store.edit_image(ids[name], Edit(put=[create_box("a", (1, 1, 9, 9))], confirmed=True))
    other = write_images(tmp_path / "other", 2)
    shutil.copy(image_directory / "3.png", other / "0.png")

    store, _ = open_store(other)

    states = sorted((image.name, image.state) for image in store.images.values())
    assert states == [("0.png", "confirmed"), ("0.png", "new"), ("1.png", "confirmed")]
    (new,) = (image_id for image_id, image in store.images.items() if image.state == "new")
    store.edit_image(new, Edit(confirmed=True))
    assert store.get_path(ids["0.png"]).read_bytes() == (image_directory / "0.png").read_bytes()
    assert read_objects() == {
        "0.png": [("cat", [1, 1, 8, 8])],
        "0-2.png": [],
        "1.png": [("cat", [1, 1, 8, 8])],
    }


def test_sanitizes_file_names_of_copies(image_directory):
    os.rename(image_directory / "0.png", os.fsencode(image_directory) + b"/caf\xe9.png")  # noqa: PTH104 - `Path` takes no bytes.
    store, ids = open_store(image_directory)
    store.edit_image(ids["caf%E9.png"], Edit(confirmed=True))
    store.import_image(
        ImageRecord(name="/../a:b.png", confirmed=True), (image_directory / "1.png").read_bytes()
    )

    assert sorted(read_objects()) == ["_./a_b.png", "caf%E9.png"]


def test_reads_stored_version_1_project():
    assert read_objects(STORED_PROJECT) == {
        "0.png": [("red", [10, 10, 40, 30], 1), ("red", [70, 10, 40, 30], 1), ("blue", [10, 70, 40, 40], 1)],
        "1.png": [("red", [11, 10, 40, 30], 1), ("blue", [11, 70, 40, 40], 0.75)],
    }
    store = Store(STORED_PROJECT)
    assert sorted(image.state for image in store.images.values()) == ["confirmed", "draft", "model"]
    assert store.manifest.history == {2: 0.5}


def test_first_edit_migrates_version_1_project(image_directory):
    shutil.copytree(STORED_PROJECT, "project")
    store, ids = open_store(image_directory, ["red", "navy"])
    assert sorted(ids) == ["0.png", "1.png", "2.png", "3.png"]
    store.edit_image(ids["0.png"], Edit(base_revision=0, reviewed=False))

    assert '"version": 2' in Path("project/project.json").read_text()
    assert Store(store.directory).manifest == Store(STORED_PROJECT).manifest
    assert read_objects() == read_objects(STORED_PROJECT)


def test_reads_stored_version_2_project():
    directory = shutil.copytree(STORED_PROJECT.with_name("project-2"), Path("project"))
    assert read_objects() == {
        "0.png": [("red", [10, 10, 40, 30], 1)],
        "1.png": [("blue", [11, 70, 40, 40], 0.25)],
    }
    store = Store(directory)
    images = sorted(store.images.values(), key=lambda image: image.name)
    assert [(image.revision, image.last_edit_id, image.predicted_threshold) for image in images] == [
        (2, "second", None),
        (0, None, 0.125),
    ]
    assert store.manifest.checkpoint.digests == {"config.json": (hashlib.sha256(b"{}\n").hexdigest(),)}


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("project.json", '"version": 1', '"version": 3', "project.json: version: .*upgrade"),
        ("labels/*.json", '"file":"', '"file":"../../', "must name an image inside"),
        ("labels/*.json", "}", "", r"labels.*\.json: Invalid JSON"),
    ],
)
def test_rejects_corrupt_or_newer_project(file, old, new, message):
    path = next(shutil.copytree(STORED_PROJECT, Path("project")).glob(file))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        Store(Path("project"))
