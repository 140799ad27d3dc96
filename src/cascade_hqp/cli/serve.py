"""`cascade-hqp serve`."""

import gc
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from cascade_hqp.cli import detector_options as shared
from cascade_hqp.cli import options
from cascade_hqp.cli.terminal import print_message
from cascade_hqp.serve.settings import (
    API_KEY_VARIABLE,
    DEFAULT_PORT,
    TOKEN_VARIABLE,
    ServerSettings,
    read_secret,
    read_token,
)

_GC_THRESHOLD = 2000  # Python's default. `main` raises it for imports, but cycles may hold request bodies.


@shared.expand_detector_options
def serve(
    model: Annotated[str, typer.Argument(help="A checkpoint, an exported file, a Hub id or starter.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects any free port.")] = DEFAULT_PORT,
    host: Annotated[
        str, typer.Option(help=f"The address to listen on. Any but loopback needs {TOKEN_VARIABLE}.")
    ] = "127.0.0.1",
    label_studio: Annotated[
        str | None,
        typer.Option(metavar="URL", help=f"Act as this Label Studio's ML backend. Reads {API_KEY_VARIABLE}."),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="The lowest score. Default: the model's own.")
    ] = None,
    *,
    detector_options: shared.DetectorOptions,
    calibration: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="CQTR's calibration from `detect`. Implies --cqtr."),
    ] = None,
    batch_size: options.BatchSizeOption = ServerSettings.batch_size,
    queue_size: Annotated[
        int, typer.Option(min=1, help="The most requests in progress.")
    ] = ServerSettings.queue_size,
    max_megabytes: Annotated[
        int, typer.Option(min=1, help="The limit on a request's size.")
    ] = ServerSettings.max_megabytes,
    max_megapixels: Annotated[
        int, typer.Option(min=1, help="The limit on an image's size.")
    ] = ServerSettings.max_megapixels,
    device: options.DeviceOption = None,
) -> None:
    """Serve a detector over HTTP, for your own code or Label Studio."""
    from cascade_hqp.web.server import is_loopback_host

    settings = ServerSettings(
        token=read_token(is_required=not is_loopback_host(host)),
        threshold=threshold,
        batch_size=batch_size,
        queue_size=queue_size,
        max_megabytes=max_megabytes,
        max_megapixels=max_megapixels,
        label_studio_url=label_studio,
        label_studio_api_key=None if label_studio is None else read_secret(API_KEY_VARIABLE),
    )
    if label_studio is not None:
        _validate_label_studio_settings(label_studio, settings.label_studio_api_key)
    _run_until_interrupted(detector_options, device, settings, host, port)


def _validate_label_studio_settings(url: str, api_key: str | None) -> None:
    from cascade_hqp.serve.label_studio.urls import parse_base_url

    parse_base_url(url)
    if api_key is None:
        print_message(
            f"{API_KEY_VARIABLE} is not set, so Label Studio will refuse uploaded images.", stderr=True
        )


def _run_until_interrupted(
    detector_options: shared.DetectorOptions,
    device: str | None,
    settings: ServerSettings,
    host: str,
    port: int,
) -> None:
    from cascade_hqp.serve.allocator import limit_malloc_arenas
    from cascade_hqp.web.server import bind_socket, format_url, print_url_and_wait, run_server

    limit_malloc_arenas()
    with bind_socket(port, DEFAULT_PORT, host) as listener:  # An occupied port fails before the slow imports.
        from cascade_hqp.serve.application import create_app
        from cascade_hqp.serve.service import DetectionService
        from cascade_hqp.serve.version import compute_model_version

        detector = detector_options.load_detector(device, [])
        result_options = repr((replace(detector_options, model=None), settings.threshold))
        model_version = compute_model_version(detector.name or "model", result_options)
        with closing(DetectionService(detector, settings, model_version)) as service:
            service.warm_up_detector()
            gc.set_threshold(_GC_THRESHOLD)
            with run_server(create_app(service), listener):
                print_message("POST an image's bytes to /detect at this address. Ctrl-C stops.", stderr=True)
                print_url_and_wait(format_url(listener).removesuffix("/"))
