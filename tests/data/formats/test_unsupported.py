import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.discovery import NoLabelsError
from cascade_hqp.data.loading import load_detection_dataset, load_images_or_dataset
from tests.support.files import format_coco_json, get_labels_by_split, write_file, write_image


@pytest.mark.parametrize(
    ("file_name", "text", "advice"),
    [
        ("gt.txt", "a.jpg;10;20;40;45;0", "COCO JSON, or convert"),
        ("_annotations.txt", "a.jpg 10,20,40,45,0", "COCO JSON, or convert"),
        ("a.jpg.json", '{"objects": [{"classTitle": "cat"}]}', "COCO JSON, or convert"),
        ("boxes.xlsx", "PK", "COCO JSON, or convert"),
        ("boxes.csv", "cat,10,20,30,25,a.jpg,100,50", "needs a header"),
        ("project.csv", "annotation_id,image,label\n1,a.jpg,[]", "export the project as JSON"),
        ("labels.zip", "PK", "unpack"),
    ],
)
def test_reports_unsupported_file_and_fix(tmp_path, file_name, text, advice):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / file_name, text)

    with pytest.raises(NoLabelsError) as error:
        load_detection_dataset(tmp_path)

    assert file_name in str(error.value)
    assert advice in str(error.value)


@pytest.mark.parametrize("text", ["cat 10 20 40 45", "1\n10 20 40 45", "10,20,40,20,40,45,10,45,EXIT"])
def test_rejects_unknown_coordinate_rows(tmp_path, text):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", text)

    with pytest.raises(InputError, match=r"a.txt starts with .* a row of none of them"):
        load_images_or_dataset(tmp_path)


def test_ignores_caption_files(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", "2 cats on a sofa, 1080p")

    assert get_labels_by_split(load_images_or_dataset(tmp_path)) == {"train": {"a.jpg": []}}


def test_reports_archive_for_missing_images(tmp_path):
    write_file(tmp_path / "labels.json", format_coco_json({"a.jpg": []}, {1: "cat"}))
    write_file(tmp_path / "images.zip", "PK")

    with pytest.raises(InputError, match=r"not found.*unpack images.zip"):
        load_detection_dataset(tmp_path)
