from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation
from cascade_hqp.data.assembly import build_datasets
from cascade_hqp.data.schema import find_model_labelled_rows, get_column
from cascade_hqp.data.splits import combine
from tests.support.files import write_image


def build_dataset(samples):
    return build_datasets({"train": AnnotationSet("test", samples, {"cat": 0}, "xyxy")}, None)["train"]


def test_writes_optional_columns_only_if_set(tmp_path):
    paths = [write_image(tmp_path / f"{index}.jpg") for index in range(4)]
    pseudo_label = BoxAnnotation([1, 2, 30, 40], "cat", score=0.5)
    frames = build_dataset(
        [
            ImageAnnotation(paths[0], [], is_model_labelled=False, group="clip"),
            ImageAnnotation(paths[1], [], is_model_labelled=True, group="clip"),
            ImageAnnotation(paths[2], [pseudo_label]),
        ]
    )
    plain = build_dataset([ImageAnnotation(paths[3], [])])

    combined = combine([plain, frames])

    assert not {"group", "is_model_labelled"} & set(plain.column_names)
    assert get_column(combined, "group") == [None, "clip", "clip", None]
    assert find_model_labelled_rows(combined).tolist() == [False, False, True, True]
