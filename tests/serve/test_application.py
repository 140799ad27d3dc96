"""`POST /detect`, its limits and its access control, over a real socket."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from PIL import Image
from transformers import pipeline

from cascade_hqp.detector import Detector
from tests.support.scenes import ColorDetector
from tests.support.serving import encode_image, encode_rotated_scene, encode_scene, start_server
from tests.support.tiny import create_noise_image
from tests.support.tiny_detrs import create_tiny_detector

RED = {"score": pytest.approx(0.9), "label": "red", "box": {"xmin": 16, "ymin": 16, "xmax": 56, "ymax": 56}}
TOKEN = "0123456789:abcdef"


@pytest.fixture(scope="module")
def client():
    with start_server(max_megabytes=1, max_megapixels=1) as client:
        yield client


def get_labels(response):
    return [detection["label"] for detection in response.json()]


def test_detect_returns_upright_boxes(client):
    assert client.send_request("/detect", encode_scene("red")).json() == [RED]
    assert client.send_request("/detect", encode_rotated_scene("red")).json() == [RED]
    assert client.send_request("/detect", encode_scene()).json() == []


def test_detect_equals_the_transformers_pipeline():
    model, image_processor = create_tiny_detector("detr")
    image = create_noise_image(80, 60)
    expected = pipeline("object-detection", model=model, image_processor=image_processor, device="cpu")(
        image, threshold=0
    )

    with start_server(Detector(model, image_processor)) as client:
        actual = client.send_request("/detect?threshold=0", encode_image(image)).json()

    best = max(expected, key=lambda detection: detection["score"])
    assert actual[0] == best | {"score": pytest.approx(best["score"], abs=1e-4)}


def test_threshold_comes_from_the_request_then_the_option_then_the_model(client):
    body = encode_scene("red", "lime", "blue")
    assert get_labels(client.send_request("/detect", body)) == ["red", "lime"]
    with start_server(threshold=0.7) as strict_client:
        assert get_labels(strict_client.send_request("/detect", body)) == ["red"]
        assert get_labels(strict_client.send_request("/detect?threshold=0", body)) == ["red", "lime", "blue"]
        assert strict_client.send_request("/health").json()["threshold"] == 0.7


def test_health_describes_the_model(client):
    expected = {
        "status": "UP",
        "model_version": "version-1",
        "labels": ["red", "lime", "blue"],
        "threshold": 0.3,
    }
    assert client.send_request("/health").json() == expected


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        ("/detect", b"", {}, 400, "body is empty"),
        ("/detect", b"photo.jpg", {}, 400, "not in a known format"),
        ("/detect", encode_scene("red")[:-60], {}, 400, "cannot read"),
        ("/detect", b"--a", {"Content-Type": "multipart/form-data; boundary=a"}, 415, "--data-binary"),
        ("/detect?threshold=30", encode_scene(), {}, 400, "query.threshold"),
        ("/detect?threshold=nan", encode_scene(), {}, 400, "query.threshold"),
        ("/detect", encode_image(Image.new("1", (1001, 1000))), {}, 413, "1001 x 1000"),
        ("/detect", bytes(20 * 10**6), {"Connection": "close"}, 413, "limit of 1 MB"),
        ("/detect", [bytes(10**5)] * 11, {}, 413, "limit of 1 MB"),
        ("/predict", b"{}", {}, 400, "--label-studio"),
    ],
    ids=["empty", "text", "truncated", "form", "range", "nan", "pixels", "bytes", "chunked", "label-studio"],
)
def test_invalid_request_names_its_cause(client, path, body, headers, status, cause):
    response = client.send_request(path, body, **headers)

    assert response.status == status
    assert cause in response.text


def test_stalled_upload_times_out_and_frees_the_queue(monkeypatch):
    monkeypatch.setattr("cascade_hqp.web.bodies.BODY_TIMEOUT_SECONDS", 0.3)
    with start_server(queue_size=1) as client:
        assert client.send_request("/detect", b"a", Content_Length="100").status == 408
        monkeypatch.undo()
        assert client.send_request("/detect", encode_scene("red")).json() == [RED]


def test_full_queue_rejects_requests_but_not_health_checks():
    release = threading.Event()

    class BlockedDetector(ColorDetector):
        def detect(self, *arguments):
            assert release.wait(30)
            return super().detect(*arguments)

    with start_server(BlockedDetector(), queue_size=2) as client, ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(client.send_request, "/detect", encode_scene("red")) for _ in range(3)]
        rejected = next(as_completed(futures)).result()
        health = client.send_request("/health")
        release.set()

        assert (rejected.status, rejected.headers["retry-after"], health.status) == (503, "1", 200)
        assert sorted(future.result().status for future in futures) == [200, 200, 503]
        assert client.send_request("/detect", encode_scene("red")).json() == [RED]


def test_concurrent_requests_get_their_own_responses(client):
    bodies = [encode_scene("red"), b"not an image", encode_scene("lime"), encode_scene()] * 8
    with ThreadPoolExecutor(16) as executor:
        responses = list(executor.map(lambda body: client.send_request("/detect", body), bodies))

    actual = [get_labels(response) if response.status == 200 else response.status for response in responses]
    assert actual == [["red"], 400, ["lime"], []] * 8


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}]
)
def test_web_pages_cannot_use_a_server_without_a_token(client, headers):
    assert client.send_request("/detect", encode_scene("red"), **headers).status == 403


def test_token_is_accepted_only_in_the_authorization_header():
    def encode_basic(credentials):
        return f"Basic {base64.b64encode(credentials.encode()).decode()}"

    with start_server(token=TOKEN) as client:
        for header in (f"Bearer {TOKEN}", encode_basic(f"anyone:{TOKEN}")):
            assert client.send_request("/health", Authorization=header, Host="gpu-server:8418").status == 200
        for header in (
            "",
            "Bearer",
            f"Bearer {TOKEN}0",
            "Bearer é",
            "Basic é",
            encode_basic(f"{TOKEN}:"),
            TOKEN,
        ):
            response = client.send_request("/detect", encode_scene(), Authorization=header)
            assert response.status == 401
            assert TOKEN not in response.text
        assert client.send_request(f"/health?token={TOKEN}").status == 401
