"""Terminal output that escapes control characters in users' names and paths."""

import io
import os
import sys
import unicodedata
from collections.abc import Sequence

import typer

# Control codes, undecodable bytes, line and paragraph separators.
_UNSAFE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
_DIRECTION_OVERRIDES = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def prepare_streams() -> None:
    """Configure output for redirection. Call it before importing the libraries that read these variables."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows redirects in a code page such as cp1252.
            stream.reconfigure(errors="backslashreplace")
    if not (sys.stderr and sys.stderr.isatty()):
        for name in ("TQDM_DISABLE", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
            os.environ.setdefault(name, "1")


def escape_control_characters(text: object, *, keep: str = "") -> str:
    """Return `text` with control characters, other than those in `keep`, replaced by escape sequences."""
    return "".join(
        ascii(character)[1:-1] if _is_unsafe(character) and character not in keep else character
        for character in str(text)
    )


def print_message(text: object = "", *, stderr: bool = False) -> None:
    """Print one line, without corrupting an active progress bar."""
    from tqdm.auto import tqdm

    with tqdm.external_write_mode():
        typer.echo(escape_control_characters(text), err=stderr)


def print_table(header: Sequence[str], *sections: Sequence[Sequence[str]]) -> None:
    """Print sections of rows, each row a name followed by numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(
            escape_control_characters(title), justify="right" if index else "left", overflow="fold"
        )
    for rows in sections:
        for row in rows:
            table.add_row(*map(escape_control_characters, row))
        table.add_section()
    Console(markup=False, emoji=False, highlight=False).print(table)


def _is_unsafe(character: str) -> bool:
    return unicodedata.category(character) in _UNSAFE_CATEGORIES or character in _DIRECTION_OVERRIDES
