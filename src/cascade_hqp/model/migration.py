"""Upgrades of checkpoints that were stored in an earlier format."""

from typing import Any

from cascade_hqp.core.errors import InputError

FORMAT_VERSION = 5


def check_format_version(stored_version: int, supported_version: int) -> None:
    if stored_version > supported_version:
        raise InputError("This checkpoint comes from a newer cascade-hqp. Upgrade the package.")


def upgrade_config(config: Any) -> None:
    """Upgrade a `CascadeHqpConfig` to `FORMAT_VERSION` in place, so that its checkpoint gives the same detections.

    A stored configuration lacks the settings that later formats added, so those that default to on are turned off.
    """
    check_format_version(config.format_version, FORMAT_VERSION)
    if config.format_version < 2:
        config.practice_anchors = 0
        config.learned_maps = False
        config.refine_head_proposals = False
    if config.format_version < 4 and config.kernel_centres:
        config.kernel_edges = False
        config.box_voting = False
    config.format_version = FORMAT_VERSION
