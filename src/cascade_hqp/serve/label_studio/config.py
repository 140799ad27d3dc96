"""Maps a detector's classes to the labels of a project's labelling configuration, which is XML."""

from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.classes import match_classes
from cascade_hqp.data.problems import format_truncated_list

_MAX_LISTED_NAMES = 20


@dataclass(frozen=True)
class BoxControl:
    """A `<RectangleLabels>` tag, or a `<Labels>` tag with a `<Rectangle>` on the same image.

    Attributes:
        rectangle_name: The name of the separate `<Rectangle>` tag, or None for `<RectangleLabels>`.
        image_name: The name of the `<Image>` tag.
        data_key: The key of the image's URL in a task's `data`.
        labels: For each class name that has a label, the value that Label Studio stores.
    """

    name: str
    rectangle_name: str | None
    image_name: str
    data_key: str
    labels: dict[str, str]


def parse_box_controls(label_config: str, class_names: Sequence[str]) -> list[BoxControl]:
    """Return the controls that have a label for any of `class_names`.

    Raises:
        InputError: If `label_config` is not XML, or has no such control.
    """
    root = _parse_xml(label_config)
    data_keys = {tag.get("name"): tag.get("value", "") for tag in root.iter("image")}
    rectangle_names = {tag.get("toname"): tag.get("name") for tag in root.iter("rectangle")}
    tags = list(root.iter("rectanglelabels"))
    tags += [tag for tag in root.iter("labels") if tag.get("toname") in rectangle_names]
    tags = [tag for tag in tags if data_keys.get(tag.get("toname"), "").startswith("$")]
    if not tags:
        raise InputError(
            'The labelling configuration needs a <RectangleLabels> tag whose toName names an <Image value="$...">.'
        )
    controls = []
    for tag in tags:
        image_name = tag.get("toname", "")
        labels = _match_labels(list(tag.iter("label")), class_names)
        rectangle_name = rectangle_names[image_name] if tag.tag == "labels" else None
        if labels:
            data_key = data_keys[image_name].removeprefix("$")
            controls.append(BoxControl(tag.get("name", ""), rectangle_name, image_name, data_key, labels))
    if not controls:
        label_values = [label.get("value") for tag in tags for label in tag.iter("label")]
        raise InputError(
            f"None of the project's labels ({format_truncated_list(label_values, limit=_MAX_LISTED_NAMES)}) "
            f"matches a class of the model ({format_truncated_list(class_names, limit=_MAX_LISTED_NAMES)}). "
            'Rename a label, or list its classes: <Label value="Vehicle" predicted_values="car,bus"/>.'
        )
    return controls


def _parse_xml(label_config: str) -> Element:
    """Return the root, with tag and attribute names in lower case: Label Studio's editor ignores their case."""
    try:
        root = ElementTree.fromstring(label_config.strip())
    except (ElementTree.ParseError, DefusedXmlException) as error:
        raise InputError(f"The labelling configuration is not valid XML: {error}.") from error
    for tag in root.iter():
        tag.tag = tag.tag.lower()
        tag.attrib = {name.lower(): value for name, value in tag.attrib.items()}
    return root


def _match_labels(label_tags: Sequence[Element], class_names: Sequence[str]) -> dict[str, str]:
    """Match classes by a label's `predicted_values`, else by its `value`. Label Studio stores its `alias`."""
    label_tags = [tag for tag in label_tags if tag.get("value") or tag.get("alias")]
    stored_values = [tag.get("alias") or tag.get("value", "") for tag in label_tags]
    labels = {}
    label_indices = match_classes(
        class_names, [tag.get("value") or tag.get("alias", "") for tag in label_tags]
    )
    for class_name, label_index in zip(class_names, label_indices, strict=True):
        if label_index is not None:
            labels[class_name] = stored_values[label_index]
    for tag, stored_value in zip(label_tags, stored_values, strict=True):
        predicted_values = [
            name.strip() for name in tag.get("predicted_values", "").split(",") if name.strip()
        ]
        for class_index in match_classes(predicted_values, class_names):
            if class_index is not None:
                labels[class_names[class_index]] = stored_value
    return labels
