"""The two ways in which `scripts.benchmarks.teach` drives `teach`: in its own process, or over HTTP."""

import json
import math
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from cascade_hqp.data.formats.project import BoxLabel
from cascade_hqp.teach.edits import Edit
from cascade_hqp.teach.service import SuggestionService
from cascade_hqp.teach.session import ModelChoice
from cascade_hqp.teach.sources import Source
from cascade_hqp.teach.store import Store
from cascade_hqp.teach.views import build_image_view
from cascade_hqp.teach.workers import Workers


class InProcessClient:
    """Calls the service that the routes call, and runs only the model work that the next response needs.

    Without background threads the result is deterministic. No checkpoint is saved, SAM encodes nothing for clicks,
    and unopened images have no detections, so the next image is selected by its embedding alone.
    """

    def __init__(
        self, image_directory: Path, project_directory: Path, class_names: Sequence[str], choice: ModelChoice
    ) -> None:
        project_directory.mkdir()
        self._store = Store(project_directory)
        Source.read(str(image_directory), project_directory).add_to_project(self._store)
        self._store.declare_classes(class_names)
        self._service = SuggestionService(self._store, Workers())
        self._service.predictor.models = choice.load_models()
        for image_id in list(self._store.images):
            self._service.predictor.prepare_image(image_id)

    def list_image_ids(self) -> dict[str, str]:
        return {image.name: image_id for image_id, image in self._store.images.items()}

    def get_first_image_id(self) -> str | None:
        return self._service.selector.select_next_image(None)

    def get_image_view(self, image_id: str) -> Any:
        return build_image_view(self._service, image_id)

    def open_image(self, image_id: str) -> Any:
        self._service.selector.set_focus(image_id, None)
        return self._refresh_suggestions(image_id)

    def edit_image(self, image_id: str, edit: Edit) -> Any:
        self._store.edit_image(image_id, edit)
        return self.get_image_view(image_id)

    def draw_boxes(self, image_id: str, boxes: Sequence[BoxLabel]) -> Any:
        self._store.edit_image(image_id, Edit(put=tuple(boxes)))
        return self._refresh_suggestions(image_id)

    def wait_for_label_check(self) -> None:
        while self._service.refit_model(force=True) or self._service.update_review():
            pass

    def _refresh_suggestions(self, image_id: str) -> Any:
        service = self._service
        if service.retraining.is_live_model_stale(service.selector.queue, service.predictor.embeddings):
            service.refit_model()
        service.update_detections(image_id)
        return self.get_image_view(image_id)


class HttpClient:
    """Makes the page's calls. `seconds` has the latencies, by kind."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._opener = build_opener(ProxyHandler({}))
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def send_request(self, path: str, body: Any = None, *, page: int = 0) -> Any:
        address = self._url._replace(path=f"/api/{path}", query=f"{self._url.query}&page={page}").geturl()
        content = None if body is None else json.dumps(body).encode()
        with self._opener.open(Request(address, content, {"Content-Type": "application/json"})) as response:
            is_json = response.headers.get_content_type() == "application/json"
            return json.load(response) if is_json else response.read()

    def list_image_ids(self) -> dict[str, str]:
        """Return each image's id by its name."""
        gallery = self.send_request("images")
        page_count = math.ceil(len(gallery["ids"]) / gallery["page_size"])
        pages = [self.send_request("images", page=page) for page in range(page_count)]
        return {card["name"]: card["id"] for page in pages for card in page["cards"]}

    def get_first_image_id(self) -> str | None:
        return self.send_request("first")

    def get_image_view(self, image_id: str) -> Any:
        return self.send_request(f"images/{image_id}")

    def open_image(self, image_id: str) -> Any:
        self.send_request(f"images/{image_id}/focus", {})
        self._wait_until(lambda _: self.get_image_view(image_id)["prepared"])
        self._wait_until(lambda status: not status["learning"])
        with self._record_latency("prepared image"):
            self.send_request(f"images/{image_id}/image")
            return self.send_request(f"images/{image_id}/suggest", {})

    def edit_image(self, image_id: str, edit: Edit) -> Any:
        return self.send_request(f"images/{image_id}/edits", edit.model_dump())

    def draw_boxes(self, image_id: str, boxes: Sequence[BoxLabel]) -> Any:
        """Add `boxes`, and return the view with the suggestions of a model that was fitted to them."""
        left, top, right, bottom = boxes[0].xyxy
        with self._record_latency("click"):
            self.send_request(f"images/{image_id}/click", {"x": (left + right) / 2, "y": (top + bottom) / 2})
        with self._record_latency("correction"):
            self.edit_image(image_id, Edit(put=tuple(boxes)))
            self._wait_until(lambda status: not status["learning"])
            return self.send_request(f"images/{image_id}/suggest", {})

    def wait_for_label_check(self) -> None:
        self._wait_until(lambda status: not status["review"]["running"])

    def _wait_until(self, is_ready: Callable[[Any], bool]) -> None:
        while not is_ready(status := self.send_request("status")):
            if status["problems"]:
                sys.exit("\n".join(status["problems"]))
            time.sleep(0.1)

    @contextmanager
    def _record_latency(self, kind: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[kind].append(time.perf_counter() - start)


type Client = InProcessClient | HttpClient


@contextmanager
def start_server(
    image_directory: Path, project_directory: Path, class_names: Sequence[str]
) -> Iterator[HttpClient]:
    """Run the command in a child process, with a new project that has `class_names`."""
    command = [sys.executable, "-m", "cascade_hqp", "teach", str(image_directory)]
    command += ["--out", str(project_directory), "--no-browser", "--port", "0"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = HttpClient(server.stdout.readline().strip())
            client.send_request(f"images/{client.get_first_image_id()}/image")
            client.seconds["first image"].append(time.perf_counter() - start)
            for name in class_names:
                client.send_request("classes", {"name": name})
            yield client
        finally:
            server.kill()
