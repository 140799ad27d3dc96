from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageChops

from cascade_hqp.report.gallery import OverlayBox, position_labels


def create_boxes(corners, size):
    return [OverlayBox([x, y, x + size, y + size], "cat", 0.5, (0, 0, 0)) for x, y in corners]


def test_label_is_above_isolated_box():
    (label,) = position_labels(create_boxes([(100, 100)], 50), (1000, 750), 40)

    assert (label.text, label.xyxy[0], label.xyxy[1], label.xyxy[3]) == ("cat 0.50", 100, 60, 100)


@given(st.lists(st.tuples(st.integers(0, 360), st.integers(0, 260)), max_size=30))
def test_label_covers_at_most_5_percent_of_object_and_no_label(corners):
    boxes = create_boxes(corners, 40)
    covered = Image.new("1", (400, 300))

    for label in position_labels(boxes, covered.size, 20):
        label_mask = Image.new("1", covered.size)
        label_mask.paste(1, [int(value) for value in label.xyxy])
        assert not ImageChops.logical_and(covered, label_mask).getbbox()
        assert all(1600 - label_mask.crop(box.xyxy).histogram()[0] <= 80 for box in boxes)
        covered = ImageChops.logical_or(covered, label_mask)
