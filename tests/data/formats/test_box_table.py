import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.loading import load_detection_dataset
from tests.support.files import get_labels, get_labels_by_split, write_file, write_image

CAT = ("cat", 10.5, 30, 30, 15)
HEADER = "filename,class,xmin,ymin,xmax,ymax"


def load_table(directory, text, **options):
    write_image(directory / "images" / "a.jpg")
    write_file(directory / "boxes.csv", text)
    return load_detection_dataset(directory, **options)["train"]


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,100,50,cat,10.5,30,40.5,45",  # TensorFlow
        "images/a.jpg,10.5,30,40.5,45,cat",  # RetinaNet
        '"image","xmin","ymin","xmax","ymax","label"\n"a.jpg",10.5,30,40.5,45,"cat"',  # VoTT
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
        "cat,10.5,30,30,15,a.jpg,100,50",  # Make Sense
        'image_id,width,height,bbox,label\na,100,50,"[10.5, 30, 30, 15]",cat',  # Kaggle
        ",Image,Class Name,class_id,X0,Y0,X1,Y1\n0,a.jpg,cat,7,10.5,30,40.5,45",
        "image,name,x_center,y_center,width,height\na.jpg,cat,0.255,0.75,0.3,0.3",
        "image,label,cx,cy,w,h,rotation\na.jpg,cat,25.5,37.5,15,30,90",
        "image,label,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,cat,20,30,40.5,35,30,45,10.5,40",
        "image,label,x0,x1,x2,x3,y0,y1,y2,y3\na.jpg,cat,20,40.5,10.5,,30,35,45,",
        f"{HEADER},x1,y1,x2,y2,x3,y3\na.jpg,cat,10.5,30,40.5,45,15,32,20,32,18,40",  # With landmarks
        ",xmin,ymin,xmax,ymax,confidence,class,name,image\n0,10.5,30,40.5,45,0.9,15,cat,a.jpg",  # YOLOv5
        "filename,file_type,cell_type,xmin,xmax,ymin,ymax\na.jpg,jpeg,cat,10.5,40.5,30,45",
        "Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,Label,Path\n10.5,30,40.5,45,cat,images/a.jpg",
        f'{HEADER}\na.jpg,cat,"10,5",30,"40,500",45',
        "\ufeffsep=;\r\nMy boxes;;\r\n\r\nfile;class;x1;y1;x2;y2\r\n;;;;;\r\n a.jpg ;cat;10,5;30;40,5;45\r\n",
        f"{HEADER}\r{HEADER}\ra.jpg,cat,10.5,30,40.5,45".replace(",", "\t"),
    ],
)
def test_reads_common_table_layouts(tmp_path, caplog, text):
    assert get_labels(load_table(tmp_path, text)) == {"a.jpg": [CAT]}
    assert not caplog.records


def test_parses_thousands_separators_with_decimal_commas(tmp_path):
    write_image(tmp_path / "wide.jpg", size=(2000, 50))

    train = load_table(tmp_path, "file;class;x1;y1;x2;y2\nwide.jpg;cat;1.200;0,5;1.230,5;10")

    assert get_labels(train) == {"wide.jpg": [("cat", 1200, 0.5, 30.5, 9.5)]}


def test_reads_open_images_subset_with_class_names(tmp_path, caplog):
    write_file(tmp_path / "class-descriptions-boxable.csv", "/m/01yrx,cat\n/m/0bt9lr,dog\n")
    rows = "".join(f"{name},xclick,/m/01yrx,1,0.105,0.405,0.6,0.9,{n}\n" for name in "ab" for n in (0, 1))

    train = load_table(tmp_path, f"ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n{rows}")

    assert (get_labels(train), train[0]["objects"]["iscrowd"]) == ({"a.jpg": [CAT, CAT]}, [False, True])
    assert "leaving out 1 images" in caplog.text


def test_reads_splits_and_empty_images_without_class_column(tmp_path, caplog):
    write_image(tmp_path / "train" / "a.jpg")
    write_image(tmp_path / "val" / "a.jpg")
    write_file(tmp_path / "boxes.csv", "image,x,y,w,h,split\na.jpg,10.5,30,30,15,train\na.jpg,,,,,val")

    expected = {"train": {"train/a.jpg": [("object", *CAT[1:])]}, "validation": {"val/a.jpg": []}}
    assert get_labels_by_split(load_detection_dataset(tmp_path)) == expected
    assert "no column named class" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER},label\na.jpg,cat,1,2,3,4,tabby", r"csv:2.*'class' and 'label'"),
        (f"{HEADER}\n\na.jpg,cat,1,2,3,", r"csv:3.*numbers"),
        (f"{HEADER}\na.jpg,cat,1,5,2,5,3,5,4,5", "more cells"),
        (f"{HEADER}\n,cat,1,2,3,4", "names no image"),
        (f"{HEADER}\na.jpg,,1,2,3,4", "class name is empty"),
        ("file;class;x1;y1;x2;y2\na.jpg;cat;1;2;1,234;4", "1,234"),
        ("image,label,x,y,w,h\na.jpg,cat,0.4,0.4,0.2,0.2", "xywh-normalized or cxcywh-normalized"),
        ('image,label,bbox\na.jpg,cat,"[10, 10, 30, 20]"', "xywh or xyxy"),
        (f'{HEADER}\na.jpg,cat,1,2,"1,234",4', "1,234"),
        ("file,cell_type,stain_type,x1,y1,x2,y2\na.jpg,rbc,giemsa,1,2,3,4", "'cell_type', 'stain_type'"),
        ("a.jpg,0,1,2,3,4", "needs a header"),
        ("image,label,cx,cy,w,h,angle\na.jpg,cat,25,25,10,10,1.57", "radians"),
    ],
)
def test_rejects_ambiguous_table(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_table(tmp_path, text)


def format_animal_table(values):
    return "file,animal,x1,y1,x2,y2\n" + "".join(f"a.jpg,{value},10,20,40,45\n" for value in values)


@pytest.mark.parametrize("values", [["farm"] * 3, ["id-a", "id-b", "id-c"], ["True", "False", "True"]])
def test_ignores_unknown_column_that_is_not_categorical(tmp_path, values):
    train = load_table(tmp_path, format_animal_table(values))

    assert [name for name, *_ in get_labels(train)["a.jpg"]] == ["object"] * 3


def test_rejects_unknown_column_that_may_be_the_class(tmp_path):
    with pytest.raises(InputError, match="'animal' may be the class"):
        load_table(tmp_path, format_animal_table(["cat", "dog", "cat"]))


def test_names_classes_by_id_without_consistent_name_column(tmp_path, caplog):
    for header in ("class,name", "defect_type,note"):
        train = load_table(tmp_path, f"file,x1,y1,x2,y2,{header}\na.jpg,1,2,3,4,7,cat\na.jpg,1,2,3,4,7,dog")

        assert [name for name, *_ in get_labels(train)["a.jpg"]] == ["7", "7"]
    assert "'name' does not map one to one" in caplog.text


def test_matches_numeric_ids_to_zero_padded_stems(tmp_path):
    for stem in ("000001", "000020", "3", "03"):
        write_image(tmp_path / "images" / f"{stem}.jpg")
    rows = "".join(f"{image_id},cat,10.5,30,40.5,45\n" for image_id in ("1", "20.0", "3"))

    assert set(get_labels(load_table(tmp_path, f"{HEADER}\n{rows}"))) == {"000001.jpg", "000020.jpg", "3.jpg"}
    write_image(tmp_path / "images" / "01.jpg")
    with pytest.raises(InputError, match="not found: 1"):
        load_detection_dataset(tmp_path)


def test_resolves_images_in_sibling_directory(tmp_path):
    write_image(tmp_path / "images" / "a.jpg")
    file = write_file(tmp_path / "data" / "train_labels.csv", f"{HEADER}\na.jpg,cat,10.5,30,40.5,45")

    assert get_labels(load_detection_dataset(file)["train"]) == {"a.jpg": [CAT]}
