import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from cascade_hqp.core.errors import InputError
from cascade_hqp.hub.image_metadata import strip_metadata
from cascade_hqp.io.images import load_image
from tests.io.test_images import encode_heic

NAME = b"Ann Smith"
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8))
DEEP = Image.fromarray(np.random.default_rng(0).integers(0, 2**16, (24, 40), dtype=np.uint16))


def encode_image(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def encode_tagged_image(image, kind, orientation, **options):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif.update({ExifTags.Base.Orientation: orientation, ExifTags.Base.Artist: NAME.decode()})
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (51.0, 30.0, 26.0)
    text.add_text("Author", NAME.decode(), zip=True)
    text.add(b"prVt", NAME, after_idat=True)
    return encode_image(image, kind, exif=exif.tobytes(), xmp=NAME, comment=NAME, pnginfo=text, **options)


def strip_and_open(data):
    return strip_metadata({"bytes": data, "path": "photo"})


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    ("image", "kind", "options"),
    [
        (NOISE, "JPEG", {}),
        (NOISE, "JPEG", {"progressive": True, "restart_marker_blocks": 1}),
        (NOISE, "JPEG", {"keep_rgb": True}),
        (NOISE.convert("CMYK"), "JPEG", {}),
        (NOISE, "MPO", {"save_all": True, "append_images": [NOISE.rotate(9)]}),
        (NOISE.quantize(9), "PNG", {"transparency": 0}),
        (DEEP, "PNG", {}),
        (NOISE.convert("RGBA").rotate(9), "WEBP", {}),
        (NOISE, "WEBP", {"lossless": True}),
        (NOISE, "AVIF", {}),
        (NOISE, "TIFF", {}),
        (NOISE.convert("CMYK"), "TIFF", {}),
        (DEEP, "TIFF", {}),
        (DEEP.convert("F"), "TIFF", {}),
        (NOISE.quantize(9), "GIF", {"transparency": 0}),
        (NOISE, "JPEG2000", {}),
        (NOISE, "BMP", {}),
    ],
)
def test_keeps_only_pixels_and_orientation(image, kind, options, orientation):
    original = encode_tagged_image(image, kind, orientation, **options) + NAME * (kind != "AVIF")

    clean = strip_and_open(original)

    before, after = (Image.open(io.BytesIO(data)) for data in (original, clean))
    assert set(after.getexif()) & {ExifTags.Base.Artist, ExifTags.IFD.GPSInfo} == set()
    assert np.array_equal(ImageOps.exif_transpose(after), ImageOps.exif_transpose(before))
    assert np.array_equal(load_image(clean), load_image(original))
    assert NAME not in clean
    assert "Ann" not in repr(after.info)
    assert getattr(after, "n_frames", 1) == 1


def test_keeps_jpeg_scan_data_and_profile():
    plain = encode_image(
        NOISE, "JPEG", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    )
    thumbnail = encode_image(NOISE.resize((8, 8)), "JPEG")
    extras = {0xE0: b"JFXX\0\x10" + thumbnail, 0xED: b"Photoshop 3.0\0" + NAME, 0xE2: b"FPXR\0\0" + thumbnail}
    segments = b"".join(
        bytes([255, key]) + (len(data) + 2).to_bytes(2) + data for key, data in extras.items()
    )

    assert strip_and_open(plain[:20] + segments + plain[20:] + thumbnail) == plain


def test_converts_heic_to_upright_png():
    original = encode_heic(Image.new("RGB", (128, 64), "red"), 1)

    clean = Image.open(io.BytesIO(strip_and_open(original)))

    assert (clean.format, clean.size, clean.tobytes()) == ("PNG", (64, 128), load_image(original).tobytes())


def test_rejects_undecodable_image():
    with pytest.raises(InputError, match="photo: cannot read"):
        strip_and_open(b"%PDF-1.7 " + NAME)
