"""Markdown output."""

from collections.abc import Iterable, Sequence


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table with aligned columns: the first to the left, and the others to the right."""
    lines = [header, *rows]
    first_width, *widths = (max(3, *map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first_width, *(":".rjust(width, "-") for width in widths)])
    padded_lines = ([first.ljust(first_width), *map(str.rjust, cells, widths)] for first, *cells in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded_lines)


def format_markdown_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)
