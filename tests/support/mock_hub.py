"""A small Hugging Face Hub on loopback, enough to upload to and load from.

    with serve_mock_hub() as hub:
        publish(directory, "me/signs")
        load_dataset("me/signs")
        hub.repos["dataset", "me/signs"].files

Inside the block this process's Hub clients are online, signed in as `me`, and can reach only the mock.
A subprocess needs `env=os.environ | hub.environment`. `hub.outages["/commit"] = 503` answers the paths that
contain that text with an HTML error page, and `None` drops the connection.
"""

import base64
import hashlib
import json
import os
import re
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub
import pytest
import transformers.utils.hub
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

USER = "me"
TOKEN = "hf_mock"

_API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/([\w-]+)(?:/[^/]+(?:/(.*))?)?)?")
_FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/resolve/[^/]+/(.+)")


@dataclass
class MockRepository:
    private: bool = False
    gated: bool = False
    files: dict = field(default_factory=lambda: {".gitattributes": b""})

    @property
    def sha(self):
        return _compute_digest(
            repr(sorted((name, _compute_digest(data)) for name, data in self.files.items())).encode()
        )

    def list_entries(self):
        directories = {str(parent) for name in self.files for parent in PurePosixPath(name).parents} - {"."}
        return [{"type": "directory", "path": name, "oid": self.sha} for name in sorted(directories)] + [
            {"type": "file", "path": name, "oid": _compute_digest(data), "size": len(data)}
            for name, data in sorted(self.files.items())
        ]


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.outages = {}
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            # A subprocess that asks for any other host reaches only this server, which refuses to relay.
            "HTTPS_PROXY": self.url,
            "https_proxy": self.url,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }


@contextmanager
def serve_mock_hub():
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as cache:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        _configure_clients(hub, patch, cache)

        def refuse_other_hosts(request):
            if not str(request.url).startswith(f"{hub.url}/"):
                raise AssertionError(f"A test tried to leave the mock Hub: {request.url}")

        def create_client():
            session = default_client_factory()
            session.event_hooks["request"].insert(0, refuse_other_hosts)
            return session

        huggingface_hub.set_client_factory(create_client)
        try:
            yield hub
        finally:
            huggingface_hub.set_client_factory(default_client_factory)
            hub.shutdown()


def _configure_clients(hub, patch, cache):
    """The libraries read their environment once, at import, so their copies of it change too."""
    for name, value in hub.environment.items():
        patch.setenv(name, value)
    patch.setattr(constants, "ENDPOINT", hub.url)
    patch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    patch.setattr(constants, "HF_HUB_CACHE", os.path.realpath(cache))
    patch.setattr(constants, "HF_HUB_OFFLINE", False)
    patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    patch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    patch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
    patch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
    patch.setattr(
        datasets.config, "HUB_DATASETS_URL", hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
    )
    for flag_name in (
        "HF_HUB_OFFLINE",
        "HF_DATASETS_OFFLINE",
        "HF_UPDATE_DOWNLOAD_COUNTS",
        "USE_PARQUET_EXPORT",
    ):
        patch.setattr(datasets.config, flag_name, False)


class _Handler(BaseHTTPRequestHandler):
    def _route(self):
        address = urlsplit(self.path)
        path = unquote(address.path)
        self.query = parse_qs(address.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        for part, status in self.server.outages.items():
            if part in path:
                if status is not None:
                    self._send(b"<html>Sorry</html>", status, {"Content-Type": "text/html"})
                return None
        if path == "/api/validate-yaml":
            return self._validate_card()
        if path == "/api/repos/create":
            return self._create_repository() if signed_in else self._send_error(401, "Invalid credentials")
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match:
            return self._send_error(404, "EntryNotFound")
        repo = self.server.repos.get((match[1] or "model", match[2]))
        if repo is None or (repo.private and not signed_in):
            return self._send_error(404, "RepoNotFound")
        if match.re is _FILE:
            return self._send_file(repo, match[3])
        action = getattr(self, f"_api_{(match[3] or 'revision').replace('-', '_')}", None)
        return action(repo, match[2], match[4] or "") if action else self._send_error(404, "EntryNotFound")

    do_GET = do_HEAD = do_POST = _route  # noqa: N815

    def log_message(self, *_):
        pass

    def _validate_card(self):
        """Two of the Hub's rules: licences come from a list, and base models are repositories."""
        data = huggingface_hub.RepoCard(json.loads(self.body)["content"]).data
        rules = {"license": "apache-2.0|mit|cc-by-4.0|other", "base_model": r"[\w.-]+(/[\w.-]+)?"}
        errors = [
            f'"{key}" is not valid'
            for key in rules
            if key in data and not re.fullmatch(rules[key], data[key])
        ]
        if errors and self.headers["Accept"] == "text/plain":
            return self._send("\n".join(errors).encode(), 400)
        return self._send({"errors": [{"message": error} for error in errors]}, 400 if errors else 200)

    def _create_repository(self):
        request = json.loads(self.body)
        repo_type = request.get("type", "model")
        owner = request["organization"] or USER
        if owner != USER:
            return self._send_error(
                403, "You don't have the rights to create a repository under this namespace"
            )
        name = f"{owner}/{request['name']}"
        status = 409 if (repo_type, name) in self.server.repos else 200
        private = request.get("private", request.get("visibility") == "private")
        self.server.repos.setdefault((repo_type, name), MockRepository(private))
        return self._send(
            {"url": f"{self.server.url}/{'datasets/' * (repo_type == 'dataset')}{name}"}, status
        )

    def _send_file(self, repo, name):
        if repo.gated and name != "README.md":
            return self._send_error(403, "GatedRepo")
        headers = {"X-Repo-Commit": repo.sha}
        if name not in repo.files:
            return self._send_error(404, "EntryNotFound", headers)
        data = repo.files[name]
        headers["ETag"] = f'"{_compute_digest(data)}"'
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if byte_range:
            return self._send(data[int(byte_range[1]) : int(byte_range[2] or len(data)) + 1], 206, headers)
        return self._send(data, headers=headers)

    def _api_revision(self, repo, name, _):
        siblings = [{"rfilename": file} for file in repo.files]
        self._send({"id": name, "sha": repo.sha, "private": repo.private, "siblings": siblings})

    def _api_tree(self, repo, _, directory):
        is_recursive = self.query.get("recursive", [""])[0].lower() == "true"
        prefix = f"{directory}/" if directory else ""
        entries = [entry for entry in repo.list_entries() if entry["path"].startswith(prefix)]
        if not entries:
            return self._send_error(404, "EntryNotFound")
        return self._send(
            [entry for entry in entries if is_recursive or "/" not in entry["path"][len(prefix) :]]
        )

    def _api_paths_info(self, repo, *_):
        requested_paths = parse_qs(self.body.decode()).get("paths", [])
        self._send([entry for entry in repo.list_entries() if entry["path"] in requested_paths])

    def _api_preupload(self, *_):
        files = json.loads(self.body)["files"]
        self._send({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})

    def _api_commit(self, repo, name, _):
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                repo.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repo.files[line["value"]["path"]]
        self._send({"commitOid": repo.sha, "commitUrl": f"{self.server.url}/{name}/commit/{repo.sha}"})

    def _send_error(self, status, code, headers=None):
        self._send({"error": code}, status, {"X-Error-Code": code, **(headers or {})})

    def _send(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)


def _compute_digest(data):
    return hashlib.sha1(data).hexdigest()
