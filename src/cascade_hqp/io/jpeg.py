"""Reading a JPEG that lacks only its end marker, while still refusing a truncated one."""

import io
import re
from typing import IO

from PIL.JpegImagePlugin import JpegImageFile

_END_MARKER = b"\xff\xd9"
# Arbitrary entropy-coded bytes, repeated after each restart marker for a file cut at a restart boundary.
_FILLER = bytes(range(37, 255, 3))
_PROBE_SUFFIX = _FILLER + b"".join(bytes([0xFF, marker]) + _FILLER for marker in range(0xD0, 0xD8))
_SEGMENT_PATTERN = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_START_OF_SCAN = b"\xff\xda"


def read_jpeg_chunk(stream: IO[bytes], byte_count: int) -> bytes:
    """Implement Pillow's `load_read`: at the end of `stream`, supply the end marker if nothing else is missing."""
    chunk = stream.read(byte_count)
    if chunk:
        return chunk
    stream.seek(0)
    return _END_MARKER if _has_all_scan_data(stream.read().removesuffix(b"\xff")) else b""


def _has_all_scan_data(data: bytes) -> bool:
    """libjpeg pads missing data silently, so test whether bytes appended to `data` change any pixel."""
    try:
        plain = JpegImageFile(io.BytesIO(data + _END_MARKER))
        probed = JpegImageFile(io.BytesIO(data + _PROBE_SUFFIX + _END_MARKER))
        is_complete = _count_final_coefficients(data) >= 64 * len(plain.getbands())
        return is_complete and plain.tobytes() == probed.tobytes()
    except (OSError, SyntaxError, ValueError):
        return False


def _count_final_coefficients(data: bytes) -> int:
    """Count the DCT coefficients, of 64 for each component, whose last scan has started in `data`."""
    coefficient_count = 0
    offset = 0
    while match := _SEGMENT_PATTERN.search(data, offset):
        offset = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        if match[0] == _START_OF_SCAN:
            component_count, *_, first, last, approximation = data[match.end() + 2 : offset]
            if approximation & 0x0F == 0:  # The scan reaches the least significant bit.
                coefficient_count += component_count * (last - first + 1)
    return coefficient_count
