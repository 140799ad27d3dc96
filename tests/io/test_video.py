from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.sources import is_video
from cascade_hqp.io.video import open_video_writer, read_frames
from tests.support.scenes import create_scene
from tests.support.videos import create_noise_frames, write_video


def list_frames(path):
    return [image for _, image in read_frames(Path(path))]


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.flv", "a.avi", "a.mkv", "a.nut", "a.h264"])
def test_reads_container_regardless_of_suffix(name):
    path = write_video(name, create_noise_frames(3))

    assert [time.seconds for time, _ in read_frames(path)] == pytest.approx([0, 0.1, 0.2])
    assert is_video(path.rename("recording.001"))


def test_excludes_text_and_still_images():
    Path("notes.txt").write_text("0 0.5 0.5 0.1 0.1\n" * 500)
    create_scene("red").save("photo", "JPEG")

    assert not any(is_video(Path(name)) for name in ("notes.txt", "photo", "missing"))


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.flv", "a.mp4"])
def test_yields_frames_before_truncation_error(name):
    path = write_video(name, create_noise_frames(40))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = []

    with pytest.raises(InputError, match=rf"{name} is cut short: it ends after .* of 4\.\d s"):
        frames.extend(read_frames(path))

    assert 10 < len(frames) < 21


def test_accepts_audio_longer_than_video():
    with av.open("a.mkv", "w") as container:
        video = container.add_stream("libx264", 10, width=32, height=32)
        audio = container.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.int16), layout="mono")
        silence.sample_rate = 8000
        container.mux(video.encode(av.VideoFrame.from_image(create_noise_frames(1)[0])) + video.encode())
        container.mux(audio.encode(silence) + audio.encode())

    assert len(list_frames("a.mkv")) == 1


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_applies_display_matrix(degrees, mirror):
    stored = create_scene("red")
    write_video("a.mp4", [stored], lambda stream: stream.set_display_rotation(degrees, hflip=mirror))
    displayed = stored.rotate(degrees, expand=True)  # FFmpeg turns anticlockwise, and then flips.

    (image,) = list_frames("a.mp4")

    np.testing.assert_array_equal(
        np.asarray(image) > 128, np.asarray(ImageOps.mirror(displayed) if mirror else displayed) > 128
    )


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_applies_sample_aspect_ratio(name):
    def set_pixel_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    (image,) = list_frames(write_video(name, [create_scene("red")], set_pixel_aspect))

    assert image.size == (256, 96)
    assert image.getchannel("R").point(lambda value: value > 128).getbbox() == (32, 16, 112, 56)


def test_applies_bt709_color_matrix():
    with av.open("hd.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, {"crf": "1"}, width=64, height=64)
        stream.codec_context.colorspace = 1  # BT.709, in which red has these Y, U and V.
        planes = np.repeat(np.uint8([63, 102, 240]), [64 * 64, 32 * 32, 32 * 32]).reshape(96, 64)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")) + stream.encode())

    assert list_frames("hd.mp4")[0].getpixel((32, 32)) == pytest.approx((255, 0, 0), abs=4)


def test_stretches_16_bit_gray_video():
    pixels = np.full((32, 32), 7400, np.uint16)
    pixels[8:16, 8:16] = 7560
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=32, height=32, pix_fmt="gray16le")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray16le")) + stream.encode())

    assert sorted(list_frames("a.mkv")[0].getcolors()) == [(64, (255, 255, 255)), (960, (0, 0, 0))]


def test_finalizes_video_on_interrupt():
    def write_two_frames():
        with open_video_writer(Path("a.mp4"), (32, 32), Fraction(10)) as write:
            write(Image.new("RGB", (32, 32)), 0)
            write(Image.new("RGB", (32, 32)), 0.1)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_two_frames()

    assert len(list_frames("a.mp4")) == 2


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.avif"])
def test_reads_animation_timestamps(name):
    first, *rest = (Image.new("RGB", (16, 16), color) for color in ("red", "lime", "blue"))
    first.save(name, save_all=True, append_images=rest, duration=[100, 300, 50])
    first.save(f"still-{name}")

    frames = list(read_frames(Path(name), stride=2))

    assert is_video(Path(name))
    assert not is_video(Path(f"still-{name}"))
    assert [(time.index, time.seconds) for time, _ in frames] == [(0, 0), (2, 0.4)]
    assert frames[1][1].getpixel((8, 8)) == pytest.approx((0, 0, 255), abs=4)


def test_ignores_mpo_preview():
    create_scene("red").save("a.jpg", "MPO", save_all=True, append_images=[create_scene("blue")])

    assert not is_video(Path("a.jpg"))
