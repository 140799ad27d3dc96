import json

import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.crowds import require_objects
from cascade_hqp.data.loading import load_detection_dataset
from tests.support.files import format_coco_json, write_file, write_image


def load_objects(directory, *fields, **options):
    """One image with a cat, a dog and another dog, each with its `fields`."""
    write_image(directory / "a.jpg")
    document = json.loads(
        format_coco_json({"a.jpg": [(id_, (1, 1, 9, 9)) for id_ in (1, 2, 2)]}, {1: "cat", 2: "dog"})
    )
    document["annotations"] = [
        entry | own_files for entry, own_files in zip(document["annotations"], fields, strict=True)
    ]
    return load_detection_dataset(write_file(directory / "a.json", json.dumps(document)), **options)["train"]


def test_warns_of_crowd_only_class(tmp_path, caplog):
    require_objects(load_objects(tmp_path, {"iscrowd": 1}, {"iscrowd": 1}, {}), "The split")

    assert "nor scored: cat. " in caplog.text
    assert "--crowds-as-objects" in caplog.text


def test_clears_crowd_flags(tmp_path, caplog):
    train = load_objects(tmp_path, *[{"iscrowd": 1}] * 3, crowds_as_objects=True)

    assert train[0]["objects"]["iscrowd"] == [False] * 3
    assert not caplog.records


@pytest.mark.parametrize(
    ("flag", "message"), [("iscrowd", "--crowds-as-objects"), ("difficult", "`difficult`")]
)
def test_rejects_split_without_objects(tmp_path, flag, message):
    with pytest.raises(InputError, match=f"The split has only.*{message}"):
        require_objects(load_objects(tmp_path, *[{flag: 1}] * 3), "The split")


def test_keeps_ignore_regions_with_crowds_as_objects(tmp_path, caplog):
    train = load_objects(tmp_path, *[{"iscrowd": 1, "score": 0.1}] * 3, crowds_as_objects=True)

    assert train[0]["objects"]["iscrowd"] == [True] * 3
    assert not caplog.records
