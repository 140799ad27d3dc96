import io
import struct
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from cascade_hqp.io.color import HLG_TRANSFER, PQ_TRANSFER
from cascade_hqp.io.images import compute_pixel_digest, load_image, load_reduced_image
from cascade_hqp.io.video import read_frames

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def make_swapped_profile():
    """Return sRGB with its red and blue primaries exchanged, so applying it reverses the channel order."""
    profile = bytearray(SRGB_PROFILE)
    red_offset, blue_offset = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    struct.pack_into("4s", profile, red_offset, b"bXYZ")
    struct.pack_into("4s", profile, blue_offset, b"rXYZ")
    return bytes(profile)


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "WEBP", "HEIF"])
def test_applies_icc_profile_once_without_changing_digest(image_format):
    image = Image.new("RGB", (16, 16), (200, 100, 30))
    data = encode_image(image, image_format, icc_profile=make_swapped_profile())

    for loaded in (load_image(data), load_reduced_image(data).image, load_image(load_image(data))):
        assert loaded.getpixel((8, 8)) == pytest.approx((30, 100, 200), abs=3)
    assert compute_pixel_digest(data) == compute_pixel_digest(encode_image(image, image_format))


def test_preserves_alpha_with_icc_profile():
    data = encode_image(
        Image.new("RGBA", (2, 2), (200, 100, 30, 51)), "PNG", icc_profile=make_swapped_profile()
    )

    assert load_image(data, keep_alpha=True).getpixel((0, 0)) == pytest.approx((30, 100, 200, 51), abs=1)


@pytest.mark.parametrize(
    "profile", [SRGB_PROFILE, SRGB_PROFILE[:200], b"invalid"], ids=["srgb", "cut", "text"]
)
def test_ignores_srgb_and_invalid_profiles(profile):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    data = encode_image(Image.fromarray(pixels), "PNG", icc_profile=profile)

    np.testing.assert_array_equal(load_image(data), pixels)


def write_hdr_video(signal, transfer):
    """Write one uniform 10-bit BT.2020 frame whose R'G'B' values are `signal`."""
    luma = np.dot(signal, [0.2627, 0.6780, 0.0593])
    codes = [
        64 + 876 * luma,
        512 + 896 * (signal[2] - luma) / 1.8814,
        512 + 896 * (signal[0] - luma) / 1.4746,
    ]
    frame = av.VideoFrame(32, 32, "yuv420p10le")
    for plane, code in zip(frame.planes, np.round(codes), strict=True):
        plane.update(np.full(plane.buffer_size // 2, code, "<u2").tobytes())
    with av.open("hdr.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, {"qp": "0"}, width=32, height=32, pix_fmt="yuv420p10le")
        encoder = stream.codec_context
        encoder.color_trc, encoder.color_primaries, encoder.colorspace = transfer, 9, 9
        container.mux(stream.encode(frame) + stream.encode())
    return Path("hdr.mp4")


def encode_pq(nits):
    power = (np.asarray(nits) / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


# ITU-R BT.2408: a gray card is 26 nits at 38% of either signal, and reference white is 203 nits at 75% HLG or
# 58% PQ. In sRGB, 26 / 203 is 100, and white is compressed to 0.753, which is 225.
@pytest.mark.parametrize(
    ("transfer", "signal", "expected"),
    [
        (HLG_TRANSFER, 0.38, 100),
        (HLG_TRANSFER, 0.75, 225),
        (HLG_TRANSFER, 1, 255),
        (PQ_TRANSFER, 0, 0),
        (PQ_TRANSFER, 0.38, 100),
        (PQ_TRANSFER, 0.58, 225),
        (PQ_TRANSFER, 0.9, 255),
    ],
)
def test_tone_maps_hdr_reference_levels(transfer, signal, expected):
    ((_, image),) = read_frames(write_hdr_video([signal] * 3, transfer))

    assert image.getpixel((16, 16)) == pytest.approx((expected,) * 3, abs=4)


def test_converts_bt2020_primaries():
    bt709_to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    light = ((np.array([180, 90, 60]) / 255 + 0.055) / 1.055) ** 2.4

    ((_, image),) = read_frames(write_hdr_video(encode_pq(203 * (bt709_to_bt2020 @ light)), PQ_TRANSFER))

    assert image.getpixel((16, 16)) == pytest.approx((180, 90, 60), abs=5)


def test_tone_maps_pq_heif():
    nclx = {"color_primaries": 9, "transfer_characteristics": PQ_TRANSFER, "matrix_coefficients": 9}
    data = encode_image(Image.new("RGB", (16, 16), (148, 148, 148)), "HEIF", quality=95, **nclx)

    assert load_image(data).getpixel((8, 8)) == pytest.approx((225, 225, 225), abs=4)
