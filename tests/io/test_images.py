import io
import re
import struct
import zlib

import av
import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.images import (
    compute_pixel_digest,
    find_images,
    load_image,
    load_reduced_image,
    read_image_size,
)

RAMP = np.tile(np.arange(0, 240, 6, dtype=np.uint8), (20, 1))


def encode_image(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def encode_rotated_image(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def encode_png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_applies_exif_orientation_once(kind, orientation):
    data = encode_image(Image.fromarray(np.triu(RAMP)), kind, exif=encode_rotated_image(orientation))
    duplicate = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")

    for source in (data, Image.open(io.BytesIO(data)), load_image(data)):
        assert read_image_size(source) == duplicate.size
        image_content = load_reduced_image(source)
        assert (
            (image_content.width, image_content.height)
            == duplicate.size
            == ((20, 40) if orientation > 4 else (40, 20))
        )
        assert image_content.image.tobytes() == load_image(source).tobytes() == duplicate.tobytes()


def test_handles_exif_after_pixel_data():
    data = encode_image(Image.fromarray(RAMP), "PNG")
    data = data[:-12] + encode_png_chunk(b"eXIf", encode_rotated_image(6).tobytes()[6:]) + data[-12:]

    assert read_image_size(data) == load_image(data).size == load_reduced_image(data).image.size


def test_ignores_corrupt_exif():
    data = encode_image(Image.fromarray(RAMP), "JPEG", exif=b"Exif\0\0rubbish, not TIFF", dpi=(72, 72))

    assert read_image_size(data) == load_image(data).size == (40, 20)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("L", "PNG"),
        ("LA", "PNG"),
        ("P", "PNG"),
        ("RGBA", "PNG"),
        ("CMYK", "TIFF"),
        ("I;16", "PNG"),
        ("I;16", "TIFF"),
    ],
)
def test_converts_each_color_mode_to_rgb(mode, kind):
    image = (
        Image.fromarray(RAMP.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(RAMP).convert(mode)
    )

    np.testing.assert_array_equal(load_image(encode_image(image, kind)), np.dstack([RAMP] * 3))


def test_composites_on_white_unless_keep_alpha():
    for data in (
        encode_image(Image.new("RGBA", (2, 2)), "PNG"),
        encode_image(Image.new("P", (2, 2)), "PNG", transparency=0),
    ):
        assert load_image(data).getpixel((0, 0)) == (255, 255, 255)
        assert load_image(data, keep_alpha=True).getpixel((0, 0))[3] == 0


def test_loads_each_source_type(tmp_path):
    red = Image.new("RGB", (8, 8), "red")
    red.save(path := tmp_path / "red.png")
    array = np.array(red)
    cells = [{"bytes": None, "path": str(path)}, {"bytes": path.read_bytes(), "path": "red.png"}]

    for source in (
        path,
        str(path),
        red,
        array,
        array / 255,
        torch.from_numpy(array).permute(2, 0, 1),
        *cells,
    ):
        assert load_image(source).getcolors() == [(64, (255, 0, 0))]


@pytest.mark.parametrize("size", [(1, 1), (8, 800), (1, 5000), (4200, 300)])
def test_records_original_size(size):
    image_content = load_reduced_image(encode_image(Image.new("L", size, 128), "JPEG"))

    assert (image_content.width, image_content.height) == size
    assert max(image_content.image.size) < 4096
    assert image_content.image.getextrema() == ((128, 128),) * 3


def test_rejects_oversized_image_from_header():
    data = encode_image(Image.new("L", (1, 1)), "PNG")
    huge = data[:8] + encode_png_chunk(b"IHDR", struct.pack(">II5B", 60000, 60000, 8, 0, 0, 0, 0)) + data[33:]

    with pytest.raises(InputError, match="60000 x 60000 is over the limit"):
        load_image(huge)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.jpg", encode_image(Image.effect_noise((99, 99), 64), "JPEG")[:2000], "truncated"),
        ("empty.png", b"", "Replace or remove"),
        ("phone.HEIC", b"\0\0\0\x18ftypheic", "Replace or remove"),
        ("program.jpg", encode_image(Image.new("L", (2, 2)), "EPS"), "PostScript"),
    ],
    ids=["cut", "empty", "heic", "eps"],
)
def test_reports_unreadable_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)

    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_image(*find_images(tmp_path))


def test_rejects_normalized_array_and_empty_cell():
    for source in (np.full((4, 4, 3), -1.5), np.full((4, 4, 3), np.nan), {"bytes": None, "path": None}):
        with pytest.raises(InputError):
            load_image(source)


def test_find_images_follows_links_and_skips_hidden_files(tmp_path):
    for name in ("in/a.jpg", "in/a.PNG", "in/._a.jpg", "in/.cache/b.jpg", "in/__MACOSX/b.jpg", "else/a.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/linked").symlink_to(tmp_path / "else")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")

    actual = find_images(tmp_path / "in")

    assert [str(path.relative_to(tmp_path / "in")) for path in actual] == ["a.PNG", "a.jpg", "linked/a.jpg"]


def encode_box(kind, *parts):
    return struct.pack(">I", 8 + sum(map(len, parts))) + kind + b"".join(parts)


def encode_heic(image, quarter_turns):
    """Wrap one HEVC frame as phones do: with an `irot` property, and the same turn again in EXIF."""
    with av.open(buffer := io.BytesIO(), "w", format="mp4") as container:
        options = {"x265-params": "log-level=none:qp=4:pools=none"}
        stream = container.add_stream("libx265", 1, options, width=image.width, height=image.height)
        container.mux(stream.encode(av.VideoFrame.from_image(image)) + stream.encode())
    with av.open(io.BytesIO(buffer.getvalue())) as container:
        settings, frame = container.streams.video[0].codec_context.extradata, bytes(next(container.demux()))
    exif = struct.pack(">I", 6) + encode_rotated_image([1, 8, 3, 6][quarter_turns]).tobytes()
    plain = bytes(4)  # Version 0, no flags.
    properties = [encode_box(b"hvcC", settings), encode_box(b"ispe", plain, struct.pack(">II", *image.size))]
    properties.append(encode_box(b"irot", bytes([quarter_turns])))
    items = [
        encode_box(b"infe", struct.pack(">B3xHH4sx", 2, n, 0, kind))
        for n, kind in ((1, b"hvc1"), (2, b"Exif"))
    ]

    def header(start):
        locations = struct.pack(
            ">" + "HHHII" * 2, 1, 0, 1, start, len(frame), 2, 0, 1, start + len(frame), len(exif)
        )
        links = encode_box(b"ipma", plain, struct.pack(">IH4B", 1, 1, 3, 0x81, 2, 0x83))
        return encode_box(b"ftyp", b"heic", plain, b"mif1heic") + encode_box(
            b"meta",
            plain,
            encode_box(b"hdlr", bytes(8), b"pict", bytes(13)),
            encode_box(b"pitm", plain, b"\0\1"),
            encode_box(b"iloc", plain, b"\x44\0\0\2", locations),
            encode_box(b"iinf", plain, b"\0\2", *items),
            encode_box(b"iref", plain, encode_box(b"cdsc", struct.pack(">3H", 2, 1, 1))),
            encode_box(b"iprp", encode_box(b"ipco", *properties), links),
        )

    return header(len(header(0)) + 8) + encode_box(b"mdat", frame, exif)


@pytest.mark.parametrize("quarter_turns", range(4))
def test_applies_heic_rotation_once(quarter_turns):
    stored = Image.new("RGB", (128, 64), "black")
    stored.paste("white", (0, 0, 32, 16))
    data, expected = encode_heic(stored, quarter_turns), stored.rotate(90 * quarter_turns, expand=True)

    assert read_image_size(data) == expected.size
    for image in (load_image(data), load_reduced_image(data).image):
        np.testing.assert_array_equal(np.asarray(image) > 128, np.asarray(expected) > 128)


def create_thermal_image(background, square, dtype):
    pixels = np.full((48, 64), background, dtype)
    pixels[10:30, 10:30] = square
    return pixels


@pytest.mark.parametrize(
    ("background", "square", "dtype", "kind"),
    [
        (7400, 7560, np.uint16, "PNG"),
        (0, 4095, np.uint16, "PNG"),
        (0, 16383, np.uint16, "TIFF"),
        (100, 130, np.uint16, "TIFF"),
        (-1000, 400, np.int32, "TIFF"),
        (293, 310, np.float32, "TIFF"),
        (-12.5, 3, np.float32, "TIFF"),
        (0.001, 0.002, np.float32, "TIFF"),
    ],
)
def test_stretches_narrow_range(background, square, dtype, kind):
    pixels = create_thermal_image(background, square, dtype)
    data = encode_image(Image.fromarray(pixels), kind)

    for image in (load_image(data), load_reduced_image(data).image, load_image(pixels)):
        np.testing.assert_array_equal(image, np.dstack([create_thermal_image(0, 255, np.uint8)] * 3))


def test_excludes_outliers_and_no_data_from_range():
    pixels = create_thermal_image(7400, 7560, np.float32)
    pixels[44:] = -9999
    pixels[40, :4] = 0, 65535, np.nan, 7432

    image = np.asarray(load_image(encode_image(Image.fromarray(pixels), "TIFF")))[..., 0]

    assert [image[0, 0], image[20, 20], *image[40, :4]] == [0, 255, 0, 255, 0, 51]


def test_preserves_8_bit_levels_in_16_bit_file():
    low_contrast = create_thermal_image(100, 110, np.uint16)

    np.testing.assert_array_equal(np.asarray(load_image(low_contrast * 257))[..., 0], low_contrast)


@pytest.mark.parametrize("kind", ["png", "tiff"])
def test_stretches_12_bit_color(kind):
    pixels = np.dstack([create_thermal_image(0, level, np.uint16) for level in (4095, 819, 0)])
    codec = av.CodecContext.create(kind, "w")
    codec.width, codec.height, codec.pix_fmt = 64, 48, "rgb48be" if kind == "png" else "rgb48le"
    (packet,) = codec.encode(av.VideoFrame.from_ndarray(pixels, "rgb48le")) + codec.encode()

    assert load_image(bytes(packet)).getpixel((20, 20)) == (255, 51, 0)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_computes_digest_from_pixels_only(kind):
    exif = encode_rotated_image(6)
    exif[315] = "An artist"
    image = Image.fromarray(RAMP)

    digest = compute_pixel_digest(encode_image(image, kind, exif=exif))

    assert digest == compute_pixel_digest(encode_image(image, kind, exif=encode_rotated_image(6)))
    assert digest != compute_pixel_digest(encode_image(Image.fromarray(np.triu(RAMP)), kind, exif=exif))


def test_never_decodes_heic_thumbnail():
    image = Image.fromarray(np.triu(np.tile(RAMP, (8, 4)))).convert("RGB")
    data = encode_image(image, "HEIF", thumbnails=[64])

    assert compute_pixel_digest(data) == compute_pixel_digest(load_image(data))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_reads_jpeg_without_end_marker_unless_truncated(options):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    data = encode_image(Image.fromarray(pixels), "JPEG", **options)
    marker_offsets = [match.start() for match in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]

    for length in (-1, -2):
        assert load_image(data[:length]).tobytes() == load_image(data).tobytes()
        assert compute_pixel_digest(data[:length]) == compute_pixel_digest(data)
    for length in (*marker_offsets, *range(200, len(data) - 8, 23)):
        with pytest.raises(InputError):
            load_image(data[:length])


def test_stretches_12_bit_color_with_alpha():
    pixels = np.dstack([create_thermal_image(0, level, np.uint16) for level in (4095, 819, 0, 65535)])

    image = load_image(bytes(imagecodecs.png_encode(pixels)))

    assert [image.getpixel((0, 0)), image.getpixel((20, 20))] == [(255, 255, 255), (255, 51, 0)]


@pytest.mark.parametrize(
    ("size", "image_format", "expected_size"),
    [
        ((800, 400), "JPEG", (100, 50)),
        ((800, 404), "JPEG", (200, 101)),
        ((392, 200), "JPEG", (196, 100)),
        ((801, 400), "JPEG", (801, 400)),
        ((800, 400), "PNG", (800, 400)),
    ],
)
def test_decodes_jpeg_at_exact_scale_above_min_size(size, image_format, expected_size):
    buffer = io.BytesIO()
    Image.new("RGB", size).save(buffer, image_format)

    loaded = load_reduced_image(buffer.getvalue(), min_size=100)

    assert loaded.image.size == expected_size
    assert (loaded.width, loaded.height) == size
    assert load_reduced_image(buffer.getvalue()).image.size == size
