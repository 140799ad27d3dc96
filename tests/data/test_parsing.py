import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.parsing import read_text, read_xml
from cascade_hqp.data.values import parse_numbers
from tests.support.files import (
    format_coco_json,
    format_voc_object,
    format_voc_xml,
    get_labels,
    write_file,
    write_image,
)

FORMAT_FILES = {
    "csv": {"boxes.csv": "file;class;x1;y1;x2;y2\r\na.jpg;Käfer;10;20;40;45"},
    "coco": {"boxes.json": format_coco_json({"a.jpg": [(1, (10, 20, 30, 25))]}, {1: "Käfer"})},
    "voc": {"a.xml": format_voc_xml(format_voc_object("Käfer"))},
    "yolo": {"a.txt": "0 0,25 0,65 0,3 0,5", "data.yaml": "names: [Käfer]"},
}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("format_name", FORMAT_FILES)
def test_reads_windows_encodings(tmp_path, caplog, format_name, encoding):
    write_image(tmp_path / "a.jpg")
    for file_name, text in FORMAT_FILES[format_name].items():
        write_file(tmp_path / file_name, text.encode(encoding))

    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {"a.jpg": [("Käfer", 10, 20, 30, 25)]}
    assert ("as Windows-1252" in caplog.text) == (encoding == "cp1252")


@given(st.text(st.characters(exclude_categories=["Cs", "Cc", "Cf"])), st.sampled_from([1, 200]))
@example("a.jpg;猫;10;20;40;50\r\n", 200)
@example("a→b", 1)
@example("?", 1)
def test_never_decodes_unicode_as_code_page(tmp_path_factory, text, repeat_count):
    file = tmp_path_factory.getbasetemp() / "unicode.txt"

    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read_text(write_file(file, (text * repeat_count).encode(encoding))) == text * repeat_count


def test_uses_declared_xml_encoding(tmp_path):
    document = '<?xml version="1.0" encoding="windows-1251"?><name>кошка</name>'

    assert read_xml(write_file(tmp_path / "a.xml", document.encode("cp1251"))).text == "кошка"


def test_accepts_only_unambiguous_decimal_commas():
    assert parse_numbers(["10,5", "0,125", "-3,25", "1234,567", 2]) == [10.5, 0.125, -3.25, 1234.567, 2]
    with pytest.raises(ValueError, match="1,234"):
        parse_numbers(["1,234"])


@pytest.mark.parametrize(
    ("name", "encoding", "garbled_name"),
    [
        ("кошка", "cp1251", "êîøêà"),
        ("kočka", "cp1250", "koèka"),
        ("猫", "cp932", "”L"),
        ("汽车", "gbk", "Æû³µ"),
    ],
)
def test_warns_with_decoded_names_for_other_code_pages(tmp_path, caplog, name, encoding, garbled_name):
    read_text(write_file(tmp_path / "boxes.csv", f"file;class\r\na.jpg;{name}\r\n".encode(encoding)))

    assert "boxes.csv is not UTF-8" in caplog.text
    assert f"it contains {garbled_name}." in caplog.text


def test_rejects_bytes_that_windows_1252_does_not_define(tmp_path):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_text(write_file(tmp_path / "classes.txt", "歩行者".encode("cp932")))
