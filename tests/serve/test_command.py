"""`cascade-hqp serve`."""

import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import cascade_hqp
from cascade_hqp.core.errors import InputError
from cascade_hqp.serve.version import compute_model_version
from cascade_hqp.web import server
from tests.support.serving import Client, encode_scene

EXPORT_DIRECTORY = Path(__file__).parents[1] / "stored" / "export-2"
TOKEN = "0123456789abcdef"


TORCH_FREE_SCRIPT = """
import sys
from cascade_hqp.cli import main
from cascade_hqp.web import server
from http.client import HTTPConnection

def send_request(url):
    connection = HTTPConnection(url.removeprefix("http://"), timeout=30)
    connection.request("POST", "/detect?threshold=0", sys.stdin.buffer.read())
    print(connection.getresponse().status, "torch" in sys.modules)

server.print_url_and_wait = send_request
main()
"""


def test_exported_file_is_served_without_importing_pytorch():
    command = [sys.executable, "-c", TORCH_FREE_SCRIPT, "serve", EXPORT_DIRECTORY, "--port", "0"]
    environment = os.environ | {
        "PYTHONPATH": str(Path(cascade_hqp.__file__).parents[1]),
        "CASCADE_HQP_TOKEN": "",
    }

    process = subprocess.run(command, input=encode_scene("red"), env=environment, capture_output=True)

    assert process.stdout.split() == [b"200", b"False"], process.stderr


def test_serves_an_exported_file_with_the_token_from_the_environment(cli, monkeypatch):
    responses = []

    def send_requests(url):
        client = Client(urlsplit(url).port)
        assert url == f"http://127.0.0.1:{client.port}"
        responses.append(client.send_request("/detect", encode_scene("red")))
        responses.append(client.send_request("/detect", encode_scene("red"), Authorization=f"Bearer {TOKEN}"))

    monkeypatch.setattr(server, "print_url_and_wait", send_requests)
    monkeypatch.setattr("cascade_hqp.cli._defer_garbage_collection", lambda: None)
    monkeypatch.setenv("CASCADE_HQP_TOKEN", f"{TOKEN}\r\n")

    result = cli("serve", EXPORT_DIRECTORY, "--port", 0, "--threshold", 0)

    assert result.exit_code == 0
    assert TOKEN not in result.output
    assert responses[0].status == 401
    assert responses[1].json()[0].keys() == {"score", "label", "box"}


@pytest.mark.parametrize(
    ("arguments", "token", "cause"),
    [
        (["--host", "0.0.0.0"], "", "needs a token"),
        (["--host", ""], "", "needs a token"),
        ([], "short", "at least 16 characters"),
        ([], f"{TOKEN} é", "printable ASCII"),
        (["--label-studio", "localhost:8080"], "", "such as http://localhost:8080"),
        (["--label-studio", "http://user:password@labels.test"], "", "without credentials"),
    ],
)
def test_invalid_settings_are_rejected_before_listening(cli, monkeypatch, arguments, token, cause):
    monkeypatch.setattr(server, "bind_socket", lambda *_: pytest.fail("bind_socket was called"))
    monkeypatch.setenv("CASCADE_HQP_TOKEN", token)

    with pytest.raises(InputError, match=cause):
        cli("serve", "starter", *arguments)


def test_model_version_changes_with_the_weights_and_options(tmp_path):
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(b"first")
    version = compute_model_version(str(tmp_path), "a")

    assert version.startswith(f"{tmp_path.name}-")
    assert compute_model_version(str(tmp_path), "a") == version
    assert compute_model_version(str(tmp_path), "b") != version
    weights.write_bytes(b"second")
    assert compute_model_version(str(tmp_path), "a") != version
