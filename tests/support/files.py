"""Small datasets, written the way other tools write them."""

import json

from PIL import Image

from cascade_hqp.data.schema import class_names, iterate_undecoded_rows

WIDTH, HEIGHT = 100, 50


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_image(path, size=(WIDTH, HEIGHT), orientation=None, color="red"):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if orientation:
        exif[274] = orientation
    Image.new("RGB", size, color).save(path, exif=exif)
    return path


def format_voc_object(name="cat", corners=(10, 20, 40, 45), inner_xml=""):
    box = "".join(
        f"<{tag}>{value}</{tag}>"
        for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    return f"<object>{inner_xml}<name>{name}</name><bndbox>{box}</bndbox></object>\n"


def format_voc_xml(*objects, filename="a.jpg", size=(WIDTH, HEIGHT)):
    head = f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n{head}\n{''.join(objects)}</annotation>\n"


def format_coco_json(boxes, categories, size=(WIDTH, HEIGHT)):
    """`boxes` maps each file name to `(category id, xywh)` pairs, and `categories` maps ids to names."""
    images = [
        {"id": 10 * number, "file_name": name, "width": size[0], "height": size[1]}
        for number, name in enumerate(boxes, 1)
    ]
    annotations = [
        {"id": 0, "image_id": image["id"], "category_id": category, "bbox": list(bbox)}
        for image in images
        for category, bbox in boxes[image["file_name"]]
    ]
    category_entries = [{"id": id_, "name": name} for id_, name in categories.items()]
    return json.dumps(
        {"images": images, "annotations": annotations, "categories": category_entries}, ensure_ascii=False
    )


def get_labels(dataset):
    """Return `{file name: [(class name, x, y, width, height), ...]}`."""
    names = class_names(dataset)
    return {
        row["file_name"]: [
            (names[category], *(round(value, 2) for value in bbox))
            for category, bbox in zip(row["objects"]["category"], row["objects"]["bbox"], strict=True)
        ]
        for row in iterate_undecoded_rows(dataset)
    }


def get_labels_by_split(splits):
    return {split: get_labels(dataset) for split, dataset in splits.items()}
