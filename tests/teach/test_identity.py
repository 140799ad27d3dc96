"""Images are identified by their content."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import BoxLabel, ImageRecord
from cascade_hqp.teach.edits import Edit
from cascade_hqp.teach.image_files import compute_fingerprint
from cascade_hqp.teach.sources import Source
from cascade_hqp.teach.store import Store
from tests.support.teaching import create_box, write_images


def open_store(source):
    store = Store(Path("project"))
    Source.read(str(source), store.directory).add_to_project(store)
    store.declare_classes(["cat"])
    return store, {image.name: image_id for image_id, image in store.images.items()}


def list_states(store):
    return sorted((image.name, image.state) for image in store.images.values())


def write_bitmap(path, gray_level):
    """Write bitmaps of one size and mtime that differ in a single pixel, outside the fingerprint's samples."""
    path.parent.mkdir(exist_ok=True)
    image = Image.new("L", (200, 200))
    image.putpixel((5, 50), gray_level)
    image.save(path)
    os.utime(path, (0, 0))
    return path


def create_image(name, left=0):
    return ImageRecord(name=name, boxes=[BoxLabel(**create_box("a", (left, 0, 9, 9)))], confirmed=True)


def test_different_files_with_one_name_size_and_mtime_are_different_images(tmp_path):
    paths = [write_bitmap(tmp_path / str(level) / "0001.bmp", level) for level in (1, 2, 3)]
    assert len(set(map(compute_fingerprint, paths))) == 1
    for left, path in [*enumerate(paths[:2])] * 2:
        open_store(path.parent)[0].import_image(create_image(path.name, left), path)

    store, _ = open_store(paths[2].parent)

    assert list_states(store) == [("0001.bmp", "confirmed")] * 2 + [("0001.bmp", "new")]
    contents = {
        image.boxes[0].xyxy[0]: store.get_path(image_id).read_bytes()
        for image_id, image in store.images.items()
        if image.boxes
    }
    assert contents == {0: paths[0].read_bytes(), 1: paths[1].read_bytes()}


def test_a_confirmed_image_is_not_offered_again_under_another_path(tmp_path):
    directory = write_images(tmp_path / "source" / "day1", 3)
    store, ids = open_store(directory)
    for name in ("0.png", "1.png"):
        store.edit_image(ids[name], Edit(confirmed=True))
    (directory / "1.png").rename(directory / "renamed.png")
    shutil.copy(directory / "2.png", directory / "duplicate.png")

    store, new_ids = open_store(directory.parent)

    assert list_states(store) == [("0.png", "confirmed"), ("1.png", "confirmed"), ("day1/2.png", "new")]
    assert new_ids["day1/2.png"] == ids["2.png"]


def test_a_datasets_own_duplicates_keep_their_labels_at_each_import(image_directory):
    for _ in range(2):
        store, matched_ids = Store(Path("project")), set()
        for left, name in enumerate(["a.png", "b.png"]):
            matched_ids.add(
                store.import_image(create_image(name, left), image_directory / "0.png", matched_ids)
            )
    lefts = sorted((image.name, image.boxes[0].xyxy[0]) for image in store.images.values())
    assert lefts == [("a.png", 0), ("b.png", 1)]


def test_edits_follow_files_that_are_renamed_or_swapped_while_open(image_directory):
    store, ids = open_store(image_directory)
    contents = {name: (image_directory / name).read_bytes() for name in ids}
    for old_name, new_name in [("0.png", "moved.png"), ("1.png", "0.png"), ("moved.png", "1.png")]:
        (image_directory / old_name).rename(image_directory / new_name)
    (image_directory / "2.png").unlink()

    for name in ("0.png", "1.png"):
        store.edit_image(ids[name], Edit(confirmed=True))
        assert store.get_path(ids[name]).read_bytes() == contents[name]
    with pytest.raises(InputError, match=r"2\.png was changed, deleted or moved"):
        store.edit_image(ids["2.png"], Edit(confirmed=True))

    Path("project/images/0.png").rename("project/images/copy.png")
    store.edit_image(ids["0.png"], Edit(reviewed=True))
    assert Store(store.directory).get_path(ids["0.png"]).read_bytes() == contents["0.png"]


def test_a_copy_never_replaces_a_users_file(image_directory):
    store, ids = open_store(image_directory)
    Path("project/images").mkdir()
    Path("project/images/0.png").write_text("the user's")

    store.edit_image(ids["0.png"], Edit(confirmed=True))

    assert Path("project/images/0.png").read_text() == "the user's"
    assert store.images[ids["0.png"]].file == "0-2.png"
