"""The shared server, with routes of its own."""

import errno
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.web.application import ConflictError, create_application
from cascade_hqp.web.server import bind_socket, format_url, run_server

ERRORS = {
    "input": InputError("caf\udce9"),
    "conflict": ConflictError("Stale."),
    "disk": OSError(errno.ENOSPC, ""),
}


@contextmanager
def start_server(token):
    app = create_application(token=token, max_body_bytes=100)

    @app.post("/sum")
    def add_numbers(numbers: list[int]):
        return sum(numbers)

    @app.post("/errors/{name}")
    def raise_error(name: str):
        raise ERRORS[name]

    with bind_socket(0, 0) as listener, run_server(app, listener):

        def post_body(path, body="[]", **headers):
            with closing(HTTPConnection(*listener.getsockname(), timeout=30)) as connection:
                connection.request("POST", path, body, {"Content-Type": "application/json", **headers})
                response = connection.getresponse()
                return response.status, response.read().decode()

        yield post_body


def test_each_kind_of_error_has_its_status_and_a_plain_message():
    with start_server(None) as post_body:
        assert post_body("/sum", "[1, 2]") == (200, "3")
        assert post_body("/sum", '[1, "a"]')[1].startswith("body.1: Input should be a valid integer")
        assert post_body("/sum", "[1,")[0] == 400
        assert post_body("/sum", str([1] * 50))[0] == 413
        assert post_body("/errors/input") == (400, "caf%E9")
        assert post_body("/errors/conflict") == (409, "Stale.")
        assert post_body("/errors/disk") == (507, "The disk is full. Free some space.")
        assert post_body("/docs") == (404, "Not Found")


@pytest.mark.parametrize("token", [None, "secret"])
def test_host_and_origin_are_checked_with_or_without_a_token(token):
    with start_server(token) as post_body:
        assert post_body("/sum?token=secret")[0] == 200
        assert post_body("/sum")[0] == (403 if token else 200)
        assert post_body("/sum?token=secret", Host="example.com")[0] == 403
        assert post_body("/sum?token=secret", Origin="null")[0] == 403


def test_an_occupied_port_is_an_error_only_if_it_was_requested():
    with bind_socket(0, 0) as first:
        port = first.getsockname()[1]
        assert format_url(first, "abc") == f"http://127.0.0.1:{port}/?token=abc"
        with bind_socket(None, port) as second:
            assert second.getsockname()[1] != port
        with pytest.raises(InputError, match=f"Cannot listen on port {port}"):
            bind_socket(port, 0)
