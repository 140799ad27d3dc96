import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data import problems
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import class_names
from tests.support.files import get_labels, get_labels_by_split, write_file, write_image

CORNERS = 'xtl="10" ytl="20" xbr="40" ybr="45"'
CAT = ("cat", 10, 20, 30, 25)


def write_cvat_export(directory, body):
    declared = "".join(
        f"<label><name>{name}</name><type>{kind}</type></label>"
        for name, kind in (("dog", "any"), ("night", "tag"), ("cat", "rectangle"))
    )
    meta = f"<version>1.1</version><meta><job><labels>{declared}</labels></job></meta>"
    return write_file(
        directory / "annotations.xml", f'<?xml version="1.0"?>\n<annotations>{meta}{body}</annotations>'
    )


def format_image_element(shapes, more=""):
    return f'<image id="0" name="a.jpg" width="100" height="50" {more}>{shapes}</image>'


@pytest.mark.parametrize(
    "shape",
    [
        f'<box label="cat" {CORNERS}/>',
        '<box label="cat" xtl="12.5" ytl="17.5" xbr="37.5" ybr="47.5" rotation="270.00"/>',
        '<polygon label="cat" points="10,20;40.00,30;15,45"/>',
        '<polygon label="cat" group_id="1" points="10,20;15,20;15,25"/>'
        '<polygon label="cat" group_id="1" points="30,40;40,40;40,45"/>',
        '<ellipse label="cat" cx="25" cy="32.5" rx="12.5" ry="15" rotation="90"/>',
        '<mask label="cat" rle="0, 750" left="10" top="20" width="30" height="25"/>',
    ],
)
def test_converts_shapes_to_bounding_boxes(tmp_path, shape):
    write_image(tmp_path / "images" / "a.jpg")
    file = write_cvat_export(
        tmp_path, format_image_element(shape + '<tag label="night"/><points label="cat" points="1,1"/>')
    )

    for source in (tmp_path, file):
        train = load_detection_dataset(source)["train"]
        assert (get_labels(train), class_names(train)) == ({"a.jpg": [CAT]}, ["dog", "cat"])
        assert train[0]["objects"]["iscrowd"] == [False]
        assert problems.label_problems(train) == {problems.NOT_A_BOX: 2}


def test_computes_tight_bounds_of_rotated_ellipse(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_cvat_export(
        tmp_path, format_image_element('<ellipse label="cat" cx="50" cy="25" rx="7" ry="1" rotation="45"/>')
    )

    # By hand: half the side is sqrt(49 / 2 + 1 / 2) = 5.
    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {"a.jpg": [("cat", 45, 20, 10, 10)]}


def test_reads_project_subsets_as_splits(tmp_path):
    write_image(tmp_path / "images" / "Train" / "a.jpg")
    write_image(tmp_path / "images" / "Validation" / "a.jpg")
    write_cvat_export(
        tmp_path,
        format_image_element(f'<box label="cat" {CORNERS}/>', 'subset="Train"')
        + format_image_element("", 'subset="Validation"'),
    )

    expected = {"train": {"Train/a.jpg": [CAT]}, "validation": {"Validation/a.jpg": []}}
    assert get_labels_by_split(load_detection_dataset(tmp_path)) == expected


def test_reads_tracks_until_outside_flag(tmp_path):
    boxes = "".join(f'<box frame="{n}" outside="{int(n == 3)}" {CORNERS}/>' for n in (1, 2, 3))
    write_cvat_export(tmp_path, f'<track id="0" label="cat">{boxes}</track>')
    with pytest.raises(InputError, match=r"frame_000001.*Save images"):
        load_detection_dataset(tmp_path)
    for number in range(4):
        write_image(tmp_path / "images" / f"frame_{number:06d}.PNG")

    assert list(get_labels(load_detection_dataset(tmp_path)["train"]).values()) == [[], [CAT], [CAT], []]


def test_reports_invalid_image_element(tmp_path):
    write_cvat_export(tmp_path, format_image_element('<box label="cat" xtl="1"/>'))

    with pytest.raises(InputError, match=r"'a.jpg' has no 'ytl'"):
        load_detection_dataset(tmp_path)
