"""`predict` on sources that reuse one buffer for every frame."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cascade_hqp import Detector
from cascade_hqp.io import caches
from tests.support.scenes import ColorDetector, create_scene
from tests.support.tiny import create_noise_image, save_tiny_checkpoint
from tests.support.videos import create_noise_frames, write_video

COLORS = ["red", "lime", "lime", "red", "lime"] * 4


def refill_array():
    buffer = np.array(create_scene())
    for color in COLORS:
        buffer[:] = create_scene(color)
        yield buffer


def refill_image():
    buffer = create_scene()
    for color in COLORS:
        buffer.paste(create_scene(color))
        yield buffer


def rewrite_file():
    for color in COLORS:
        create_scene(color).save("frame.png")
        yield "frame.png"


def close_files():
    for name in rewrite_file():
        with Image.open(name) as image:
            yield image


SOURCES = {
    "array": refill_array,
    "batch": lambda: (frame[None] for frame in refill_array()),
    "tensor": lambda: (torch.from_numpy(frame).permute(2, 0, 1) for frame in refill_array()),
    "image": refill_image,
    "file": rewrite_file,
    "closed file": close_files,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_predict_copies_reused_frame_buffer(kind):
    predictions = list(ColorDetector().predict(SOURCES[kind]()))

    assert [prediction.names for prediction in predictions] == [[color] for color in COLORS]
    assert [x.image.tobytes() for x in predictions] == [create_scene(color).tobytes() for color in COLORS]


def test_predict_applies_orientation_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    create_scene("red").save("rotated.png", exif=exif)

    from_image, from_path = ColorDetector().predict([Image.open("rotated.png"), "rotated.png"])

    assert from_image.image.size == (96, 128)
    assert from_image.image.tobytes() == from_path.image.tobytes()


def test_proposal_cache_stores_only_image_files(tmp_path, monkeypatch):
    monkeypatch.setenv("CASCADE_HQP_CACHE", str(tmp_path / "cache"))
    detector = Detector.from_pretrained(save_tiny_checkpoint(tmp_path / "model"))

    assert len(list(detector.predict(write_video("clip.mp4", create_noise_frames(2))))) == 2
    assert len(list(detector.predict(iter(create_noise_frames(2))))) == 2
    assert caches.get_cache_usage("proposals")[0] == 0

    create_noise_image(40, 30).save("image.png")
    list(detector.predict(Path("image.png")))
    assert caches.get_cache_usage("proposals")[0] == 1
