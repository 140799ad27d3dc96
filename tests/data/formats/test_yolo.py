import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import NO_LABEL_FILE
from cascade_hqp.data.classes import category_ids
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import class_names
from tests.support.files import get_labels, get_labels_by_split, write_file, write_image

LINE = "1 0.25 0.65 0.3 0.5\n"
DOG = ("dog", 10, 20, 30, 25)


def write_roboflow_dataset(root, config, line=LINE):
    for split in ("train", "valid"):
        write_image(root / split / "images" / "a.jpg")
        write_file(root / split / "labels" / "a.txt", line if split == "train" else "")
    return write_file(root / "data.yaml", config)


@pytest.mark.parametrize("names", ["[cat, dog]", "\n  1: dog\n  0: cat", "{'0': cat, '1': dog}"])
@pytest.mark.parametrize(
    "paths",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        "train: /home/someone/set/train/images\nval: C:\\data\\set\\valid\\images\ntest:",
        "path: ../datasets/elsewhere\ntrain: [train/images]\nval: valid",
        "nc: 2",
    ],
)
def test_resolves_paths_relative_to_config(tmp_path, names, paths):
    write_image(tmp_path / "train" / "images" / "decoy.jpg")
    write_roboflow_dataset(tmp_path / "set", f"{paths}\nnames: {names}\n")

    dataset = load_detection_dataset(tmp_path / "set")

    assert get_labels_by_split(dataset) == {
        "train": {"train/images/a.jpg": [DOG]},
        "validation": {"valid/images/a.jpg": []},
    }


def test_reports_candidate_paths_for_missing_directory(tmp_path):
    write_image(tmp_path / "images" / "a.jpg")
    config = write_file(tmp_path / "data.yaml", "train: images\nval: /x/valid/images\nnames: [cat]")

    with pytest.raises(InputError, match=rf"Tried /x/valid/images, .*{tmp_path}/valid/images"):
        load_detection_dataset(config)


def test_keeps_unlabelled_images_and_converts_polygons(tmp_path):
    for name in ("a.jpg", "a.PNG", "empty.jpg", "none.jpg", "polygon.jpg", "sub/a.jpg"):
        write_image(tmp_path / "images" / "train" / name)
    texts = {"a.TXT": "\ufeff\r\n1.0\t0.25 0.65  0.3 0.5 0.9\r\n", "empty.txt": "", "._a.txt": "\0"}
    for name, text in {**texts, "polygon.txt": "1 0.1 0.4 0.4 0.5 0.2 0.9"}.items():
        write_file(tmp_path / "labels" / "train" / name, text)
    write_file(tmp_path / "data.yaml", "train: images/train\nnames: [cat, dog]")

    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {
        **{name: [DOG] for name in ("a.jpg", "a.PNG", "polygon.jpg")},
        **{name: [] for name in ("empty.jpg", "none.jpg", "sub/a.jpg")},
    }


def test_resolves_darknet_lists_with_foreign_paths(tmp_path):
    for name in "ab":
        write_image(tmp_path / "images" / f"{name}.jpg")
    write_file(tmp_path / "yolo/obj_train_data/b.txt", LINE)
    write_file(tmp_path / "yolo/obj.data", "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\n")
    write_file(tmp_path / "yolo/obj.names", "cat\ndog\n\n")
    write_file(tmp_path / "yolo/train.txt", "data/obj_train_data/b.jpg\ndata/obj_train_data/a.jpg\n")

    for source in (tmp_path, tmp_path / "yolo", tmp_path / "yolo/obj.data"):
        assert list(get_labels(load_detection_dataset(source)["train"]).items()) == [
            ("b.jpg", [DOG]),
            ("a.jpg", []),
        ]


def test_reads_labelimg_directory_with_optional_class_list(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", LINE)
    unnamed = load_detection_dataset(tmp_path)["train"]
    write_file(tmp_path / "classes.txt", "cat\r\ndog\r\n")

    assert (class_names(unnamed), category_ids(unnamed)) == (["1"], [1])
    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {"a.jpg": [DOG]}


def test_reads_yaml_class_names_as_strings(tmp_path):
    write_roboflow_dataset(tmp_path, "names: [no, 007, 1.10, null, 猫]")

    assert class_names(load_detection_dataset(tmp_path)["train"]) == ["no", "007", "1.10", "null", "猫"]


@pytest.mark.parametrize(
    ("config", "keypoints"),
    [
        ("kpt_shape: [2, 3]", "0.1 0.1 2 0.9 0.9 2"),
        ("", "0.2 0.5 2 0 0 0"),
        ("", "0.2 0.5 1"),
        ("kpt_shape: [2, 2]", "0.1 0.1 0.9 0.9"),
    ],
)
def test_ignores_keypoints(tmp_path, config, keypoints):
    write_roboflow_dataset(tmp_path, f"names: [cat, dog]\n{config}", f"{LINE.strip()} {keypoints}")

    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {"train/images/a.jpg": [DOG]}


@pytest.mark.parametrize(
    ("numbers", "box"),
    [
        ("0.7 0.5 0.4 0.6 0.6 0.3 0.8 0.7", (50, 10, 40, 30)),
        ("0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6", (40, 20, 20, 10)),
    ],
)
def test_distinguishes_keypoints_from_polygon_vertices(tmp_path, numbers, box):
    write_roboflow_dataset(tmp_path, "names: [cat, dog]", f"1 {numbers}")

    assert list(get_labels(load_detection_dataset(tmp_path)["train"]).values()) == [[("dog", *box)]]


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("a.jpg", "1a2b3c4d-a"),
        ("1a2b3c4d-a.jpg", "a"),
        ("my a (1).jpg", "1a2b3c4d__my_a_1"),
        ("a.jpg", "a.jpg"),
    ],
)
def test_reads_label_studio_export_with_renamed_files(tmp_path, caplog, image, label):
    write_image(tmp_path / "images" / image)
    write_file(tmp_path / "labels" / f"{label}.txt", LINE)
    write_file(tmp_path / "classes.txt", "cat\ndog\n")
    write_file(tmp_path / "notes.json", '{"categories": [{"id": 0, "name": "cat"}], "info": {}}')

    assert get_labels_by_split(load_detection_dataset(tmp_path)) == {"train": {image: [DOG]}}
    assert not caplog.records


def test_matches_upload_prefix_exactly(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(write_image(tmp_path / "1a2b3c4d-a.jpg").with_suffix(".txt"), LINE)
    write_file(tmp_path / "classes.txt", "cat\ndog")

    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {"1a2b3c4d-a.jpg": [DOG], "a.jpg": []}


def test_reports_unmatched_file_names(tmp_path):
    write_image(tmp_path / "images" / "a.jpg")
    write_file(tmp_path / "labels" / "20240101-a.txt", LINE)

    with pytest.raises(InputError, match=r"20240101-a.txt.*a.jpg"):
        load_detection_dataset(tmp_path)


def test_reports_files_missing_from_darknet_list(tmp_path, caplog):
    for name in "abc":
        write_image(tmp_path / "obj" / f"{name}.jpg")
    for name in "abcd":
        write_file(tmp_path / "obj" / f"{name}.txt", LINE)
    write_file(tmp_path / "train.txt", "obj/a.jpg")

    assert list(get_labels(load_detection_dataset(tmp_path)["train"])) == ["a.jpg"]
    assert "3 label files" in caplog.text
    assert "2 images" in caplog.text


@pytest.mark.parametrize("color", ["red", "blue"])
def test_prefers_listed_image_with_label_file(tmp_path, color):
    for name in "abc":
        write_image(tmp_path / "obj" / f"{name}.jpg")
        write_file(tmp_path / "obj" / f"{name}.txt", LINE)
    write_image(tmp_path / "test" / "b.jpg", color=color)
    write_file(tmp_path / "classes.txt", "cat\ndog")
    write_file(tmp_path / "train.txt", "/content/set/train/a.jpg")
    write_file(tmp_path / "test.txt", "/content/set/test/b.jpg\n/content/set/test/c.jpg")

    expected = {"train": {"a.jpg": [DOG]}, "test": {"b.jpg": [DOG], "c.jpg": [DOG]}}
    assert get_labels_by_split(load_detection_dataset(tmp_path)) == expected


@pytest.mark.parametrize(
    "paths", ["path: {}\ntrain: train/images", "train: {}/train/images", "train: {}/train.txt"]
)
def test_prefers_copied_dataset_to_original_paths(tmp_path, paths):
    for name, line in (("original", "0 0.5 0.5 0.1 0.1"), ("copy", LINE)):
        write_roboflow_dataset(
            tmp_path / name, paths.format(tmp_path / "original") + "\nnames: [cat, dog]", line
        )
        write_file(tmp_path / name / "train.txt", str(tmp_path / "original/train/images/a.jpg"))

    assert get_labels_by_split(load_detection_dataset(tmp_path / "copy")) == {"train": {"a.jpg": [DOG]}}


@pytest.mark.parametrize(
    ("text", "id_"),
    [("cat\n\ndog\n", 2), ("cat\rdog\r", 1), ("0: cat\n1: dog", 1), ("cat\r\ndog\r\n\r\n", 1)],
)
def test_assigns_class_ids_by_line_index(tmp_path, text, id_):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", f"{id_}{LINE[1:]}")
    write_file(tmp_path / "classes.txt", text)

    train = load_detection_dataset(tmp_path)["train"]

    assert (get_labels(train), category_ids(train)) == ({"a.jpg": [DOG]}, [0, id_])


def test_rejects_class_id_of_blank_line(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", LINE)
    write_file(tmp_path / "classes.txt", "cat\n\ndog")

    with pytest.raises(InputError, match="line 2 there is blank"):
        load_detection_dataset(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "class id 2"),
        ("-1 0.5 0.5 0.1 0.1", "0 or more"),
        ("0 0.5 0.5 0.1", "got 3 numbers"),
        ("0 0.5 0.5 0.1 wide", "numbers such as"),
        ("0 25 32 30 25", "fractions"),
    ],
)
def test_reports_file_and_line(tmp_path, line, message):
    write_roboflow_dataset(tmp_path, "names: [cat, dog]", f"{LINE}\n{line}")

    with pytest.raises(InputError, match=rf"a.txt:3: .*{message}"):
        load_detection_dataset(tmp_path)


def test_distinguishes_missing_from_empty_label_file(tmp_path):
    for stem in ("empty", "labelled", "missing"):
        write_image(tmp_path / f"{stem}.jpg")
    write_file(tmp_path / "empty.txt", "")
    write_file(tmp_path / "labelled.txt", LINE)

    assert load_detection_dataset(tmp_path)["train"]["label_problems"][:] == [[], [], [NO_LABEL_FILE]]


def test_drops_val_entry_that_repeats_train(tmp_path):
    write_image(tmp_path / "images" / "a.jpg")
    write_file(tmp_path / "labels" / "a.txt", LINE)
    write_file(tmp_path / "data.yaml", "train: images\nval: images\nnames: [cat, dog]")

    assert get_labels_by_split(load_detection_dataset(tmp_path)) == {"train": {"a.jpg": [DOG]}}


def test_reads_scores_file(tmp_path):
    for stem in "ab":
        write_file(write_image(tmp_path / f"{stem}.jpg").with_suffix(".txt"), LINE)
    write_file(tmp_path / "a.scores", "0.5\n")

    assert [row["score"] for row in load_detection_dataset(tmp_path)["train"]["objects"]] == [[0.5], [1.0]]
    write_file(tmp_path / "a.txt", LINE * 2)
    with pytest.raises(InputError, match=r"a.scores has 1 scores for 2 boxes"):
        load_detection_dataset(tmp_path)
