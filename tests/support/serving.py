"""A detection server on loopback, with a plain HTTP client."""

import io
import json
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

from PIL import Image

from cascade_hqp.serve.application import create_app
from cascade_hqp.serve.service import DetectionService
from cascade_hqp.serve.settings import ServerSettings
from cascade_hqp.web.server import bind_socket, run_server
from tests.support.scenes import ColorDetector, create_scene


class Response(NamedTuple):
    status: int
    text: str
    headers: dict

    def json(self):
        assert self.status == 200, self.text
        return json.loads(self.text)


class Client:
    def __init__(self, port):
        self.port = port

    def open_connection(self):
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=30))

    def send_request(self, path, body=None, **headers):
        """Send GET if `body` is None, and otherwise POST. A dict is sent as JSON."""
        if isinstance(body, dict):
            body = json.dumps(body)
        with self.open_connection() as connection:
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return Response(response.status, response.read().decode(), dict(response.headers))


@contextmanager
def start_server(detector=None, **settings):
    service = DetectionService(detector or ColorDetector(), ServerSettings(**settings), "version-1")
    with closing(service), bind_socket(0, 0) as listener, run_server(create_app(service), listener):
        yield Client(listener.getsockname()[1])


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def encode_scene(*colors):
    return encode_image(create_scene(*colors))


def encode_rotated_scene(*colors):
    """Return a JPEG whose pixels are stored sideways, and whose EXIF orientation restores the scene."""
    exif = Image.Exif()
    exif[274] = 6
    image = create_scene(*colors).transpose(Image.Transpose.ROTATE_90)
    return encode_image(image, "JPEG", exif=exif, quality=100, subsampling=0)
