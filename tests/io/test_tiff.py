import io
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.images import check_image, load_image, load_reduced_image, read_image_size
from cascade_hqp.io.sources import is_video
from cascade_hqp.io.video import read_frames

GEOTIFF_TAG = (34735, "H", 4, (1, 1, 0, 0))


def make_bands(background, square, dtype=np.uint8):
    bands = np.full((32, 48, len(background)), background, dtype)
    bands[8:20, 8:20] = square
    return bands


RGB = make_bands((40, 110, 50), (220, 30, 30))
NEAR_INFRARED = make_bands([180], [40])


def encode_tiff(samples, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, samples, **options)
    return stream.getvalue()


def sample_pixels(source):
    image = load_image(source)
    return image.getpixel((2, 2)), image.getpixel((12, 12))


@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize(("dtype", "scale"), [("u1", 1), ("u2", 257), ("f4", 1 / 255), ("f8", 1)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tile": (16, 32), "compression": "lzw"},
        {"bigtiff": True, "byteorder": ">", "compression": "zstd"},
    ],
)
def test_reads_first_three_bands_of_each_layout(photometric, planarconfig, dtype, scale, options):
    bands = (np.dstack([RGB, NEAR_INFRARED, NEAR_INFRARED]) * float(scale)).astype(dtype)
    samples = np.moveaxis(bands, 2, 0) if planarconfig == "separate" else bands
    data = encode_tiff(samples, photometric=photometric, planarconfig=planarconfig, **options)

    assert read_image_size(data) == (48, 32)
    np.testing.assert_array_equal(load_image(data), RGB)
    np.testing.assert_array_equal(load_reduced_image(data).image, RGB)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *((mode, "tiff_lzw") for mode in ("L", "LA", "P", "RGB", "RGBA", "CMYK", "LAB")),
        ("1", "group4"),
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
        ("YCbCr", "raw"),
    ],
)
def test_matches_pillow_for_8_bit_files(mode, compression):
    Image.fromarray(RGB).convert(mode).save("a.tif", compression=compression)

    np.testing.assert_array_equal(load_image("a.tif"), Image.open("a.tif").convert("RGB"))


def test_stretches_12_bit_bands_without_fourth_band():
    data = encode_tiff(np.dstack([RGB, NEAR_INFRARED + 70]) * np.uint16(12), photometric="rgb")

    # The color bands span 30 to 220: (40 - 30) / 190 * 255 = 13.4.
    assert sample_pixels(data) == ((13, 107, 27), (255, 0, 0))
    assert sample_pixels(Image.open(io.BytesIO(data))) == ((13, 107, 27), (255, 0, 0))


def test_selects_color_bands_by_gdal_names():
    items = (
        f'<Item name="COLORINTERP" sample="{index}" role="colorinterp">{name}</Item>'
        for index, name in enumerate(["Blue", "Green", "Red"])
    )
    tag = (42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>")
    data = encode_tiff(RGB[..., ::-1], photometric="minisblack", planarconfig="contig", extratags=[tag])

    np.testing.assert_array_equal(load_image(data), RGB)


@pytest.mark.parametrize(
    ("fourth_band", "tags", "expected_background"),
    [
        (NEAR_INFRARED, [], (40, 110, 50)),
        (make_bands([90], [255]), [GEOTIFF_TAG], (40, 110, 50)),
        (make_bands([0], [255]), [GEOTIFF_TAG], (255, 255, 255)),
        (make_bands([51], [255]), [], (212, 226, 214)),  # 0.2 * color + 0.8 * 255.
    ],
)
def test_ignores_near_infrared_flagged_as_alpha(fourth_band, tags, expected_background):
    bands = np.dstack([RGB, fourth_band])
    data = encode_tiff(bands, photometric="rgb", extrasamples=["unassalpha"], extratags=tags)

    assert sample_pixels(data) == (expected_background, (220, 30, 30))


def test_unpremultiplies_alpha():
    data = encode_tiff(make_bands((10, 20, 0, 51), 0), photometric="rgb", extrasamples=["assocalpha"])

    assert load_image(data, keep_alpha=True).getpixel((2, 2)) == (50, 100, 0, 51)


@pytest.mark.parametrize(
    ("dtype", "fill_value", "tag_text"),
    [
        ("f4", -10000, "-10000"),
        ("f4", np.finfo("f4").min, "-3.402823e38"),
        ("f4", -3.402823e38, None),
        ("f8", np.finfo("f8").min, "-1.7976931348623157e+308"),
        ("f4", np.nan, "nan"),
        ("u2", 65535, "65535"),
        ("i2", 0, "0"),
    ],
)
def test_excludes_no_data_from_range(dtype, fill_value, tag_text):
    band = make_bands([1020], [1100], dtype)[..., 0]
    band[24:28] = 1000
    band[28:] = fill_value
    data = encode_tiff(band, extratags=[(42113, "s", 0, tag_text)] if tag_text else [])

    assert np.asarray(load_image(data))[[2, 12, 30], 12, 0].tolist() == [51, 255, 0]


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1 / 255)])
def test_inverts_white_is_zero(scale):
    data = encode_tiff((255 - RGB[..., 0]) * scale, photometric="miniswhite")

    assert sample_pixels(data) == ((40, 40, 40), (220, 220, 220))


def test_applies_orientation_to_16_bit_tiles():
    data = encode_tiff(RGB * np.uint16(257), tile=(16, 16), extratags=[(274, "H", 1, 6)])

    assert read_image_size(data) == (32, 48)
    np.testing.assert_array_equal(load_image(data), np.rot90(RGB, -1))


@pytest.mark.parametrize("flavor", ["imagej", "ome"])
def test_merges_channel_pages_per_time_point(flavor):
    stack = np.moveaxis(np.stack([RGB, 255 - RGB]), 3, 1)
    tifffile.imwrite("a.tif", stack, photometric="minisblack", metadata={"axes": "TCYX"}, **{flavor: True})

    np.testing.assert_array_equal([image for _, image in read_frames(Path("a.tif"))], [RGB, 255 - RGB])


def test_applies_composite_lookup_tables():
    luts = [np.outer(color, np.arange(256)).astype(np.uint8) for color in ([0, 0, 1], [0, 1, 0])]
    metadata = {"axes": "CYX", "mode": "composite", "LUTs": luts}
    tifffile.imwrite("a.tif", np.moveaxis(RGB, 2, 0)[:2], imagej=True, metadata=metadata)

    assert not is_video(Path("a.tif"))
    assert sample_pixels("a.tif") == ((0, 110, 40), (0, 30, 220))


def test_reads_pages_as_frames_without_overviews():
    with tifffile.TiffWriter("pages.tif") as pages, tifffile.TiffWriter("pyramid.tif") as pyramid:
        for writer in (pages, pyramid):
            writer.write(RGB)
            writer.write(RGB[::2, ::2], subfiletype=1)
        pages.write(RGB[:10, :, 0])
        pages.write(RGB)

    frames = [(time.index, image.size) for time, image in read_frames(Path("pages.tif"))]

    assert frames == [(0, (48, 32)), (1, (48, 10)), (2, (48, 32))]
    assert not is_video(Path("pyramid.tif"))


def test_reports_missing_pages_after_readable_ones():
    with tifffile.TiffWriter("a.tif") as writer:
        for _ in range(3):
            writer.write(RGB, metadata=None)
    with tifffile.TiffFile("a.tif") as tiff:
        third_page_offset = tiff.pages[2].offset
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:third_page_offset])
    frames = []

    with pytest.raises(InputError, match=r"a\.tif.*truncated after page 2"):
        frames.extend(read_frames(Path("a.tif")))

    assert len(frames) == 2


@pytest.mark.parametrize("tags", [[(50706, "B", 4, (1, 4, 0, 0))], []], ids=["dng", "nef"])
def test_rejects_camera_raw(tags):
    with tifffile.TiffWriter("raw.tif") as writer:
        writer.write(RGB, subfiletype=1, subifds=1, extratags=tags)
        writer.write(np.zeros((320, 480), np.uint16))

    with pytest.raises(InputError, match=r"raw\.tif.*camera raw files are not read"):
        read_image_size("raw.tif")


@pytest.mark.parametrize(("side", "message"), [(60000, "250 megapixels"), (15000, "limit of 4 GB")])
def test_rejects_oversized_tiff_before_decoding(side, message):
    tifffile.imwrite("a.tif", RGB.astype("f8"), photometric="rgb", metadata=None)
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages.first.tags[tag].overwrite(side)

    with pytest.raises(InputError, match=message):
        load_image("a.tif")


@pytest.mark.parametrize("compression", [None, "lzw", "jpeg"])
def test_rejects_truncated_tiff(compression):
    data = encode_tiff(RGB, compression=compression)

    for length in (4, 8, 40, len(data) - 20):
        with pytest.raises(InputError):
            check_image(data[:length])


def test_rejects_array_with_one_page_per_row():
    data = encode_tiff(np.dstack([RGB, NEAR_INFRARED, NEAR_INFRARED]), photometric="minisblack")

    with pytest.raises(InputError, match="32 pages are 5 pixels wide"):
        load_image(data)
