"""`cascade-hqp publish`."""

from pathlib import Path
from typing import Annotated

import typer

from cascade_hqp.cli.options import OverwriteOption
from cascade_hqp.cli.terminal import print_message


def publish(
    folder: Annotated[Path, typer.Argument(help="A checkpoint or a Parquet dataset.")],
    repo: Annotated[str, typer.Argument(help="The Hub repository, as owner/name.")],
    public: Annotated[bool, typer.Option("--public", help="Make the repository public.")] = False,
    overwrite: OverwriteOption = False,
    sam_model: Annotated[
        str | None, typer.Option(help="The Hub's name for the SAM that the checkpoint has as a local path.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files and upload nothing.")] = False,
) -> None:
    """Upload a checkpoint or a dataset to the Hugging Face Hub, privately by default."""
    from cascade_hqp import hub
    from cascade_hqp.hub.contents import collect_upload_contents

    if dry_run:
        for name in collect_upload_contents(folder, sam_model).files:
            print_message(name)
        return
    url = hub.publish(folder, repo, private=not public, overwrite=overwrite, sam_model=sam_model)
    print_message(f"Published {'publicly' if public else 'privately'} at {url}")
