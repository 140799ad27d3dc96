import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from cascade_hqp.core.errors import InputError
from cascade_hqp.data import parsing, problems
from cascade_hqp.data.loading import load_detection_dataset, load_images_or_dataset
from tests.support.files import (
    format_coco_json,
    format_voc_object,
    format_voc_xml,
    get_labels,
    get_labels_by_split,
    write_file,
    write_image,
)

BOMB = (
    '<!DOCTYPE a [<!ENTITY e0 "ha">'
    + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    + "]><annotation>&e10;</annotation>"
)
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(12))


def test_reports_invalid_boxes_once(tmp_path, caplog):
    corners = [(5, 5, 5, 20), (40, 45, 10, 20), (90, 40, 130, 60), (200, 5, 220, 20), (0, 0, 100.5, 51)]
    for name, boxes in (("bad", corners), ("good", corners[-1:])):
        write_image(tmp_path / f"{name}.jpg")
        write_file(
            tmp_path / f"{name}.xml", format_voc_xml(*(format_voc_object(corners=box) for box in boxes))
        )

    train = load_detection_dataset(tmp_path)["train"]

    assert get_labels(train)["bad.jpg"] == [
        ("cat", 10, 20, 30, 25),
        ("cat", 90, 40, 10, 10),
        ("cat", 0, 0, 100, 50),
    ]
    kinds = (problems.NO_AREA, problems.SWAPPED_CORNERS, problems.CLIPPED_TO_IMAGE, problems.OUTSIDE_IMAGE)
    assert problems.label_problems(train.map(lambda row: {"extra": 1})) == dict.fromkeys(kinds, 1)
    assert problems.label_problems(train.select([1])) == {}
    (record,) = caplog.records
    assert all(f"{kind}: 1 (in bad.jpg)" in record.getMessage() for kind in kinds)


@given(st.lists(st.tuples(*[st.floats(-200, 200, width=32)] * 4), max_size=6))
def test_clips_or_reports_every_box(tmp_path_factory, boxes):
    directory = tmp_path_factory.mktemp("boxes")
    write_image(directory / "a.jpg")
    write_file(directory / "a.json", format_coco_json({"a.jpg": [(1, box) for box in boxes]}, {1: "cat"}))

    train = load_detection_dataset(directory, box_format="xywh")["train"]

    kept, counts = train[0]["objects"]["bbox"], problems.label_problems(train)
    assert len(kept) + counts.get(problems.NO_AREA, 0) + counts.get(problems.OUTSIDE_IMAGE, 0) == len(boxes)
    assert all(0 <= x < x + w <= 100.001 and 0 <= y < y + h <= 50.001 for x, y, w, h in kept)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("drawn_upright", [True, False])
def test_applies_exif_rotation_to_boxes(tmp_path, orientation, drawn_upright):
    stored, exif = Image.new("L", (100, 50)), Image.Exif()
    stored.paste(255, (10, 20, 40, 45))
    exif[274] = orientation
    stored.save(tmp_path / "a.png", exif=exif)
    duplicate = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    seen = duplicate if drawn_upright else stored
    write_file(tmp_path / "a.xml", format_voc_xml(format_voc_object(corners=seen.getbbox()), size=seen.size))

    train = load_detection_dataset(tmp_path)["train"]

    x0, y0, x1, y1 = duplicate.getbbox()
    assert get_labels(train) == {"a.png": [("cat", x0, y0, x1 - x0, y1 - y0)]}
    assert (train[0]["width"], train[0]["height"]) == (50, 100)
    assert problems.label_problems(train) == ({} if drawn_upright else {problems.IGNORED_EXIF_ROTATION: 1})


def test_keeps_upright_boxes_with_unrotated_size(tmp_path):
    write_image(tmp_path / "a.jpg", orientation=6)
    write_file(
        tmp_path / "a.xml", format_voc_xml(format_voc_object(corners=(10, 60, 40, 90)), size=(100, 50))
    )

    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {"a.jpg": [("cat", 10, 60, 30, 30)]}


@pytest.mark.parametrize("evidence", ["other_split", "label_studio"])
def test_infers_box_orientation_from_other_images(tmp_path, evidence):
    write_image(tmp_path / "a.jpg", orientation=6)
    document = json.loads(format_coco_json({"a.jpg": [(1, (5, 10, 30, 20))]}, {1: "cat"}))
    if evidence == "label_studio":
        document["info"] = {"contributor": "Label Studio"}
    else:
        write_image(tmp_path / "b.jpg", orientation=6, color="blue")
        write_file(
            tmp_path / "val.json", format_coco_json({"b.jpg": [(1, (10, 60, 30, 30))] * 12}, {1: "cat"})
        )
    write_file(tmp_path / "train.json", json.dumps(document))

    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {"a.jpg": [("cat", 5, 10, 30, 20)]}


def test_reports_truncated_images_only_in_check_images(tmp_path):
    for name in ("good.jpg", "cut.jpg", "short.png"):
        Image.effect_noise((200, 200), 64).save(tmp_path / name)
        write_file(
            (tmp_path / name).with_suffix(".xml"), format_voc_xml(format_voc_object(), size=(200, 200))
        )
        if name != "good.jpg":
            write_file(tmp_path / name, (tmp_path / name).read_bytes()[:5000])

    train = load_detection_dataset(tmp_path)["train"]

    with pytest.raises(InputError, match=r"(?s)2 of 3 images.*cut.jpg.*short.png"):
        problems.check_images(train)
    problems.check_images(train.select([1]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", BOMB, "entities are not allowed"),
        ("a.xml", BOMB.encode("utf-16"), "entities are not allowed"),
        ("a.json", '{"images": ' + "[" * 10**6, "nested too deeply"),
        ("data.yaml", "names:\n" + "- " * 10**4, "nested too deeply"),
        ("data.yaml", ALIAS_BOMB + "names: *a12", "`names` must be a list"),
        ("data.yaml", b"names: [\x81]", "data.yaml: this is not UTF-8"),
        ("a.txt", b"\n0 0.5 0.5 0.1 0.1 \xe9", r"a.txt:2: expected numbers"),
        ("data/train-00000.parquet", "PAR1 cut", "not a whole Parquet file"),
        ("train.json", "", "train.json:1: not valid JSON"),
        ("notes.csv", "x", "has no COCO JSON"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_rejects_malicious_or_corrupt_files(tmp_path, name, content, message):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / name, content)

    with pytest.raises(InputError, match=message):
        load_detection_dataset(tmp_path)


def test_rejects_oversized_file_before_reading(tmp_path):
    os.truncate(write_file(tmp_path / "a.json", ""), parsing.MAX_DATASET_FILE_BYTES + 1)

    with pytest.raises(InputError, match="over the limit of 4096 MiB"):
        load_detection_dataset(tmp_path / "a.json")


def test_rejects_multiple_label_sets(tmp_path):
    write_image(tmp_path / "images" / "a.jpg")
    write_file(tmp_path / "voc" / "a.xml", format_voc_xml(format_voc_object()))
    write_file(tmp_path / "coco" / "a.json", format_coco_json({"a.jpg": [(1, (10, 20, 30, 25))]}, {1: "cat"}))

    with pytest.raises(InputError, match=r"several sets of labels.*a.json.*voc"):
        load_detection_dataset(tmp_path)
    assert get_labels_by_split(load_detection_dataset(tmp_path / "voc")) == get_labels_by_split(
        load_detection_dataset(tmp_path / "coco")
    )


def test_loads_unlabelled_images_only_if_allowed(tmp_path):
    with pytest.raises(InputError, match="has no images"):
        load_images_or_dataset(tmp_path)
    first, _ = write_image(tmp_path / "a.jpg"), write_image(tmp_path / "more" / "a.jpg")

    assert get_labels_by_split(load_images_or_dataset(tmp_path)) == {"train": {"a.jpg": [], "more/a.jpg": []}}
    assert get_labels_by_split(load_images_or_dataset(first)) == {"train": {"a.jpg": []}}
    write_file(tmp_path / "a.xml", "<annotation>")
    with pytest.raises(InputError, match="not valid XML"):
        load_images_or_dataset(tmp_path)


def test_rejects_invalid_path_or_box_format(tmp_path):
    with pytest.raises(InputError, match="doesn't exist"):
        load_detection_dataset(str(tmp_path / "missing"))
    with pytest.raises(InputError, match="Choose one of: xywh"):
        load_detection_dataset(tmp_path, box_format="corners")


def test_changes_fingerprint_with_image(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.xml", format_voc_xml(format_voc_object()))
    first, second = (load_detection_dataset(tmp_path)["train"]._fingerprint for _ in range(2))
    write_image(tmp_path / "a.jpg", color="blue")

    assert first == second != load_detection_dataset(tmp_path)["train"]._fingerprint
