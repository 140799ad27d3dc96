import json

import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.loading import load_detection_dataset
from tests.support.files import get_labels_by_split, write_file, write_image

ANNOTATION = {"label": "cat", "coordinates": {"x": 25, "y": 32.5, "width": 30, "height": 25}}
CAT = ("cat", 10, 20, 30, 25)


@pytest.mark.parametrize("keys", [("image", "annotations"), ("imagefilename", "annotation")])
def test_reads_center_coordinates(tmp_path, keys):
    for split, name, annotations in (("train", "a.jpg", [ANNOTATION]), ("valid", "b.jpg", [])):
        write_image(tmp_path / split / name)
        entry = dict(zip(keys, (name, annotations), strict=True))
        write_file(tmp_path / split / "_annotations.createml.json", json.dumps([entry]))

    assert get_labels_by_split(load_detection_dataset(tmp_path)) == {
        "train": {"a.jpg": [CAT]},
        "validation": {"b.jpg": []},
    }


def test_ignores_split_words_in_per_image_file_names(tmp_path):
    for stem in ("car", "train"):
        write_image(tmp_path / f"{stem}.jpg")
        write_file(
            tmp_path / f"{stem}.json", json.dumps([{"image": f"{stem}.jpg", "annotations": [ANNOTATION]}])
        )

    assert get_labels_by_split(load_detection_dataset(tmp_path)) == {
        "train": {"car.jpg": [CAT], "train.jpg": [CAT]}
    }


def test_reports_malformed_entry(tmp_path):
    entries = [{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": {"x": 1}}]}]

    with pytest.raises(InputError, match=r"labels.json: entry 0 has no 'y'"):
        load_detection_dataset(write_file(tmp_path / "labels.json", json.dumps(entries)))
