"""`cascade-hqp cache`."""

from typing import Annotated

import typer

from cascade_hqp.cli.terminal import print_message


def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete every entry.")] = False) -> None:
    """Show the cache's location and disk usage."""
    from cascade_hqp.io import caches

    usage = {section: caches.get_cache_usage(section) for section in caches.CACHE_SECTIONS}
    if clear:
        for section in caches.CACHE_SECTIONS:
            caches.clear_cache(section)
    count = sum(entry_count for entry_count, _ in usage.values())
    size = sum(byte_count for _, byte_count in usage.values())
    print_message(
        f"{caches.get_cache_root()}: {'deleted ' if clear else ''}{count:,} entries, {size / 1e6:.1f} MB"
    )
    for section, (count, size) in usage.items():
        limit_mb = caches.get_size_limit(section) / 1e6
        print_message(
            f"  {caches.CACHE_SECTIONS[section]:<20}{count:>9,}{size / 1e6:>12.1f} MB of {limit_mb:,.0f} MB"
        )
