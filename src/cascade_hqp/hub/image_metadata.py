"""Removal of image metadata: GPS position, names, dates, comments and thumbnails.

JPEG, PNG and WebP files keep their compressed pixels and only the segments that decoding needs. Other formats
are decoded and encoded again losslessly, as PNG or TIFF.
"""

import io
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from PIL import ExifTags, Image

from cascade_hqp.io.images import open_image, read_header

# Inside compressed data, 0xFF is followed by 0 or a restart marker. 0x01 and 0xD8 have no length either.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_START_OF_SCAN, _END_OF_IMAGE, _COMMENT, _JFIF, _ICC, _ADOBE = 0xDA, 0xD9, 0xFE, 0xE0, 0xE2, 0xEE
_PNG_CHUNKS = frozenset(b"IHDR PLTE IDAT IEND tRNS gAMA cHRM sRGB iCCP cICP sBIT acTL fcTL fdAT".split())
_WEBP_CHUNKS = frozenset({b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF", b"ICCP"})
_WEBP_HAS_EXIF, _WEBP_HAS_XMP = 0x08, 0x04
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_EXIF_PREFIX = b"Exif\0\0"


def strip_metadata(cell: Mapping[str, Any]) -> bytes:
    """Return an embedded image with only its pixels, color profile and orientation."""
    header = read_header(cell)
    exif = b""
    if header.orientation != 1:
        tags = Image.Exif()
        tags[ExifTags.Base.Orientation] = header.orientation
        exif = tags.tobytes().removeprefix(_EXIF_PREFIX)
    strip = {".jpg": _strip_jpeg, ".png": _strip_png, ".webp": _strip_webp}.get(header.suffix)
    if strip:
        return b"".join(strip(cell["bytes"], exif))
    with open_image(cell) as image:
        pixels = image.copy()  # A copy has no TIFF tags.
        buffer = io.BytesIO()
        pixels.info = {
            key: image.info[key] for key in ("transparency", "icc_profile") if image.info.get(key) is not None
        }
        if pixels.mode in _PNG_MODES:
            pixels.save(buffer, "PNG", exif=exif)
        else:
            pixels.save(buffer, "TIFF", exif=exif and _EXIF_PREFIX + exif, compression="tiff_adobe_deflate")
    return buffer.getvalue()


def _strip_jpeg(data: bytes, exif: bytes) -> Iterator[bytes]:
    def encode_segment(marker: int, payload: bytes) -> bytes:
        return bytes([0xFF, marker]) + (len(payload) + 2).to_bytes(2) + payload

    yield data[:2]
    match = _JPEG_MARKER.search(data, 2)
    # Phones append further images and videos, with their own metadata, after the end-of-image marker.
    while match and match[0][1] != _END_OF_IMAGE:
        marker = match[0][1]
        end = match.end() + max(int.from_bytes(data[match.end() : match.end() + 2]), 2)
        payload = data[match.end() + 2 : end]
        match = _JPEG_MARKER.search(data, end)
        if marker == _JFIF and payload.startswith(b"JFIF\0"):
            yield encode_segment(marker, payload[:12] + b"\0\0")  # Sets the thumbnail size to 0 x 0.
            continue
        if exif:
            yield encode_segment(_JFIF + 1, _EXIF_PREFIX + exif)
            exif = b""
        if marker == _ADOBE and payload.startswith(b"Adobe"):  # Declares the color transform.
            yield encode_segment(marker, payload[:12])
        elif not _JFIF <= marker <= _COMMENT or (marker == _ICC and payload.startswith(b"ICC_PROFILE\0")):
            yield encode_segment(marker, payload)
        if marker == _START_OF_SCAN:
            yield data[end : match.start() if match else None]
    if match:
        yield match[0]


def _strip_png(data: bytes, exif: bytes) -> Iterator[bytes]:
    yield data[:8]
    start = 8
    kind = b""
    while start < len(data) and kind != b"IEND":
        kind = data[start + 4 : start + 8]
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if kind in _PNG_CHUNKS:
            yield data[start:end]
        if kind == b"IHDR" and exif:
            yield len(exif).to_bytes(4) + b"eXIf" + exif + zlib.crc32(b"eXIf" + exif).to_bytes(4)
        start = end


def _strip_webp(data: bytes, exif: bytes) -> Iterator[bytes]:
    body = bytearray(b"WEBP")
    start = 12
    while start < min(len(data), 8 + int.from_bytes(data[4:8], "little")):
        size = int.from_bytes(data[start + 4 : start + 8], "little")
        end = start + 8 + size + size % 2
        if data[start : start + 4] in _WEBP_CHUNKS:
            body += data[start:end]
        start = end
    if body[4:8] == b"VP8X":  # Its flags declare the metadata chunks. A file without VP8X has none.
        body[12] &= ~(_WEBP_HAS_EXIF | _WEBP_HAS_XMP)
        if exif:
            body[12] |= _WEBP_HAS_EXIF
            body += b"EXIF" + len(exif).to_bytes(4, "little") + exif + b"\0" * (len(exif) % 2)
    yield b"RIFF" + len(body).to_bytes(4, "little") + body
