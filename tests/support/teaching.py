"""Images of colored rectangles, models that learn which color is which class, and a running `teach`."""

import json
import threading
import time
from contextlib import closing, contextmanager
from fractions import Fraction
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import numpy as np
from PIL import Image, ImageDraw

from cascade_hqp.data.formats.project import BoxLabel
from cascade_hqp.io.images import load_image
from cascade_hqp.io.video import open_video_writer
from cascade_hqp.metrics.box_classifier import pack_box_embeddings
from cascade_hqp.teach.session import serve
from cascade_hqp.teach.sources import Source
from cascade_hqp.teach.suggestions import Predictions

RED, BLUE, GREEN = (220, 30, 30), (30, 30, 220), (30, 200, 30)
SIZE = (200, 120)
# Each image has these, moved right by its index. The stand-in detector scores the second lower.
OBJECTS = [(RED, (10, 10, 50, 40)), (RED, (70, 10, 110, 40)), (BLUE, (10, 70, 50, 110))]


def get_objects(index):
    return [(color, (x0 + index, y0, x1 + index, y1)) for color, (x0, y0, x1, y1) in OBJECTS]


def write_images(directory, count):
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image = Image.new("RGB", SIZE, (128, 128, 128))
        for color, (x0, y0, x1, y1) in get_objects(index):
            ImageDraw.Draw(image).rectangle((x0, y0, x1 - 1, y1 - 1), color)
        image.save(directory / f"{index}.png")
    return directory


def write_coco(directory, count, name="labels.json", **extra):
    """Write images with their true labels: `red` has the id 3 and `blue` the id 7."""
    write_images(directory, count)
    annotations = [
        {"image_id": 100 + n, "category_id": 3 if color == RED else 7, "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for n in range(count)
        for color, (x0, y0, x1, y1) in get_objects(n)
    ]
    document = {
        "images": [{"id": 100 + n, "file_name": f"{n}.png"} for n in range(count)],
        "categories": [{"id": 3, "name": "red"}, {"id": 7, "name": "blue"}],
        "annotations": [{"id": i + 1, **entry, **extra} for i, entry in enumerate(annotations)],
    }
    (directory / name).write_text(json.dumps(document))
    return directory


def write_video(path, lefts, rate=5):
    """Write a frame with a white square at each of `lefts`."""
    with open_video_writer(path, SIZE, Fraction(rate)) as write_frame:
        for index, left in enumerate(lefts):
            image = Image.new("RGB", SIZE, (64, 64, 64))
            ImageDraw.Draw(image).rectangle((left, 10, left + 19, 29), "white")
            write_frame(image, index / rate)
    return path


def find_rectangles(path):
    pixels = np.asarray(load_image(path))
    for color in (RED, BLUE, GREEN):
        mask = (pixels == color).all(axis=2)
        edges = np.flatnonzero(np.diff(mask.any(axis=0), prepend=False, append=False)).tolist()
        for x0, x1 in zip(edges[::2], edges[1::2], strict=True):
            rows = np.flatnonzero(mask[:, x0]).tolist()
            yield color, (x0, rows[0], x1, rows[-1] + 1)


class FittedColorDetector:
    """Gives each color the class that most of its boxes have."""

    def __init__(self, examples, names):
        self.examples, self.names = examples, names
        self.score_threshold = 0.5
        votes = {}
        for path, image in examples:
            for box in image.boxes:
                center = (box.xyxy[0] + box.xyxy[2]) // 2, (box.xyxy[1] + box.xyxy[3]) // 2
                votes.setdefault(load_image(path).getpixel(center), []).append(box.category)
        self.classes = {color: max(ids, key=ids.count) for color, ids in votes.items()}
        self.held_out_predictions = [self.detect(path) for path, _ in examples]
        per_class = {name: {"ap50": 0.75} for name in names.values()}
        self.scores = {"ap50": 0.75, "per_class": per_class} if len(examples) > 1 else None

    def detect(self, path):
        labels = [
            BoxLabel(
                id=f"s{box[0]}-{box[1]}",
                xyxy=box,
                category=self.classes[color],
                score=0.6 if box[0] > 60 else 0.9,
            )
            for color, box in find_rectangles(path)
            if color in self.classes
        ]
        return Predictions(labels, 0.5)

    def save(self, directory):
        directory.mkdir()
        config = {"classes": list(self.names.values()), "images": sorted(p.name for _, p in self.examples)}
        (directory / "config.json").write_text(json.dumps(config))


class ColorModels:
    """A stand-in for both `ModelChoice` and `Models`. The models load once `load_event` is set."""

    model = None
    device = None

    def __init__(self, initial_model=None, phrases=(), loaded=True):
        self.initial_model = initial_model
        self.phrases = dict.fromkeys(phrases)
        self.load_event = threading.Event()
        if loaded:
            self.load_event.set()

    def load_models(self):
        self.load_event.wait(60)
        return self

    def load_initial_model(self, store):
        return self.initial_model

    def prepare_image(self, path):
        return np.array([1.0, 0.0])

    def fit_detector(self, examples, names):
        return FittedColorDetector(examples, names)

    def embed_boxes(self, path, boxes):
        image = load_image(path)
        colors = np.array([image.resize((1, 1), Image.Resampling.BOX, box).getpixel((0, 0)) for box in boxes])
        return pack_box_embeddings(colors, colors, np.zeros((len(boxes), 2)))

    def encode_window(self, path, window):
        pass

    def find_boxes_at_point(self, path, x, y, window):
        boxes = [box for _, box in find_rectangles(path) if box[0] <= x < box[2] and box[1] <= y < box[3]]
        return [*boxes, *((x0 - 5, y0 - 5, x1 + 5, y1 + 5) for x0, y0, x1, y1 in boxes)]


class TeachClient:
    """Calls a running server as its page does."""

    def __init__(self, url):
        parts = urlsplit(url)
        self.url, self.host, self.token = url, parts.netloc, parts.query.removeprefix("token=")

    def send_request(self, method, path, body=None, headers=()):
        """Return the status, the body and the headers. `path` is sent exactly as it is."""
        with closing(HTTPConnection(self.host, timeout=120)) as connection:
            connection.request(method, path, body, dict(headers))
            response = connection.getresponse()
            return response.status, response.read(), response.headers

    def call_api(self, method, path, body=None, **query):
        address = f"/api/{path}?{urlencode({**query, 'token': self.token})}"
        text = None if body is None else json.dumps(body)
        return self.send_request(method, address, text, {"Content-Type": "application/json"})[:2]

    def get(self, path, **query):
        return _parse_response(*self.call_api("GET", path, **query))

    def post(self, path, **body):
        return _parse_response(*self.call_api("POST", path, body))

    def put(self, path, **body):
        return _parse_response(*self.call_api("PUT", path, body))

    def get_image_ids(self):
        """Return the id of each image on the gallery's first page, by name."""
        return {card["name"]: card["id"] for card in self.get("images")["cards"]}

    def get_image_names(self, **filters):
        return [card["name"] for card in self.get("images", **filters)["cards"]]

    def get_suggested_boxes(self, image_id):
        suggestions = self.post(f"images/{image_id}/suggest")["suggestions"]
        return sorted((box["category"], *box["xyxy"]) for box in suggestions)


@contextmanager
def run_teach_server(source, out="project", models=None, port=0):
    with serve(Source.read(str(source), Path(out)), Path(out), models or ColorModels(), port) as session:
        yield TeachClient(session.url)


def _parse_response(status, body):
    assert status == 200, body
    return json.loads(body)


def wait_until(condition, timeout=120):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition was false until the timeout."
        time.sleep(0.03)
    return value


def create_box(id_, xyxy, category=1):
    return {"id": id_, "xyxy": list(xyxy), "category": category}
