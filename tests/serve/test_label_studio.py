"""Label Studio's ML backend protocol, against a mock Label Studio on loopback."""

import base64
from contextlib import contextmanager

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, RedirectResponse, Response

from cascade_hqp.core.errors import InputError
from cascade_hqp.serve.label_studio.config import parse_box_controls
from cascade_hqp.serve.label_studio.urls import parse_base_url, resolve_image_url
from cascade_hqp.web.server import bind_socket, format_url, run_server
from tests.support.serving import encode_rotated_scene, encode_scene, start_server

LEGACY_KEY = "legacy-secret"
PERSONAL_KEY = "header.refresh-secret.signature"
IMAGE_TAG = '<Image name="picture" value="$url"/>'
LABEL_TAGS = '<Label value="Red"/><Label value="Other"/>'
CONFIG = (
    f'<View>{IMAGE_TAG}<RectangleLabels name="boxes" toName="picture">{LABEL_TAGS}</RectangleLabels></View>'
)
# By hand: the red square spans pixels 16 to 56 of a 128 x 96 image.
RED_GEOMETRY = {
    "x": 12.5,
    "y": pytest.approx(100 / 6),
    "width": 31.25,
    "height": pytest.approx(125 / 3),
    "rotation": 0,
}
FILES = {
    "red.png": encode_scene("red", "lime"),
    "rotated.jpg": encode_rotated_scene("red"),
    "empty.png": encode_scene(),
    "text.png": b"text",
    "large.png": bytes(10**6 + 1),
}


@contextmanager
def start_mock_label_studio():
    """Yield the address, and the list of requested paths."""
    app = FastAPI(openapi_url=None, telemetry={"auto_configure": False})
    paths = []

    @app.post("/api/token/refresh/")
    async def refresh_token(request: Request):
        paths.append(request.url.path)
        is_valid = await request.json() == {"refresh": PERSONAL_KEY}
        return JSONResponse({"access": "access-secret"}) if is_valid else Response(status_code=401)

    @app.get("/{path:path}")
    async def get_file(path: str, request: Request, to: str | None = None):
        paths.append(request.url.path)
        if request.headers.get("authorization") not in (f"Token {LEGACY_KEY}", "Bearer access-secret"):
            return Response(status_code=401)
        if path == "redirect":
            return RedirectResponse(to or "/redirect")
        name = path.removeprefix("data/upload/1/")
        return Response(FILES[name]) if name in FILES else Response(status_code=404)

    with bind_socket(0, 0) as listener, run_server(app, listener):
        yield format_url(listener), paths


@pytest.fixture(scope="module")
def label_studio_url():
    with start_mock_label_studio() as (url, _):
        yield url


@pytest.fixture(scope="module")
def client(label_studio_url):
    with start_server(
        label_studio_url=label_studio_url, label_studio_api_key=LEGACY_KEY, max_megabytes=1
    ) as client:
        yield client


def request_predictions(client, *references, config=CONFIG):
    tasks = [{"id": index, "data": {"url": reference}} for index, reference in enumerate(references)]
    return client.send_request(
        "/predict", {"tasks": tasks, "label_config": config, "params": {"context": None}}
    )


def test_setup_validates_the_configuration(client, caplog):
    assert client.send_request("/setup", {"schema": CONFIG}).json() == {"model_version": "version-1"}
    assert client.send_request("/versions").json() == {"versions": ["version-1"]}

    response = client.send_request("/setup", {"schema": CONFIG.replace("Red", "Cat")})
    assert response.status == 400
    assert "(Cat, Other) matches a class of the model (red, lime, blue)" in response.text
    assert response.text in caplog.text


def test_malformed_request_names_the_field_without_echoing_secrets(client):
    response = client.send_request("/setup", {"access_token": "secret"})

    assert (response.status, response.text) == (400, "body.schema: Field required.")
    assert "Invalid JSON" in client.send_request("/predict", b"{").text


def test_webhook_accepts_events_but_not_training(client):
    assert client.send_request("/webhook", {"action": "ANNOTATION_CREATED"}).status == 200
    assert "does not train" in client.send_request("/webhook", {"action": "START_TRAINING"}).text


@pytest.mark.parametrize(
    "path", ["/data/upload/1/red.png", "/data/upload/1/rotated.jpg", "/redirect?to=/red.png"]
)
def test_regions_are_upright_percentages_with_the_project_labels(client, path):
    (prediction,) = request_predictions(client, path).json()["results"]

    (region,) = prediction.pop("result")
    assert prediction == {"model_version": "version-1", "score": pytest.approx(0.9)}
    assert region.pop("id")
    assert region == {
        "from_name": "boxes",
        "to_name": "picture",
        "type": "rectanglelabels",
        "original_width": 128,
        "original_height": 96,
        "image_rotation": 0,
        "score": pytest.approx(0.9),
        "value": RED_GEOMETRY | {"rectanglelabels": ["Red"]},
    }


def test_separate_rectangle_and_labels_tags_share_a_region_id(client):
    controls = f'<Rectangle name="shape" toName="picture"/><Labels name="kind" toName="picture">{LABEL_TAGS}</Labels>'
    response = request_predictions(client, "/red.png", config=f"<View>{IMAGE_TAG}{controls}</View>")

    shape, labels = response.json()["results"][0]["result"]
    assert (shape["from_name"], shape["type"], shape["value"]) == ("shape", "rectangle", RED_GEOMETRY)
    assert (labels["from_name"], labels["type"], labels["value"]["labels"]) == ("kind", "labels", ["Red"])
    assert shape["id"] == labels["id"]


def test_failed_task_gets_no_prediction_and_does_not_fail_the_others(client, label_studio_url, caplog):
    references = [f"{label_studio_url}red.png", "/text.png", "/missing.png", None, "/empty.png"] * 3

    results = request_predictions(client, *references).json()["results"]

    assert [len(result["result"]) if result else None for result in results] == [1, None, None, None, 0] * 3
    assert "Task 2: Label Studio returned the status 404" in caplog.text


@pytest.mark.parametrize(
    ("reference", "cause"),
    [("/large.png", "limit of 1 MB"), ("/redirect", "more than 3 times"), (7, "data['url'] must be")],
)
def test_single_failed_task_names_its_cause(client, reference, cause):
    response = request_predictions(client, reference)

    assert response.status >= 400
    assert cause in response.text


def test_images_come_from_no_other_server_or_local_file(client, tmp_path, monkeypatch):
    local_file = tmp_path / "local.png"
    local_file.write_bytes(FILES["red.png"])
    with start_mock_label_studio() as (other_url, other_paths):
        monkeypatch.setenv("http_proxy", other_url)
        monkeypatch.setenv("no_proxy", "")
        client.send_request("/setup", {"schema": CONFIG, "hostname": other_url})

        for reference in (f"{other_url}red.png", f"/redirect?to={other_url}red.png", local_file.as_uri()):
            assert "downloads only from" in request_predictions(client, reference).text
        assert "status 404" in request_predictions(client, local_file.as_posix()).text
        assert request_predictions(client, "/red.png").status == 200
        assert other_paths == []


def test_personal_access_token_is_exchanged_once():
    with (
        start_mock_label_studio() as (url, paths),
        start_server(label_studio_url=url, label_studio_api_key=PERSONAL_KEY) as client,
    ):
        assert all(request_predictions(client, "/red.png", "/red.png").json()["results"])
    assert paths == ["/api/token/refresh/", "/red.png", "/red.png"]


@pytest.mark.parametrize("api_key", [None, "wrong-secret", "wrong.jwt-secret.key"])
def test_rejected_api_key_names_its_variable(label_studio_url, api_key, caplog):
    with start_server(label_studio_url=label_studio_url, label_studio_api_key=api_key) as client:
        response = request_predictions(client, "/red.png?signature=secret")

    assert response.status == 502
    assert "Set LABEL_STUDIO_API_KEY" in response.text
    assert "secret" not in response.text + caplog.text


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("/data/upload/1/a b.jpg", "data/upload/1/a%20b.jpg"),
        ("/studio/data/local-files/?d=x/a%23.jpg", "data/local-files/?d=x/a%23.jpg"),
        ("HTTPS://Labels.test:443/studio/a.jpg", "a.jpg"),
        (
            "s3://bucket/ab.jpg",
            f"tasks/5/resolve/?fileuri={base64.b64encode(b's3://bucket/ab.jpg').decode()}",
        ),
    ],
)
def test_image_url_resolves_below_the_base_url(reference, expected):
    url = resolve_image_url(parse_base_url("https://labels.test/studio"), reference, 5)

    assert str(url) == f"https://labels.test/studio/{expected}"


@pytest.mark.parametrize(
    "reference",
    [
        "//other.test/studio/a.jpg",
        "/studio/../a.jpg",
        "/studio/%2e%2e/a.jpg",
        "/https://other.test/studio/a.jpg",
        "http://labels.test/studio/a.jpg",
        "https://labels.test:8443/studio/a.jpg",
        "https://labels.test/studio-2/a.jpg",
        "https://labels.test@other.test/studio/a.jpg",
        "https://[broken",
        "C:\\images\\a.jpg",
    ],
)
def test_image_url_outside_the_base_url_is_rejected(reference):
    with pytest.raises(InputError):
        resolve_image_url(parse_base_url("https://labels.test/studio"), reference, 5)


def test_labels_match_by_predicted_values_then_by_name_and_use_the_alias():
    labels = '<Label value="Traffic light" alias="TL"/><Label value="Vehicle" predicted_values="Car, bus"/>'
    config = CONFIG.replace(LABEL_TAGS, f'<View>{labels}</View><Label value="bus"/>')

    (control,) = parse_box_controls(config, ["traffic_light", "car", "bus", "dog"])

    assert control.labels == {"traffic_light": "TL", "car": "Vehicle", "bus": "Vehicle"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("<View>", "not valid XML"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><View>&b;</View>', "not valid XML"),
        (CONFIG.replace("RectangleLabels", "PolygonLabels"), "needs a <RectangleLabels>"),
        (CONFIG.replace('value="$url', 'valueList="$url'), "needs a <RectangleLabels>"),
    ],
)
def test_unusable_configuration_is_rejected(config, cause):
    with pytest.raises(InputError, match=cause):
        parse_box_controls(config, ["red"])
