import io
import re
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cascade_hqp import Detector, InputError
from cascade_hqp.structures.masks import Masks
from tests.support.scenes import SQUARES, ColorDetector, create_scene, save_scene
from tests.support.videos import write_video

DOCS = Path(__file__).parents[2] / "docs" / "detector.md"


def collect_predictions(source, **options):
    return list(ColorDetector().predict(source, **options))


def test_prediction_exposes_thresholded_detections():
    (prediction,) = collect_predictions(save_scene(Path("photo.png"), "red", "lime", "blue"))

    assert prediction.names == ["red", "lime"]
    assert prediction.boxes_xyxy.tolist() == [list(SQUARES["red"]), list(SQUARES["lime"])]
    assert (prediction.counts(), prediction.counts()["blue"]) == ({"red": 1, "lime": 1}, 0)
    assert [crop.getcolors() for crop in prediction.crops()] == [[(1600, (255, 0, 0))], [(1600, (0, 255, 0))]]
    assert repr(prediction) == "<Prediction photo.png: 1 red, 1 lime>"
    assert prediction[prediction.scores < 0.8].names == prediction[1].names == ["lime"]
    assert collect_predictions("photo.png", threshold=0)[0].names == ["red", "lime", "blue"]


def test_plot_draws_on_copy_and_matches_notebook_output():
    image = create_scene("red")
    (prediction,) = collect_predictions(image)

    drawn = prediction.plot()

    assert drawn.getpixel((16, 50)) != image.getpixel((16, 50)) == (255, 0, 0)
    assert Image.open(io.BytesIO(prediction._repr_png_())).tobytes() == drawn.tobytes()


def test_empty_prediction_supports_all_methods():
    (prediction,) = collect_predictions(create_scene())

    assert (prediction.names, prediction.crops(), prediction.counts(), len(prediction.to_supervision())) == (
        [],
        [],
        {},
        0,
    )
    assert prediction.plot().tobytes() == create_scene().tobytes()
    assert repr(prediction) == "<Prediction image: nothing>"


def test_crops_have_full_resolution():
    image = Image.new("RGB", (4200, 100))
    image.paste("red", (4000, 20, 4060, 80))
    image.save("wide.png")

    (prediction,) = collect_predictions("wide.png")

    assert prediction.loaded_image.image.width == 2100
    assert [crop.getcolors() for crop in prediction.crops()] == [[(3600, (255, 0, 0))]]


def test_predict_preserves_order_of_mixed_sources():
    save_scene(Path("directory/a.png"), "red")
    write_video("directory/b.mp4", [create_scene("red"), create_scene("red"), create_scene("lime")])
    batch = np.stack([create_scene("lime"), create_scene()])
    tensor = torch.from_numpy(np.array(create_scene("red"))).permute(2, 0, 1)

    predictions = collect_predictions(
        ["directory", batch, tensor, Path("directory/a.png").read_bytes()], stride=2, batch_size=3
    )

    assert [(x.path and x.path.name, x.frame and x.frame.index, x.names) for x in predictions] == [
        ("a.png", None, ["red"]),
        ("b.mp4", 0, ["red"]),
        ("b.mp4", 2, ["lime"]),
        (None, None, ["lime"]),
        (None, None, []),
        (None, None, ["red"]),
        (None, None, ["red"]),
    ]


def test_predict_bounds_prefetching():
    counter = count()
    camera = (create_scene("red") for _ in counter)

    assert len(list(islice(ColorDetector().predict(camera, batch_size=1), 3))) == 3
    assert next(counter) <= 5


def test_predict_raises_or_skips_unreadable_file_in_order():
    Path("broken.png").write_text("no image")
    sources, errors = [create_scene("red"), "broken.png", "missing.png", create_scene("lime")], []
    stream = ColorDetector().predict(sources)

    assert next(stream).names == ["red"]
    with pytest.raises(InputError, match=r"broken\.png"):
        next(stream)
    assert [x.names for x in collect_predictions(sources, on_error=errors.append)] == [["red"], ["lime"]]
    assert "missing.png does not exist" in str(errors[1])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (create_scene(), {"threshold": 50}, "from 0 to 1"),
        (create_scene(), {"batch_size": 0}, "at least 1"),
        (0, {}, "not an image"),
        (None, {}, "not an image"),
    ],
)
def test_predict_rejects_invalid_argument(source, options, message):
    with pytest.raises(InputError, match=message):
        collect_predictions(source, **options)


@pytest.mark.parametrize("name", ["directory", "clip.mp4"])
def test_call_rejects_directory_and_video(name):
    Path("directory").mkdir()
    with pytest.raises(InputError, match=r"detector\.predict"):
        ColorDetector()(name)


def test_to_supervision_converts_boxes_names_and_masks(monkeypatch):
    def fill_boxes(image, boxes_xyxy, *_):
        crops = [(np.ones((40, 40), bool), box[:2]) for box in boxes_xyxy.int().tolist()]
        return Masks.from_crops((image.width, image.height), crops)

    monkeypatch.setattr("cascade_hqp.detector.masks.segment_boxes", fill_boxes)
    (prediction,) = collect_predictions(create_scene("red", "lime", "blue"), masks=True)

    converted = prediction[1:].to_supervision()

    assert len(prediction.masks) == 2
    assert (converted.xyxy.tolist(), converted.class_id.tolist()) == ([list(SQUARES["lime"])], [1])
    assert (converted["class_name"].tolist(), converted.confidence.tolist()) == (
        ["lime"],
        [pytest.approx(0.6)],
    )
    assert np.array_equal(converted.mask[0], np.asarray(create_scene("lime"))[..., 1] > 0)


def test_documented_tracking_example_counts_line_crossings(monkeypatch):
    frames = [Image.new("RGB", (320, 240)) for _ in range(60)]
    for index, frame in enumerate(frames):
        top = 20 + 6 * (index % 30)  # One red square comes down, and after it another in the next lane.
        left = 40 if index < 30 else 120
        frame.paste("red", (left, top, left + 40, top + 40))
        frame.paste("lime", (240, 30, 280, 70))  # This one is parked.
    write_video("traffic.mp4", frames)
    (example,) = (
        x for x in re.findall(r"```python\n(.*?)```", DOCS.read_text("utf-8"), re.S) if "trackers" in x
    )
    monkeypatch.setattr(Detector, "from_pretrained", lambda *_: ColorDetector(["car", "bus", "bicycle"]))

    names = {}
    exec(example, names)

    assert (names["line"].in_count, names["line"].out_count) in [(2, 0), (0, 2)]
    assert len(names["track_ids"]) == 3
