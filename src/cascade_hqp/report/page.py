"""HTML rendering with autoescaped templates and embedded images."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from cascade_hqp.io.atomic import write_file


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage with one decimal, or None as a dash."""
    return "-" if fraction is None else f"{100 * fraction:.1f}"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("cascade_hqp.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: round(float(value), 1) if isinstance(value, float) else value,  # Coordinates.
)
_TEMPLATES.filters.update(percent=format_percent, number="{:,}".format)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render a template of this package to `path`."""
    write_file(path, _TEMPLATES.get_template(template).render(values).encode(errors="replace"))


def to_data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
