"""Small videos, at ten frames a second."""

from pathlib import Path

import av
import numpy as np
from PIL import Image


def create_noise_frames(count):
    """Return frames of equal encoded size, so that half of a file holds half of them."""
    return list(map(Image.fromarray, np.random.default_rng(0).integers(0, 255, (count, 32, 32, 3), np.uint8)))


def write_video(name, images, prepare=lambda stream: None):
    path = Path(name)
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else None
    with av.open(str(path.absolute()), "w", options=options) as container:
        stream = container.add_stream("libx264", 10, {"crf": "1"})
        stream.codec_context.width, stream.codec_context.height = images[0].size
        stream.codec_context.pix_fmt = "yuv444p"
        prepare(stream)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path
