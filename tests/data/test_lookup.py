from pathlib import Path

import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data import lookup
from cascade_hqp.data.lookup import FileIndex

ROOT = Path("/home/me/set")


def find_reference(reference, files, near="labels.json", split=None, **options):
    index = FileIndex([ROOT / file for file in files.split()], [ROOT])
    actual = index.find_file(reference, ROOT / near, split, **options)
    return actual and actual.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    ("reference", "files", "near"),
    [
        ("cam2/2.jpg", "cam1/2.jpg", "labels.json"),
        ("cam2/2.jpg", "images/2.jpg cam2/1.jpg", "labels.json"),
        ("cam2/images/2.jpg", "cam1/images/2.jpg", "labels.json"),
        ("/old/cam2/2.jpg", "cam1/2.jpg cam3/1.jpg", "labels.json"),
        ("2.jpg", "2.png", "labels.json"),
        ("2.jpg", "masks/2.jpg", "labels.json"),
        ("2.jpg", "images/1.jpg backup/1.jpg backup/2.jpg", "labels.json"),
        ("2", "JPEGImages/1.jpg SegmentationClass/2.png", "Annotations/2.xml"),
        ("2", "frames/video1/2.jpg", "xml/video2/2.xml"),
        ("2.jpg", "left/2.jpg right/1.jpg", "right/labels.json"),
        ("val/2.jpg", "train/2.jpg", "labels.json"),
        ("5e6f7a8b-2.jpg", "1a2b3c4d-2.jpg", "labels.json"),
        ("20240101-2.jpg", "2.jpg", "labels.json"),
    ],
)
def test_rejects_same_name_in_conflicting_directory(reference, files, near):
    assert find_reference(reference, files, near) is None


@pytest.mark.parametrize(
    ("reference", "files", "near"),
    [
        ("C:\\Users\\x\\cats\\2.JPG", "kittens/2.jpeg", "labels.json"),
        ("data/obj_train_data/2.jpg", "images/2.jpg", "labels.json"),
        ("cam2/2.jpg", "images/cam2/2.jpg images/cam1/2.jpg", "annotations/labels.json"),
        ("cam2/2.jpg", "cam2/images/2.jpg", "labels.json"),
        ("2.jpg", "face_masks/2.jpg", "labels.json"),
        ("2.jpg", "dogs/2.jpg cats/1.jpg", "labels.json"),
        ("2", "images/2.jpg masks/2.png", "labels/2.xml"),
        ("masks/2.jpg", "images/masks/2.jpg", "labels.json"),
        ("/content/old/train/2.jpg", "export/train/2.jpg export/val/2.jpg", "labels.json"),
    ],
)
def test_finds_moved_image(reference, files, near):
    assert find_reference(reference, files, near) == files.split()[0]


@pytest.mark.parametrize(
    ("files", "actual"), [("images/2.png", "images/2.png"), ("1.jpg 1.png 2.png", None), ("gt/2.png", None)]
)
def test_distinguishes_converted_image_from_mask(files, actual):
    assert find_reference("2.jpg", files, "2.xml", any_suffix=True) == actual


def test_falls_back_to_other_split_only_without_own_directory():
    assert find_reference("2.jpg", "train/2.jpg", "val.json", "validation") == "train/2.jpg"
    assert find_reference("2.jpg", "train/2.jpg val/1.jpg", "val.json", "validation") is None


@pytest.mark.parametrize("directory", ["{}Images", "WIDER_{}/images"])
def test_breaks_ties_by_split(directory):
    files = [f"{directory.format(split)}/2.jpg" for split in ("Train", "Val")]

    assert find_reference("2.jpg", " ".join(files), "val.json", "validation") == files[1]


def test_rejects_single_relocated_image():
    index = FileIndex([ROOT / "images/1.jpg", ROOT / "images/2.jpg"], [ROOT])

    assert index.find_files(["cam1/1.jpg", "cam2/2.jpg"], ROOT / "a.json") == index.files
    assert index.find_files(["images/1.jpg", "cam2/2.jpg"], ROOT / "a.json") == [index.files[0], None]


def test_rejects_ambiguous_reference():
    with pytest.raises(InputError, match=r"cam1/2.jpg.*cam2/2.jpg"):
        find_reference("2.jpg", "cam1/2.jpg cam2/2.jpg")


@pytest.mark.parametrize(
    ("image", "reference", "near"),
    [
        ("frames/v{}/1.jpg", "1", "xml/v{}/1.xml"),
        ("v{}/img/1.jpg", "1", "v{}/gt/1.xml"),
        ("images/v{}/1.jpg", "/old/images/v{}/1.jpg", "labels.json"),
    ],
)
def test_scales_linearly_with_directory_count(monkeypatch, image, reference, near):
    score_directory, calls = lookup.score_directory, []
    monkeypatch.setattr(
        lookup, "score_directory", lambda *arguments: calls.append(1) or score_directory(*arguments)
    )
    index = FileIndex([ROOT / image.format(n) for n in range(300)], [ROOT])

    assert [index.find_file(reference.format(n), ROOT / near.format(n)) for n in range(300)] == index.files
    assert len(calls) < 10 * 300
