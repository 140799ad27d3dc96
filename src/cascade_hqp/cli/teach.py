"""`cascade-hqp teach`."""

import webbrowser
from pathlib import Path
from threading import Thread
from typing import Annotated

import typer

from cascade_hqp.cli.options import CrowdsAsObjectsOption, DeviceOption, ImagesOption
from cascade_hqp.cli.terminal import print_message


def teach(
    source: Annotated[str, typer.Argument(help="A directory of images, a video, or a dataset to correct.")],
    out: Annotated[Path, typer.Option(help="The project directory. The same command resumes it.")],
    classes: Annotated[
        str | None, typer.Option(help="Such as cat,dog,tv=television. The names give the first suggestions.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A detector that gives the first suggestions.")] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: 8417, or any free port.")
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the page's address.")] = False,
    images: ImagesOption = None,
    crowds_as_objects: CrowdsAsObjectsOption = False,
    device: DeviceOption = None,
) -> None:
    """Draw a few boxes in the browser, and a detector learns to label the rest."""
    from cascade_hqp.core.phrases import parse_class_phrases
    from cascade_hqp.teach.session import ModelChoice, create_output_directory, serve
    from cascade_hqp.teach.sources import Source
    from cascade_hqp.web.server import print_url_and_wait

    choice = ModelChoice(model, {} if classes is None else parse_class_phrases(classes), device)
    create_output_directory(out).check_usable()
    image_source = Source.read(source, out, images=images, crowds_as_objects=crowds_as_objects)
    with serve(image_source, out, choice, port) as session:
        print_message(
            "Label in the browser at this address. Every edit is saved as you go. Ctrl-C stops.", stderr=True
        )
        if not no_browser:  # A browser that runs in the terminal would block.
            Thread(target=webbrowser.open, args=(session.url,), daemon=True).start()
        print_url_and_wait(session.url)
    confirmed_count = sum(image.confirmed for image in session.store.images.values())
    print_message(f"Confirmed images in {out}: {confirmed_count}. The same command resumes.", stderr=True)
