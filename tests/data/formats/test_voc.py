import unicodedata

import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data import problems
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import iterate_undecoded_rows
from tests.support.files import (
    format_voc_object,
    format_voc_xml,
    get_labels,
    get_labels_by_split,
    write_file,
    write_image,
)

CAT = ("cat", 10, 20, 30, 25)


def write_labelled_image(root, name, images="JPEGImages", annotations="Annotations", objects=None):
    write_image(root / images / f"{name}.jpg")
    write_file(
        root / annotations / f"{name}.xml",
        format_voc_xml(objects or format_voc_object(), filename=f"{name}.jpg"),
    )


@pytest.mark.parametrize(
    ("images", "annotations"),
    [("JPEGImages", "Annotations"), (".", "."), ("img", "xmls"), ("data/photos", "data/labels")],
)
def test_reads_common_voc_layouts(tmp_path, images, annotations):
    write_labelled_image(tmp_path, "a", images, annotations)

    for source in (tmp_path, tmp_path / annotations):
        assert get_labels_by_split(load_detection_dataset(source)) == {"train": {"a.jpg": [CAT]}}


def test_preserves_list_order_and_ignores_trainval(tmp_path):
    for name in ("000003", "000001", "000002", "000004"):
        write_labelled_image(tmp_path, name)
    lists = tmp_path / "ImageSets" / "Main"
    write_file(lists / "train.txt", "\ufeff000003\r\n\r\n000001 \r\n")
    write_file(lists / "val.txt", "000002")
    write_file(lists / "trainval.txt", "000001\n000002\n000003\n000004\n")
    write_file(lists / "cat_test.txt", "000004 -1\n")

    dataset = load_detection_dataset(tmp_path)

    assert {split: d["image_id"][:] for split, d in dataset.items()} == {"train": [3, 1], "validation": [2]}


def test_excludes_validation_images_from_trainval(tmp_path):
    write_labelled_image(tmp_path, "my photo")
    write_labelled_image(tmp_path, "b")
    write_file(tmp_path / "ImageSets/Main/trainval.txt", "b\nmy photo\n")
    write_file(tmp_path / "ImageSets/Main/val.txt", "b.jpg\n")

    assert get_labels_by_split(load_detection_dataset(tmp_path)) == {
        "train": {"my photo.jpg": [CAT]},
        "validation": {"b.jpg": [CAT]},
    }


def test_reads_two_devkits_with_same_file_names(tmp_path):
    for year, name in (("VOC2007", "cat"), ("VOC2012", "dog")):
        write_labelled_image(tmp_path / year, "a", objects=format_voc_object(name))
        write_image(tmp_path / year / "SegmentationClass" / "a.png")
        write_file(tmp_path / year / "ImageSets/Main/train.txt", "a\n")

    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {
        "VOC2007/JPEGImages/a.jpg": [CAT],
        "VOC2012/JPEGImages/a.jpg": [("dog", 10, 20, 30, 25)],
    }


@pytest.mark.parametrize(("images", "annotations"), [("{}", "{}"), ("images/{}", "labels/{}")])
def test_reads_split_directories_with_same_file_names(tmp_path, images, annotations):
    for split, name in (("train", "cat"), ("Valid", "dog")):
        write_labelled_image(
            tmp_path, "a", images.format(split), annotations.format(split), format_voc_object(name)
        )

    dataset = load_detection_dataset(tmp_path)

    assert get_labels(dataset["validation"]) == {"Valid/a.jpg": [("dog", 10, 20, 30, 25)]}
    assert "Valid" in next(iterate_undecoded_rows(dataset["validation"]))["image"]["path"]


def test_tolerates_parts_decimals_and_wrong_size_and_filename(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_image(tmp_path / "other.jpg", size=(9, 9))
    part = format_voc_object("head", (1, 1, 5, 5)).replace("object>", "part>") + "<difficult>1</difficult>"
    person = format_voc_object("person", (0, 2.5, 30.25, 40), inner_xml=part)
    write_file(tmp_path / "a.xml", format_voc_xml(person, filename="other.jpg", size=(640, 480)))

    train = load_detection_dataset(tmp_path)["train"]

    assert get_labels(train) == {"a.jpg": [("person", 0, 2.5, 30.25, 37.5)]}
    assert (train[0]["width"], train[0]["height"], train[0]["objects"]["difficult"]) == (100, 50, [True])
    assert problems.label_problems(train) == {problems.WRONG_SIZE: 1}


def test_resolves_images_with_same_stem(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_image(tmp_path / "a.PNG")
    write_file(tmp_path / "a.xml", format_voc_xml(format_voc_object(), filename="a.PNG"))
    write_file(tmp_path / "a.jpg.xml", format_voc_xml(filename="a.jpg"))

    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {"a.PNG": [CAT], "a.jpg": []}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_files_from_windows_and_macos(tmp_path, encoding):
    write_image(tmp_path / unicodedata.normalize("NFD", "café 猫.JPG"))
    text = format_voc_xml(format_voc_object(" crème  猫 "), filename="C:\\x\\café 猫.JPG").replace(
        "\n", "\r\n"
    )
    write_file(tmp_path / "café 猫.XML", text.encode(encoding))
    for unrelated_files in (".DS_Store", "._a.xml", "._a.jpg", "__MACOSX/a.xml"):
        write_file(tmp_path / unrelated_files, b"\0\5junk")

    assert list(get_labels(load_detection_dataset(tmp_path)["train"]).values()) == [[("crème 猫", *CAT[1:])]]


def test_warns_of_similar_class_names(tmp_path, caplog):
    write_labelled_image(tmp_path, "a", objects=format_voc_object("cat") + format_voc_object("Cat"))

    assert len(get_labels(load_detection_dataset(tmp_path)["train"])["a.jpg"]) == 2
    assert "['Cat', 'cat']" in caplog.text


def test_warns_of_unmatched_files(tmp_path, caplog):
    write_labelled_image(tmp_path, "a", ".", ".")
    write_image(tmp_path / "unlabelled.jpg")
    write_file(tmp_path / "deleted.xml", format_voc_xml(filename="deleted.jpg"))

    assert list(get_labels(load_detection_dataset(tmp_path)["train"])) == ["a.jpg"]
    assert "unlabelled.jpg" in caplog.text
    assert "deleted.xml" in caplog.text


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (
            "Annotations/a.xml",
            format_voc_xml(format_voc_object(), format_voc_object(corners=(1, "2px", 3, 4))),
            r"a.xml:4: .*2px",
        ),
        ("Annotations/a.xml", format_voc_xml(format_voc_object(corners=(1, "nan", 3, 4))), r"a.xml:3: "),
        ("Annotations/a.xml", format_voc_xml(format_voc_object("")), r"a.xml:3: .*<name>"),
        ("Annotations/a.xml", format_voc_xml(format_voc_object("R&D")), r"a.xml:3: not valid XML"),
        ("ImageSets/Main/train.txt", "a\n\na.2\n", r"train.txt:3: .*'a.2'"),
        ("ImageSets/Main/train.txt", "", "train.txt is empty"),
    ],
)
def test_reports_file_and_line(tmp_path, file, text, message):
    write_labelled_image(tmp_path, "a")
    write_file(tmp_path / file, text)

    with pytest.raises(InputError, match=message):
        load_detection_dataset(tmp_path)


@pytest.mark.parametrize(
    ("images", "annotations"), [("{}", "{}"), ("frames/{}", "xml/{}"), ("{}/img", "{}/gt")]
)
def test_reads_video_directories_with_same_frame_names(tmp_path, images, annotations):
    videos = [f"video{n}" for n in range(10)]
    for video in videos:
        write_labelled_image(
            tmp_path, "0001", images.format(video), annotations.format(video), format_voc_object(video)
        )

    actual = get_labels(load_detection_dataset(tmp_path)["train"])

    assert [(name.split("/")[0], boxes[0][0]) for name, boxes in actual.items()] == [(v, v) for v in videos]


def test_reads_per_class_split_lists(tmp_path):
    write_labelled_image(tmp_path, "my a")
    write_labelled_image(tmp_path, "b")
    for name, text in {"cat_train": "my a.jpg 1", "dog_train": "my a.jpg -1", "cat_val": "b.jpg 1"}.items():
        write_file(tmp_path / "ImageSets" / "Main" / f"{name}.txt", text)

    expected = {"train": {"my a.jpg": [CAT]}, "validation": {"b.jpg": [CAT]}}
    assert get_labels_by_split(load_detection_dataset(tmp_path)) == expected


@pytest.mark.parametrize(
    "shape",
    [
        "<robndbox><cx>25</cx><cy>32.5</cy><w>25</w><h>30</h><angle>1.570796</angle></robndbox>",
        "<bndbox><xmin>12.5</xmin><ymin>17.5</ymin><xmax>37.5</xmax><ymax>47.5</ymax></bndbox><attributes>"
        "<attribute><name>rotation</name><value>90.0</value></attribute></attributes>",
        "<polygon><x1>10</x1><y1>20</y1><x2>40</x2><y2>30</y2><x3>15</x3><y3>45</y3></polygon>",
    ],
)
def test_reads_rotated_boxes_and_polygons(tmp_path, shape):
    write_labelled_image(tmp_path, "a", objects=f"<object><name>cat</name>{shape}</object>")

    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {"a.jpg": [CAT]}


def test_reads_labelme_masks_and_skips_deleted_objects(tmp_path):
    mask = format_voc_object().replace("<bndbox>", "<segm><box>").replace("</bndbox>", "</box></segm>")
    write_image(tmp_path / "a.jpg")
    write_file(
        tmp_path / "a.xml", format_voc_xml(mask, format_voc_object("dog", inner_xml="<deleted>1</deleted>"))
    )

    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {"a.jpg": [CAT]}
